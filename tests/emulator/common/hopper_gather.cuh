// The twin of csrc/cuda/common/hopper_gather.cuh.
#pragma once

#include "common/hopper.cuh"

namespace convfind {

inline void arrive_after_copies(u32 barrier) {
  commit_copies();
  await_copies<0>();
  arrive(barrier);
}

template <class T, bool TransposeB, int Count>
void wgmma_held(float (&d)[Count], const u32 (&a)[4], u64 b, bool accumulate) {
  const auto multiply = [](const emulator::Deferred& m) {
    constexpr int PER_WORD = 4 / sizeof(T);
    float* d = static_cast<float*>(const_cast<void*>(m.pointer));
    const auto& all = emulator::exchange({u32(m.numbers[0]), u32(m.numbers[1]), u32(m.numbers[2]), u32(m.numbers[3])});
    if (!m.numbers[4]) std::memset(d, 0, 4 * Count);
    for (int k = 0; k < 8 * PER_WORD; ++k) {
      const auto held = [&](int half) {
        const int word = k / PER_WORD;
        const float2 pair = operand_pair<T>(all[threadIdx.x % 32 / 4 * 4 + word % 4][word / 4 * 2 + half]);
        return k % PER_WORD ? pair.y : pair.x;
      };
      const float upper = held(0), lower = held(1);
      for (int i = 0; i < Count / 2; ++i) {
        const float value = operand_element<T, TransposeB>(m.words[0], i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        d[i / 2 * 4 + i % 2] += upper * value, d[i / 2 * 4 + 2 + i % 2] += lower * value;
      }
    }
  };
  emulator::defer(emulator::WGMMAS, {multiply, d, {b}, {int(a[0]), int(a[1]), int(a[2]), int(a[3]), accumulate}});
}

}  // namespace convfind

// What the depthwise kernels share: runs of values, copies to shared memory, and sums over a block.
#pragma once

#include "common/epilogue.cuh"
#include "common/welford_block.cuh"

namespace convfind::depthwise {

// The largest power of two, up to 16, that divides `bytes`.
DEVICE constexpr int alignment_of(int bytes) { return (bytes | 16) & -(bytes | 16); }

DEVICE constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -ceil_div(-a, b); }

// `Count` neighbouring values, moved with the widest instructions that their size allows.
template <class T, int Count>
struct alignas(alignment_of(Count * sizeof(T))) Run {
  static constexpr bool PAIRED = sizeof(T) == 2 && Count % 2 == 0;
  select<PAIRED, u32, T> parts[PAIRED ? Count / 2 : Count];

  static DEVICE Run at(const T* place) { return *reinterpret_cast<const Run*>(place); }
  DEVICE void store(T* place) const { *reinterpret_cast<Run*>(place) = *this; }

  static DEVICE Run rounding(const float* values) {
    Run run;
    UNROLLED (int i = 0; i < Count; i += 1 + PAIRED) {
      if constexpr (PAIRED)
        run.parts[i / 2] = pack<T>(values[i], values[i + 1]);
      else
        run.parts[i] = narrow<T>(values[i]);
    }
    return run;
  }

  DEVICE float operator[](int i) const {
    if constexpr (PAIRED)
      return i % 2 ? unpack<T>(parts[i / 2]).y : unpack<T>(parts[i / 2]).x;
    else
      return widen(parts[i]);
  }
};

// Copies `Count` values to shared memory, or zeros unless `real`. cp.async cannot move a lone 16-bit value.
template <int Count, class T>
DEVICE void copy_run(T* to, const T* from, bool real = true) {
  if constexpr (Count * sizeof(T) >= 4)
    copy_async<Count * sizeof(T)>(shared_address(to), from, real);
  else
    *to = real ? *from : T{};
}

// Zero, or NaN if any value is not finite. The kernels skip products with padding, which stock may not: adding this
// instead keeps an overflow visible wherever stock shows one.
template <int Count>
DEVICE float zero_times(const float* values) {
  float zero = 0;
  UNROLLED (int i = 0; i < Count; ++i) zero += 0 * values[i];
  return zero;
}

template <int Count>
DEVICE void add_zero_times(float* values) {
  const float zero = zero_times<Count>(values);
  UNROLLED (int i = 0; i < Count; ++i) values[i] += zero;
}

// Adds each thread's `Count` values over the `Members` threads that share an owner, in a fixed order, and calls
// `write(owner, index, total)`. A thread's number is owner * OwnerStep + member * MemberStep. Overwrites shared memory.
template <int Threads, int Owners, int Members, int OwnerStep, int MemberStep, int Count, class Write>
DEVICE void sum_over_members(const float (&values)[Count], const Write& write) {
  constexpr int USED = Owners * Members, PITCH = USED | 1;
  float* table = reinterpret_cast<float*>(shared_memory());
  await_copies<0>();
  __syncthreads();
  if (threadIdx.x < USED) {
    UNROLLED (int i = 0; i < Count; ++i) table[i * PITCH + threadIdx.x] = values[i];
  }
  __syncthreads();
#pragma unroll 8
  for (u32 first = 0; first < Owners * Count; first += Threads) {
    const u32 item = min(first + threadIdx.x, u32(Owners * Count - 1));
    const float* terms = table + item % Count * PITCH + item / Count * OwnerStep;
    float total = 0;
#pragma unroll 16
    for (int member = 0; member < Members; ++member) total += terms[member * MemberStep];
    if (item == first + threadIdx.x) write(item / Count, item % Count, total);
  }
}

}  // namespace convfind::depthwise

// The twin of csrc/cuda/common/hopper.cuh. Loads land at once; stores and wgmma at their wait.
#pragma once

#include "common/ptx.cuh"

namespace convfind {

// As `EmulatedGpu.encode` writes it.
struct alignas(64) TensorMap {
  u8* base;
  i64 strides[5];
  int sizes[5];
  short box[5], rank, swizzle, lower[3], upper[3], stride[3], pixels, tf32;
};

struct MemoryBarrier {
  int bytes;
  u8 arrivals, pending, phase;
};

inline void update_barrier(u32 address, int arrivals, int bytes) {
  auto& b = *reinterpret_cast<MemoryBarrier*>(emulator::shared(address, 8, 8));
  if (b.pending < arrivals) emulator::fail("too many arrivals at an mbarrier");
  b.pending -= arrivals, b.bytes += bytes;
  if (!b.pending && !b.bytes) b.pending = b.arrivals, b.phase ^= 1;
}
inline void init_barrier(u32 barrier, int arrivals) {
  *reinterpret_cast<MemoryBarrier*>(emulator::shared(barrier, 8, 8)) = {0, u8(arrivals), u8(arrivals), 0};
}
inline void arrive(u32 barrier) { update_barrier(barrier, 1, 0), emulator::yield(true); }
inline void arrive_expecting(u32 barrier, int bytes) { update_barrier(barrier, 1, bytes), emulator::yield(true); }
inline void await_barrier(u32 barrier, u32 parity) {
  while (reinterpret_cast<MemoryBarrier*>(emulator::shared(barrier, 8, 8))->phase == parity) emulator::yield(false);
}
inline bool elect_one() { return threadIdx.x % 32 == 0; }
inline void fence_async_proxy() {}
inline void prefetch_map(const TensorMap&) {}

inline void sync_cluster() { emulator::meet_cluster(); }
inline void arrive_in_block(u32 rank, u32 barrier) {
  {
    const emulator::InBlock other(rank);
    update_barrier(barrier, 1, 0);
  }
  emulator::yield(true);
}

// `move` returns the bytes that it has loaded.
template <int Blocks, class Move>
void deliver(u32 barrier, const Move& move) {
  if constexpr (Blocks == 1) update_barrier(barrier, 0, -move());
  for (u32 rank = 0; Blocks > 1 && rank < Blocks; ++rank) {
    const emulator::InBlock other(rank);
    update_barrier(barrier, 0, -move());
  }
  emulator::yield(true);
}

inline u8* swizzled_element(u32 address, int swizzle, int bytes) {
  return emulator::shared(address ^ (swizzle ? address >> 3 & (swizzle - 16) : 0), bytes, bytes);
}

// Moves one run of the innermost axis, and returns the shared address after it.
inline u32 move_row(const TensorMap& map, u32 shared, const int (&at)[5], bool store) {
  bool inside = true;
  u8* row = map.base;
  for (int axis = 1; axis < 5; ++axis)
    inside &= at[axis] >= 0 && at[axis] < map.sizes[axis], row += at[axis] * map.strides[axis];
  const int bytes = map.strides[0];
  if (at[0] * bytes % 16) emulator::fail("a TMA box starts off a 16-byte boundary");
  for (int c = at[0]; c < at[0] + map.box[0]; ++c, shared += bytes) {
    u8 *global = inside && c >= 0 && c < map.sizes[0] ? row + c * bytes : nullptr,
       *held = swizzled_element(shared, map.swizzle, bytes);
    u8 *from = store ? held : global, *to = store ? global : held;
    if (to && bytes == 2) *reinterpret_cast<u16*>(to) = from ? *reinterpret_cast<u16*>(from) : 0;
    if (to && bytes == 4) {
      const u32 word = from ? *reinterpret_cast<u32*>(from) : 0;
      *reinterpret_cast<u32*>(to) = map.tf32 ? round_to_tf32(word) : word;
    }
  }
  return shared;
}

inline int move_box(const TensorMap& map, u32 start, const int* at, bool store) {
  u32 shared = start;
  emulator::shared(start, 0, 128);
  for (int n = 0; n < map.box[4]; ++n)
    for (int d = 0; d < map.box[3]; ++d)
      for (int h = 0; h < map.box[2]; ++h)
        for (int w = 0; w < map.box[1]; ++w)
          shared = move_row(map, shared, {at[0], at[1] + w, at[2] + h, at[3] + d, at[4] + n}, store);
  return shared - start;
}

inline void expect_map(const TensorMap& map, int rank, bool im2col) {
  if (map.rank != rank || bool(map.pixels) != im2col) emulator::fail("a TMA instruction does not match its map");
}

template <int Blocks = 1, class... Coordinates>
void load_box(u32 to, const TensorMap& map, u32 barrier, Coordinates... coordinates) {
  const int at[5] = {int(coordinates)...};
  expect_map(map, sizeof...(coordinates), false);
  deliver<Blocks>(barrier, [&] { return move_box(map, to, at, false); });
}

// `at` is the channel, the position along each of `Axes` spatial axes, and the image.
template <int Axes>
int walk_im2col(u32 to, const TensorMap& map, const int (&first)[5], const int (&offsets)[3]) {
  int at[5];
  std::memcpy(at, first, sizeof(at));
  const auto is_past = [&](int axis) { return at[1 + axis] >= map.sizes[1 + axis] + map.upper[axis]; };
  expect_map(map, Axes + 2, true);
  emulator::shared(to, 0, 128);
  for (int axis = 0; axis < Axes; ++axis)
    if (at[1 + axis] < map.lower[axis] || is_past(axis) || offsets[axis] >> 16 / Axes)
      emulator::fail("an im2col load starts outside its box");
  for (int pixel = 0; pixel < map.pixels; ++pixel) {
    to = move_row(map, to, {at[0], at[1] + offsets[0], at[2] + offsets[1], at[3] + offsets[2], at[4]}, false);
    int axis = 0;
    for (; axis < Axes && (at[1 + axis] += map.stride[axis], is_past(axis)); ++axis) at[1 + axis] = map.lower[axis];
    if (axis == Axes) ++at[1 + Axes];
  }
  return map.strides[0] * map.pixels * map.box[0];
}
template <int Blocks = 1>
void load_im2col(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n, u16 dw, u16 dh) {
  deliver<Blocks>(barrier, [&] { return walk_im2col<2>(to, map, {c, w, h, n}, {dw, dh}); });
}
template <int Blocks = 1>
void load_im2col(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n, u16 dw, u16 dh, u16 dd) {
  deliver<Blocks>(barrier, [&] { return walk_im2col<3>(to, map, {c, w, h, d, n}, {dw, dh, dd}); });
}

template <class... Coordinates>
void store_box(const TensorMap& map, u32 from, Coordinates... coordinates) {
  const auto store = [](const emulator::Deferred& s) {
    move_box(*static_cast<const TensorMap*>(s.pointer), s.words[0], s.numbers, true);
  };
  expect_map(map, sizeof...(coordinates), false);
  emulator::defer(emulator::STORES, {store, &map, {from}, {int(coordinates)...}});
}
inline void commit_stores() { emulator::commit(emulator::STORES); }
template <int Pending>
void await_stores() {
  emulator::await(emulator::STORES, Pending);
}

template <int Count>
void shrink_registers() {}
template <int Count>
void grow_registers() {}

// Element (mn, k) of the swizzled operand that a matrix descriptor names.
template <class T, bool MnMajor>
float operand_element(u64 descriptor, int mn, int k) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
            stride = (descriptor >> 32 & 0x3fff) << 4;
  const int swizzle = 256 >> (descriptor >> 62), run = swizzle / 2;
  const u32 offset = MnMajor ? mn / run * leading + mn % run * 2 + k / 8 * stride + k % 8 * swizzle
                             : mn / 8 * stride + mn % 8 * swizzle + k * sizeof(T);
  const u8* element = swizzled_element(start + offset, swizzle, sizeof(T));
  if constexpr (sizeof(T) == 4) return __uint_as_float(*reinterpret_cast<const u32*>(element) & ~0x1fffu);
  return widen(*reinterpret_cast<const T*>(element));
}

inline void multiply_e4m3(float* d, int count, u64 a, u64 b, int row) {
  float rows[2][32], products[2][32];
  for (int k = 0; k < 64; ++k) rows[k / 32][k % 32] = operand_element<e4m3, false>(a, row + k / 32 * 8, k % 32);
  for (int i = 0; i < count / 2; ++i) {
    for (int k = 0; k < 32; ++k) {
      const float value = operand_element<e4m3, false>(b, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      products[0][k] = rows[0][k] * value, products[1][k] = rows[1][k] * value;
    }
    for (int half = 0; half < 2; ++half) {
      float& sum = d[i / 2 * 4 + 2 * half + i % 2];
      sum = sum_of_e4m3_products(sum, products[half]);
    }
  }
}

template <class T, bool TransposeA, bool TransposeB, int Count>
void wgmma(float (&d)[Count], u64 a, u64 b, bool accumulate) {
  static_assert(sizeof(T) == 2 || !(TransposeA || TransposeB), "only 16-bit operands can be MN-major");
  const auto multiply = [](const emulator::Deferred& m) {
    float* d = static_cast<float*>(const_cast<void*>(m.pointer));
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    if (!m.numbers[0]) std::memset(d, 0, 4 * Count);
    if constexpr (is_same<T, e4m3>) return multiply_e4m3(d, Count, m.words[0], m.words[1], row);
    float own[Count] = {};  // the tensor cores add an instruction's products before they round
    for (int k = 0; k < 32 / sizeof(T); ++k) {
      const float upper = operand_element<T, TransposeA>(m.words[0], row, k),
                  lower = operand_element<T, TransposeA>(m.words[0], row + 8, k);
      for (int i = 0; i < Count / 2; ++i) {
        const float value = operand_element<T, TransposeB>(m.words[1], i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        own[i / 2 * 4 + i % 2] += upper * value, own[i / 2 * 4 + 2 + i % 2] += lower * value;
      }
    }
    for (int i = 0; i < Count; ++i) d[i] += own[i];
  };
  emulator::defer(emulator::WGMMAS, {multiply, d, {a, b}, {accumulate}});
}
inline void begin_wgmma() {}
inline void commit_wgmma() { emulator::commit(emulator::WGMMAS); }
template <int Pending>
void await_wgmma() {
  emulator::await(emulator::WGMMAS, Pending);
  __syncwarp();
}
template <int Count>
void pin_registers(float (&)[Count]) {}

}  // namespace convfind

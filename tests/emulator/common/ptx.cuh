// The twin of csrc/cuda/common/ptx.cuh, written from the PTX ISA's description of each instruction.
#pragma once

#include "machine.h"

namespace convfind {

inline u8* shared_memory() { return emulator::shared(0, 0, 1); }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory(); }

inline void prefetch_to_l2(const void*) {}

template <int Bytes>
void copy_async(u32 to, const void* from, bool real = true) {
  if (real && size_t(from) % Bytes) emulator::fail("a misaligned cp.async source");
  u8* target = emulator::shared(to, Bytes, Bytes);
  std::memset(target, 0xff, Bytes);  // anyone who still reads it sees NaNs
  emulator::Deferred copy{
      [](const emulator::Deferred& c) { std::memcpy(const_cast<void*>(c.pointer), c.words, Bytes); }, target};
  if (real) std::memcpy(copy.words, from, Bytes);
  emulator::defer(emulator::COPIES, copy);
}
inline void commit_copies() { emulator::commit(emulator::COPIES); }
template <int Pending>
void await_copies() {
  emulator::await(emulator::COPIES, Pending);
}

inline void load_once(u32 (&words)[4], const void* from) {
  if (size_t(from) % 16) emulator::fail("a misaligned load");
  std::memcpy(words, from, 16);
}

// Element `half` of this lane's register for matrix `i`, given every lane's row address.
template <bool Transposed>
u16& matrix_element(const emulator::WarpWords& rows, int i, int half) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2 + half;
  return reinterpret_cast<u16*>(emulator::shared(rows[8 * i + (Transposed ? t : g)][0], 16, 16))[Transposed ? g : t];
}

template <bool Transposed = false, int Count>
void load_matrices(u32 (&m)[Count], u32 row) {
  const auto& rows = emulator::exchange({row});
  for (int i = 0; i < Count; ++i)
    m[i] = matrix_element<Transposed>(rows, i, 0) | u32(matrix_element<Transposed>(rows, i, 1)) << 16;
  __syncwarp();
}

template <bool Transposed = false, int Count>
void store_matrices(u32 row, const u32 (&m)[Count]) {
  const auto& rows = emulator::exchange({row});
  for (int i = 0; i < 2 * Count; ++i) matrix_element<Transposed>(rows, i / 2, i % 2) = m[i / 2] >> i % 2 * 16;
}

inline u32 transpose_matrix(u32 m) {
  const auto& all = emulator::exchange({m});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return u16(all[8 * t + g / 2][0] >> g % 2 * 16) | all[8 * t + 4 + g / 2][0] >> g % 2 * 16 << 16;
}

inline u32 round_to_tf32(u32 bits) { return std::isfinite(__uint_as_float(bits)) ? (bits + 0x1000) & ~0x1fffu : bits; }

template <class T>
float2 operand_pair(u32 word) {
  if constexpr (is_same<T, float>)
    return {__uint_as_float(word & ~0x1fffu), 0};
  else
    return unpack<T>(word);
}

template <class T>
__attribute__((noinline)) void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const auto& all = emulator::exchange({a0, a1, a2, a3, b0, b1});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      const float2 a = operand_pair<T>(all[4 * g + k % 4][i / 2 + k / 4 * 2]),
                   b = operand_pair<T>(all[4 * (2 * t + i % 2) + k % 4][4 + k / 4]);
      d[i] += a.x * b.x + a.y * b.y;
    }
}

// Four bits of exponent, biased by 7, and three of mantissa. There is no Inf, and only 0x7f and 0xff are NaN.
inline float widen(e4m3 v) {
  const int exponent = v.bits >> 3 & 15, mantissa = v.bits & 7;
  const float magnitude = (v.bits & 0x7f) == 0x7f ? NAN
                          : exponent              ? (8 + mantissa) * (1 << exponent) / 1024.f
                                                  : mantissa / 512.f;
  return v.bits & 0x80 ? -magnitude : magnitude;
}

// cvt.rn.satfinite: the nearest finite number, and of two the even one.
inline float2 unpack_e4m3(u16 pair) { return {widen(e4m3{u8(pair)}), widen(e4m3{u8(pair >> 8)})}; }
template <bool Relu = false>
u16 pack_e4m3(float low, float high) {
  const auto nearest = [](float v) {
    if (v != v) return 0x7f;
    if (Relu && v <= 0) return 0;
    u8 code = 0;
    for (int bit = 64; bit; bit /= 2) code += widen(e4m3{u8(code + bit)}) <= fabs(v) ? bit : 0;
    const float middle = (widen(e4m3{code}) + widen(e4m3{u8(code + 1)})) / 2;
    return code + (fabs(v) > middle || (fabs(v) == middle && code % 2)) | std::signbit(v) << 7;
  };
  return nearest(low) | nearest(high) << 8;
}

// The ISA says only that a sum of E4M3 products has less than fp32's precision. Published measurements of Hopper and
// Ada find that the terms are aligned to the largest and cut off 13 bits below its first, as the result then is.
inline float sum_of_e4m3_products(float sum, const float (&products)[32]) {
  const auto cut = [](float v, float like) {
    const float unit = __uint_as_float(__float_as_uint(like) & 0x7f800000) / 8192;
    return unit ? std::trunc(v / unit) * unit : v;
  };
  float largest = fabs(sum);
  for (float product : products) largest = std::fmax(largest, fabs(product));
  sum = cut(sum, largest);
  for (float product : products) sum += cut(product, largest);
  return cut(sum, sum);
}

// Register r of A holds row g + 8 (r % 2), and that of B column g. Each has terms 4 t to 4 t + 3, and the later half of
// the registers those 16 further on.
template <>
inline void mma<e4m3>(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const auto& all = emulator::exchange({a0, a1, a2, a3, b0, b1});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    float products[32];
    for (int k = 0; k < 32; ++k) {
      const u32 a = all[4 * g + k % 16 / 4][i / 2 + k / 16 * 2], b = all[4 * (2 * t + i % 2) + k % 16 / 4][4 + k / 16];
      products[k] = widen(e4m3{u8(a >> k % 4 * 8)}) * widen(e4m3{u8(b >> k % 4 * 8)});
    }
    d[i] += sum_of_e4m3_products(0, products);
  }
}

template <class T>
void mma(float (&d)[4], u32 a0, u32 a1, u32 b0) {
  mma<T>(d, a0, a1, 0, 0, b0, 0);
}

inline void sync_threads(int barrier, int threads) { emulator::barrier(barrier, threads, true); }
inline void arrive_threads(int barrier, int threads) { emulator::barrier(barrier, threads, false); }
inline void await_previous_kernel() {}
inline void release_next_kernel() {}

}  // namespace convfind

// The memory, matrix and barrier instructions of sm_80 and later. tests/emulator holds a twin of this file.
#pragma once

#include "common/scalar.cuh"

namespace convfind {

// Shared memory

// The block's dynamic shared memory. Static __shared__ variables would cost it its alignment.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts a copy of 4, 8 or 16 aligned bytes into shared memory. Unless `real`, it reads nothing and writes zeros.
template <int Bytes>
DEVICE void copy_async(u32 to, const void* from, bool real = true) {
  const int read = real ? Bytes : 0;
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(read), "n"(Bytes)
                 : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Reads 16 bytes that no kernel writes meanwhile, past L1, and has L2 fetch the rest of their 128-byte line.
DEVICE void load_once(u32 (&words)[4], const void* from) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// ldmatrix: lanes 8i to 8i + 7 give the addresses of the 16-byte rows of matrix i. `Count` is 1, 2 or 4.
template <bool Transposed = false, int Count>
DEVICE void load_matrices(u32 (&m)[Count], u32 row) {
#define LDMATRIX(shape, list, ...)                                                                                   \
  if constexpr (Transposed)                                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 " list : __VA_ARGS__ : "r"(row) : "memory"); \
  else                                                                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " list : __VA_ARGS__ : "r"(row) : "memory")
  if constexpr (Count == 1) {
    LDMATRIX("x1", "{%0}, [%1];", "=r"(m[0]));
  } else if constexpr (Count == 2) {
    LDMATRIX("x2", "{%0, %1}, [%2];", "=r"(m[0]), "=r"(m[1]));
  } else {
    LDMATRIX("x4", "{%0, %1, %2, %3}, [%4];", "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]));
  }
#undef LDMATRIX
}

// movmatrix: transposes one 8 x 8 matrix across the warp.
DEVICE u32 transpose_matrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// stmatrix, the inverse of `load_matrices`, for 2 or 4 matrices. GPUs before Hopper use shuffles instead.
template <bool Transposed = false, int Count>
DEVICE void store_matrices(u32 row, const u32 (&m)[Count]) {
#if __CUDA_ARCH__ >= 900
#define STMATRIX(shape, list, ...)                                                                          \
  if constexpr (Transposed)                                                                                 \
    asm volatile("stmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 [%0], " list::"r"(row), __VA_ARGS__ \
                 : "memory");                                                                               \
  else                                                                                                      \
    asm volatile("stmatrix.sync.aligned.m8n8." shape ".shared.b16 [%0], " list::"r"(row), __VA_ARGS__ : "memory")
  if constexpr (Count == 2) {
    STMATRIX("x2", "{%1, %2};", "r"(m[0]), "r"(m[1]));
  } else {
    STMATRIX("x4", "{%1, %2, %3, %4};", "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]));
  }
#undef STMATRIX
#else
  const int lane = threadIdx.x % 32;
  UNROLLED (int i = 0; i < Count; ++i) {
    const u32 to = __shfl_sync(~0u, row, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(Transposed ? transpose_matrix(m[i]) : m[i]) : "memory");
  }
#endif
}

// Tensor cores: d += a b, as mma.sync m16n8k16 and m16n8k8 on 16-bit operands.

template <class T>
DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (is_same<T, bf16>)
    MMA("bf16");
  else
    MMA("f16");
#undef MMA
}

template <class T>
DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 b0) {
#define MMA(type)                                                                                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                                 \
      : "r"(a0), "r"(a1), "r"(b0))
  if constexpr (is_same<T, bf16>)
    MMA("bf16");
  else
    MMA("f16");
#undef MMA
}

// m16n8k8 on TF32, whose registers are laid out as m16n8k16's. It drops the low bits that `round_to_tf32` rounds off.
template <>
DEVICE void mma<float>(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// m16n8k32 on E4M3, for sm_89 and later: a byte lies where it would in m16n8k16's registers. The instruction keeps
// only about 13 bits of a sum, so it starts from zero.
template <>
DEVICE void mma<e4m3>(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  float own[4];
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %10, %10, %10};"
      : "=f"(own[0]), "=f"(own[1]), "=f"(own[2]), "=f"(own[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(0.f));
  UNROLLED (int i = 0; i < 4; ++i) d[i] += own[i];
}

// For sm_89 and later. It rounds to nearest even, keeps a NaN, and turns whatever is too large into 448.
template <bool Relu = false>
DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  if constexpr (Relu)
    asm("cvt.rn.satfinite.relu.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return unpack<fp16>(halves);
}

DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Named barriers, for `threads` threads of the block. Barrier 0 is that of __syncthreads.

DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Dependent launch. Both do nothing in an ordinary launch.

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace convfind

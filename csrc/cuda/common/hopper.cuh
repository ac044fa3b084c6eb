// The PTX instructions that need sm_90a: mbarrier, TMA and wgmma. tests/emulator holds a twin of this file.
#pragma once

#include "common/ptx.cuh"

namespace convfind {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane of a warp, all of which must call it. Knowing that lane to be alone, ptxas wraps no loop round each
// of its TMA instructions.
DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(is_elected));
  return is_elected;
}

// Barriers in shared memory

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits until the phase of this parity is complete. A wait that cannot end traps, so the GPU does not hang.
DEVICE void await_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      ".reg .u32 tries;\n"
      "mov.u32 tries, 0;\n"
      "retry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra finished;\n"
      "add.u32 tries, tries, 1;\n"
      "setp.lt.u32 done, tries, 0x1000000;\n"
      "@done bra retry;\n"
      "trap;\n"
      "finished:\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later TMA and wgmma accesses.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Clusters. A block must not end while another may still reach into its shared memory.

// Like `__syncthreads`, for the whole cluster.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

DEVICE void arrive_in_block(u32 rank, u32 barrier) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// TMA. Coordinates are innermost first.

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// With `Blocks`, a load lands at the same place in that many blocks of the cluster, and on the same barrier in each.
#define TMA_LOAD_AS(kind, operands, ...)                                                               \
  asm volatile("cp.async.bulk.tensor." kind " [%0], " operands ";" ::"r"(to), "l"(&map), "r"(barrier), \
               "h"(u16((1 << Blocks) - 1)), __VA_ARGS__                                                \
               : "memory")
#define TMA_LOAD(shape, operands, ...)                                         \
  if constexpr (Blocks == 1)                                                   \
    TMA_LOAD_AS(shape ".mbarrier::complete_tx::bytes", operands, __VA_ARGS__); \
  else                                                                         \
    TMA_LOAD_AS(shape ".mbarrier::complete_tx::bytes.multicast::cluster", operands ", %3", __VA_ARGS__)
template <int Blocks = 1>
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y) {
  TMA_LOAD("2d.shared::cluster.global", "[%1, {%4, %5}], [%2]", "r"(x), "r"(y));
}
template <int Blocks = 1>
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  TMA_LOAD("3d.shared::cluster.global", "[%1, {%4, %5, %6}], [%2]", "r"(x), "r"(y), "r"(z));
}
template <int Blocks = 1>
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n) {
  TMA_LOAD("4d.shared::cluster.global", "[%1, {%4, %5, %6, %7}], [%2]", "r"(c), "r"(w), "r"(h), "r"(n));
}
template <int Blocks = 1>
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n) {
  TMA_LOAD("5d.shared::cluster.global", "[%1, {%4, %5, %6, %7, %8}], [%2]", "r"(c), "r"(w), "r"(h), "r"(d), "r"(n));
}
template <int Blocks = 1>
DEVICE void load_im2col(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n, u16 dw, u16 dh) {
  TMA_LOAD("4d.shared::cluster.global.im2col", "[%1, {%4, %5, %6, %7}], [%2], {%8, %9}", "r"(c), "r"(w), "r"(h), "r"(n),
           "h"(dw), "h"(dh));
}
template <int Blocks = 1>
DEVICE void load_im2col(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n, u16 dw, u16 dh,
                        u16 dd) {
  TMA_LOAD("5d.shared::cluster.global.im2col", "[%1, {%4, %5, %6, %7, %8}], [%2], {%9, %10, %11}", "r"(c), "r"(w),
           "r"(h), "r"(d), "r"(n), "h"(dw), "h"(dh), "h"(dd));
}
#undef TMA_LOAD_AS
#undef TMA_LOAD

DEVICE void store_box(const TensorMap& map, u32 from, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(from),
               "r"(x), "r"(y)
               : "memory");
}
DEVICE void store_box(const TensorMap& map, u32 from, int c, int w, int h, int n) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(from), "r"(c), "r"(w), "r"(h), "r"(n)
               : "memory");
}
DEVICE void store_box(const TensorMap& map, u32 from, int c, int w, int h, int d, int n) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n)
               : "memory");
}
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups still read shared memory.
template <int Pending>
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Registers move from the producer's warpgroup to the consumers'.

template <int Count>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// wgmma

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving accesses to accumulators across an `await_wgmma`.
template <int Count>
DEVICE void pin_registers(float (&d)[Count]) {
  UNROLLED (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// clang-format off
#define WGMMA_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA_LIST_32 WGMMA_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_LIST_48 WGMMA_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_LIST_64 WGMMA_LIST_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_LIST_80 WGMMA_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_LIST_96 WGMMA_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_LIST_112 WGMMA_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_LIST_128 WGMMA_LIST_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_LIST_144 WGMMA_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_LIST_160 WGMMA_LIST_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_LIST_176 WGMMA_LIST_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WGMMA_LIST_192 WGMMA_LIST_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_LIST_208 WGMMA_LIST_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WGMMA_LIST_224 WGMMA_LIST_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_LIST_240 WGMMA_LIST_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WGMMA_LIST_256 WGMMA_LIST_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_8(i) WGMMA_4(i), WGMMA_4(i + 4)
#define WGMMA_REGISTERS_16 WGMMA_8(0)
#define WGMMA_REGISTERS_32 WGMMA_REGISTERS_16, WGMMA_8(8)
#define WGMMA_REGISTERS_48 WGMMA_REGISTERS_32, WGMMA_8(16)
#define WGMMA_REGISTERS_64 WGMMA_REGISTERS_48, WGMMA_8(24)
#define WGMMA_REGISTERS_80 WGMMA_REGISTERS_64, WGMMA_8(32)
#define WGMMA_REGISTERS_96 WGMMA_REGISTERS_80, WGMMA_8(40)
#define WGMMA_REGISTERS_112 WGMMA_REGISTERS_96, WGMMA_8(48)
#define WGMMA_REGISTERS_128 WGMMA_REGISTERS_112, WGMMA_8(56)
#define WGMMA_REGISTERS_144 WGMMA_REGISTERS_128, WGMMA_8(64)
#define WGMMA_REGISTERS_160 WGMMA_REGISTERS_144, WGMMA_8(72)
#define WGMMA_REGISTERS_176 WGMMA_REGISTERS_160, WGMMA_8(80)
#define WGMMA_REGISTERS_192 WGMMA_REGISTERS_176, WGMMA_8(88)
#define WGMMA_REGISTERS_208 WGMMA_REGISTERS_192, WGMMA_8(96)
#define WGMMA_REGISTERS_224 WGMMA_REGISTERS_208, WGMMA_8(104)
#define WGMMA_REGISTERS_240 WGMMA_REGISTERS_224, WGMMA_8(112)
#define WGMMA_REGISTERS_256 WGMMA_REGISTERS_240, WGMMA_8(120)
#define WGMMA_TYPED(shape, n, A, B, KEEP, transposes)                                                            \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;"                                             \
               "wgmma.mma_async.sync.aligned.m64n" #n shape " {" WGMMA_LIST_##n "}, %" #A ", %" #B               \
               ", keep, 1, 1" transposes "; }"                                                                   \
               : WGMMA_REGISTERS_##n : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(TransposeA)), "n"(int(TransposeB)))
#define WGMMA(n, A, B, KEEP, TA, TB)                                                                             \
  if constexpr (2 * Count == n) {                                                                                \
    if constexpr (is_same<T, float>) WGMMA_TYPED("k8.f32.tf32.tf32", n, A, B, KEEP, "");                         \
    else if constexpr (is_same<T, e4m3>) WGMMA_TYPED("k32.f32.e4m3.e4m3", n, A, B, KEEP, "");                    \
    else if constexpr (is_same<T, bf16>) WGMMA_TYPED("k16.f32.bf16.bf16", n, A, B, KEEP, ", %" #TA ", %" #TB);   \
    else WGMMA_TYPED("k16.f32.f16.f16", n, A, B, KEEP, ", %" #TA ", %" #TB);                                     \
  }

// d = a b, or d += a b, for 64 rows of a and 2 Count columns of b, over 32 bytes of terms. A transposed operand is
// MN-major. `float` means TF32. With `e4m3`, `d` keeps only about 13 bits.
// Where `accumulate` is known only at run time, `d` must have been initialised. Otherwise ptxas 12.8 and earlier define
// it in the middle of the pipeline, and then wait for each wgmma before they issue the next.
template <class T, bool TransposeA, bool TransposeB, int Count>
DEVICE void wgmma(float (&d)[Count], u64 a, u64 b, bool accumulate) {
  static_assert(Count % 8 == 0 && Count <= 128, "N must be a multiple of 16, up to 256");
  static_assert(sizeof(T) == 2 || !(TransposeA || TransposeB), "TF32 and FP8 operands are K-major");
  WGMMA(16, 8, 9, 10, 11, 12)
  WGMMA(32, 16, 17, 18, 19, 20)
  WGMMA(48, 24, 25, 26, 27, 28)
  WGMMA(64, 32, 33, 34, 35, 36)
  WGMMA(80, 40, 41, 42, 43, 44)
  WGMMA(96, 48, 49, 50, 51, 52)
  WGMMA(112, 56, 57, 58, 59, 60)
  WGMMA(128, 64, 65, 66, 67, 68)
  WGMMA(144, 72, 73, 74, 75, 76)
  WGMMA(160, 80, 81, 82, 83, 84)
  WGMMA(176, 88, 89, 90, 91, 92)
  WGMMA(192, 96, 97, 98, 99, 100)
  WGMMA(208, 104, 105, 106, 107, 108)
  WGMMA(224, 112, 113, 114, 115, 116)
  WGMMA(240, 120, 121, 122, 123, 124)
  WGMMA(256, 128, 129, 130, 131, 132)
}
// clang-format on

}  // namespace convfind

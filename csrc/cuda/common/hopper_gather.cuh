// The sm_90a instructions for operands that TMA cannot load. tests/emulator holds a twin of this file.
#pragma once

#include "common/hopper.cuh"

namespace convfind {

// Arrives at a barrier once all of this thread's earlier `copy_async`s have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// clang-format off
#define WGMMA_HELD_TYPED(shape, n, A, KEEP, transpose)                                                           \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;"                                               \
               "wgmma.mma_async.sync.aligned.m64n" #n shape " {" WGMMA_LIST_##n "}, " A                          \
               ", keep, 1, 1" transpose "; }"                                                                    \
               : WGMMA_REGISTERS_##n                                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(TransposeB)))
#define WGMMA_HELD(n, A, KEEP, TB)                                                                               \
  if constexpr (2 * Count == n) {                                                                                \
    if constexpr (is_same<T, float>) WGMMA_HELD_TYPED("k8.f32.tf32.tf32", n, A, KEEP, "");                       \
    else if constexpr (is_same<T, bf16>) WGMMA_HELD_TYPED("k16.f32.bf16.bf16", n, A, KEEP, ", " TB);             \
    else WGMMA_HELD_TYPED("k16.f32.f16.f16", n, A, KEEP, ", " TB);                                               \
  }

// `wgmma` with a in registers, where each warp holds its 16 rows as for `mma`.
template <class T, bool TransposeB, int Count>
DEVICE void wgmma_held(float (&d)[Count], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(Count == 32 || Count == 64 || Count == 128, "N must be 64, 128 or 256");
  static_assert(sizeof(T) == 2 || !TransposeB, "TF32 operands are K-major");
  WGMMA_HELD(64, "{%32, %33, %34, %35}, %36", "%37", "%38")
  WGMMA_HELD(128, "{%64, %65, %66, %67}, %68", "%69", "%70")
  WGMMA_HELD(256, "{%128, %129, %130, %131}, %132", "%133", "%134")
}
// clang-format on

}  // namespace convfind

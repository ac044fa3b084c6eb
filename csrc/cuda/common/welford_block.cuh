// Merges the moments of a warp's or a block's threads, always in the same order.
#pragma once

#include "common/ptx.cuh"
#include "common/welford.cuh"

namespace convfind {

// Over the lanes that are `First` apart within a run of `End`. The lowest of them gets the total.
template <int First, int End, int Channels>
DEVICE void merge_lanes(Welford<float, Channels>& own) {
#pragma unroll 1
  for (int bit = First; bit < End; bit *= 2) {
    Welford<float, Channels> other;
    other.count = __shfl_xor_sync(~0u, own.count, bit);
    UNROLLED (int c = 0; c < Channels; ++c) {
      other.mean[c] = __shfl_xor_sync(~0u, own.mean[c], bit);
      other.squares[c] = __shfl_xor_sync(~0u, own.squares[c], bit);
    }
    own += other;
  }
}

// Over `members` threads that are `step` apart, of which this one is number `member`. Member 0 gets the total.
// The whole block must call it, an idle thread with a number past the last. It overwrites a `Moments` of shared memory
// for each thread.
template <class Moments>
DEVICE void merge_members(Moments& own, int member, int members, int step) {
  Moments* const mine = reinterpret_cast<Moments*>(shared_memory()) + threadIdx.x;
  __syncthreads();
#pragma unroll 1
  while (members > 1) {
    const int kept = (members + 1) / 2;
    if (member >= kept && member < members) *mine = own;
    __syncthreads();
    if (member + kept < members) own += mine[kept * step];
    members = kept;
  }
}

}  // namespace convfind

// The cp.async pipeline that both planar implicit GEMMs run.
#pragma once

#include "common/bits.cuh"
#include "common/ptx.cuh"

namespace convfind {

// Calls `fetch(shared address)` for each step in order, `Stages - 1` steps ahead of `multiply(pointer)`.
template <int Stages, int StageBytes, class Fetch, class Multiply>
DEVICE void run_ring(int steps, const Fetch& fetch, const Multiply& multiply) {
  const u32 ring = shared_address(shared_memory());
#pragma unroll 1
  for (int step = 1 - Stages, filled = 0; step < steps; ++step) {
    await_copies<Stages - 2>();
    __syncthreads();
    if (step + Stages - 1 < steps) fetch(ring + filled * StageBytes);
    commit_copies();
    filled = filled + 1 == Stages ? 0 : filled + 1;
    if (step >= 0) multiply(shared_memory() + filled * StageBytes);
  }
}

// A register of T, ready for `mma<T>`.
template <class T>
DEVICE u32 as_operand(u32 word) {
  return sizeof(T) == 4 ? round_to_tf32(word) : word;
}

}  // namespace convfind

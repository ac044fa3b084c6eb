// Copies filters between [channel][tap] and [tap][channel] order, and converts their type on the way.
#pragma once

#include "common/ptx.cuh"
#include "common/scalar.cuh"

namespace convfind {

// A block takes `chunk` channels of one filter through shared memory, so that both sides are walked in order.
template <class Config>
struct TurnFilters {
  static constexpr int THREADS = 256;

  struct Params {
    const typename Config::InT* source;
    typename Config::OutT* result;
    u32 channels, taps, chunk, chunks;
  };

  // Calls `visit(place in the tile, place in the tensor)` on this thread's elements.
  template <bool ChannelsLast, class Visit>
  static DEVICE void for_each(const Params& p, const Visit& visit) {
    const u32 first = blockIdx.x % p.chunks * p.chunk, width = min(p.chunk, p.channels - first);
    const u32 filter = blockIdx.x / p.chunks * p.channels * p.taps;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < width * p.taps; i += THREADS) {
      if constexpr (ChannelsLast)
        visit(i % width * p.taps + i / width, filter + i / width * p.channels + first + i % width);
      else
        visit(i, filter + first * p.taps + i);
    }
  }

  static DEVICE void run(const Params& p) {
    float* tile = reinterpret_cast<float*>(shared_memory());
    release_next_kernel();
    await_previous_kernel();
    for_each<!Config::TO_CHANNELS_LAST>(p, [&](u32 held, u32 at) { tile[held] = widen(p.source[at]); });
    __syncthreads();
    for_each<Config::TO_CHANNELS_LAST>(
        p, [&](u32 held, u32 at) { p.result[at] = narrow<typename Config::OutT>(tile[held]); });
  }
};

}  // namespace convfind

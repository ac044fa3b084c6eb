// Copies a tensor between any two layouts, through a shared tile of 64 channels by 64 pixels.
// On each side, threads run along whichever of the two is closer together in memory.
#pragma once

#include "common/ptx.cuh"

namespace convfind {

template <class Config>
struct Transpose {
  using T = typename Config::T;
  static constexpr int TILE = 64, PITCH = TILE + (sizeof(T) == 2 ? 2 : 1), THREADS = 256, TURNS = TILE * TILE / THREADS;

  struct Strides {
    i64 n, c, d, h, w;
  };
  struct Params {
    const T* from;
    T* to;
    Strides from_strides, to_strides;
    i64 pixels;  // of the whole batch
    int channels, depth, height, width;
  };

  static DEVICE i64 offset_of(const Params& p, const Strides& s, i64 pixel) {
    const i64 row = pixel / p.width, plane = row / p.height;
    return plane / p.depth * s.n + plane % p.depth * s.d + row % p.height * s.h + pixel % p.width * s.w;
  }

  // Calls `visit(turn, offset in the tensor, index in the tile)` for this thread's elements.
  template <bool ChannelsInner, class Visit>
  static DEVICE void for_each(const Params& p, const i64* offsets, i64 channel_stride, int first_channel,
                              const Visit& visit) {
    UNROLLED (int turn = 0; turn < TURNS; ++turn) {
      const int inner = threadIdx.x % TILE, outer = threadIdx.x / TILE + turn * (THREADS / TILE);
      const int channel = ChannelsInner ? inner : outer, pixel = ChannelsInner ? outer : inner;
      if (offsets[pixel] >= 0 && first_channel + channel < p.channels)
        visit(turn, offsets[pixel] + (first_channel + channel) * channel_stride, pixel * PITCH + channel);
    }
  }

  static DEVICE void run(const Params& p) {
    i64* offsets = reinterpret_cast<i64*>(shared_memory());
    T* tile = reinterpret_cast<T*>(offsets + 2 * TILE);
    const u32 channel_tiles = ceil_div(p.channels, TILE);
    const int first_channel = blockIdx.x % channel_tiles * TILE;
    if (threadIdx.x < 2 * TILE) {
      const i64 pixel = i64(blockIdx.x / channel_tiles) * TILE + threadIdx.x % TILE;
      offsets[threadIdx.x] =
          pixel < p.pixels ? offset_of(p, threadIdx.x < TILE ? p.from_strides : p.to_strides, pixel) : -1;
    }
    __syncthreads();
    T held[TURNS];
    for_each<Config::FROM_CHANNELS_INNER>(p, offsets, p.from_strides.c, first_channel,
                                          [&](int turn, i64 at, int) { held[turn] = p.from[at]; });
    for_each<Config::FROM_CHANNELS_INNER>(p, offsets, p.from_strides.c, first_channel,
                                          [&](int turn, i64, int index) { tile[index] = held[turn]; });
    __syncthreads();
    for_each<Config::TO_CHANNELS_INNER>(p, offsets + TILE, p.to_strides.c, first_channel,
                                        [&](int, i64 at, int index) { p.to[at] = tile[index]; });
  }
};

}  // namespace convfind

// Copies between a dense channels-last tensor and one of any strides, in the widest vectors that both allow.
#pragma once

#include "common/bits.cuh"
#include "common/ptx.cuh"

namespace convfind {

template <class Config>
struct LayoutCopy {
  using Element = Bits<Config::ELEMENT_BYTES>;
  using Index = select<Config::WIDE_INDICES, u64, u32>;
  static constexpr int THREADS = 256;

  struct Params {
    Element *strided, *channels_last;
    i64 n_stride, c_stride, d_stride, h_stride, w_stride;
    i64 pixels, channels, depth, height, width;  // `pixels` counts the whole batch
  };

  static DEVICE Element* strided_pixel(const Params& p, Index pixel) {
    const Index row = pixel / Index(p.width), offset = pixel % Index(p.width) * Index(p.w_stride);
    if constexpr (Config::FLAT) return p.strided + (offset + row * Index(p.n_stride));
    const Index plane = row / Index(p.height);
    return p.strided + (offset + row % Index(p.height) * Index(p.h_stride) +
                        plane % Index(p.depth) * Index(p.d_stride) + plane / Index(p.depth) * Index(p.n_stride));
  }
  static DEVICE Element* strided_element(const Params& p, Index pixel, Index channel) {
    return strided_pixel(p, pixel) + channel * Index(p.c_stride);
  }
};

// For a strided tensor whose channels are adjacent too, such as a slice of a concatenation.
template <class Config>
struct CopyPixels : LayoutCopy<Config> {
  using Base = LayoutCopy<Config>;
  using typename Base::Index, typename Base::Params;
  using Vector = Packet<typename Base::Element, Config::CHANNEL_VECTOR>;

  static DEVICE void run(const Params& p) {
    const Index vectors = Index(p.channels) / Config::CHANNEL_VECTOR,
                index = Index(blockIdx.x) * Base::THREADS + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (index >= vectors * Index(p.pixels)) return;
    Vector &dense = reinterpret_cast<Vector*>(p.channels_last)[index],
           &strided = reinterpret_cast<Vector*>(Base::strided_pixel(p, index / vectors))[index % vectors];
    if constexpr (Config::TO_CHANNELS_LAST)
      dense = strided;
    else
      strided = dense;
  }
};

// For any other, through a shared tile [channel][pixel]. Threads run along pixels on the strided side and along
// channels on the dense one. Rows are rotated by 16 bytes a channel vector, which spreads the dense side's accesses
// over the banks.
template <class Config, class Base = LayoutCopy<Config>>
struct Transpose : Base {
  using typename Base::Element, typename Base::Index, typename Base::Params;
  static constexpr int CHANNELS = Config::TILE_CHANNELS, PIXELS = Config::TILE_PIXELS;

  static DEVICE Element& in_tile(int channel, int pixel) {
    const int rotation = channel / Config::CHANNEL_VECTOR * (16 / Config::ELEMENT_BYTES);
    return reinterpret_cast<Element*>(shared_memory())[channel * PIXELS + (pixel + rotation) % PIXELS];
  }

  // Moves one side's part of the tile, from memory if `Load` and else to it.
  template <bool Dense, bool Load>
  static DEVICE void move(const Params& p, Index first_channel, Index first_pixel) {
    constexpr int WIDTH = Dense ? Config::CHANNEL_VECTOR : Config::PIXEL_VECTOR,
                  PER_ROW = (Dense ? CHANNELS : PIXELS) / WIDTH;
    constexpr int TURNS = CHANNELS * PIXELS / WIDTH / Base::THREADS;
    using Vector = Packet<Element, WIDTH>;
    const auto for_each = [&](const auto& visit) {
      UNROLLED (int turn = 0; turn < TURNS; ++turn) {
        const u32 index = turn * Base::THREADS + threadIdx.x, along = index % PER_ROW * WIDTH, across = index / PER_ROW;
        const u32 channel = Dense ? along : across, pixel = Dense ? across : along;
        const Index c = first_channel + channel, at = first_pixel + pixel;
        Element* global = Dense ? p.channels_last + (at * Index(p.channels) + c) : Base::strided_element(p, at, c);
        if (c < Index(p.channels) && at < Index(p.pixels))
          visit(turn, *reinterpret_cast<Vector*>(global), channel, pixel);
      }
    };
    Vector held[TURNS];
    if constexpr (Load) for_each([&](int turn, const Vector& global, int, int) { held[turn] = global; });
    for_each([&](int turn, Vector& global, int channel, int pixel) {
      if constexpr (Dense) {
        UNROLLED (int i = 0; i < WIDTH; ++i) exchange<Load>(in_tile(channel + i, pixel), held[turn].values[i]);
      } else {
        exchange<Load>(reinterpret_cast<Vector&>(in_tile(channel, pixel)), held[turn]);
      }
      if constexpr (!Load) global = held[turn];
    });
  }

  template <bool IntoTile, class V>
  static DEVICE void exchange(V& tile, V& held) {
    if constexpr (IntoTile)
      tile = held;
    else
      held = tile;
  }

  static DEVICE void run(const Params& p) {
    // From the end backwards: the kernels before and after go forwards, so each starts on what L2 still holds.
    const u32 channel_tiles = ceil_div<Index>(p.channels, CHANNELS), tile = gridDim.x - 1 - blockIdx.x;
    const Index first_channel = Index(tile % channel_tiles) * CHANNELS,
                first_pixel = Index(tile / channel_tiles) * PIXELS;
    release_next_kernel();
    await_previous_kernel();
    move<!Config::TO_CHANNELS_LAST, true>(p, first_channel, first_pixel);
    __syncthreads();
    move<Config::TO_CHANNELS_LAST, false>(p, first_channel, first_pixel);
  }
};

}  // namespace convfind

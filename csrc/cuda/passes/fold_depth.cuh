// Copies a volume of any strides into dense channels-last memory in which each plane holds, as its channels
// [group][tap][channel], the planes that the filter's depth taps read for it. The copies are those of transpose.cuh.
#pragma once

#include "passes/transpose.cuh"

namespace convfind {

__device__ const uint4 PADDING = {};

template <class Config>
struct DepthTaps {
  using Element = Bits<Config::ELEMENT_BYTES>;
  using Index = select<Config::WIDE_INDICES, u64, u32>;
  static constexpr int THREADS = 256;

  struct Params {
    Element *strided, *channels_last;
    i64 n_stride, c_stride, d_stride, h_stride, w_stride;
    i64 pixels, channels, depth, height, width;  // of the copy
    // Plane d and tap t read plane (origin + d * step + t * tap_step) / DIVISOR, if that is whole and exists.
    int origin, step, tap_step, source_depth;
  };

  static DEVICE Element* strided_element(const Params& p, Index pixel, u32 channel) {
    constexpr u32 CHANNELS = Config::GROUP_CHANNELS, TAPS = Config::TAPS;
    const Index row = pixel / Index(p.width), plane = Config::FLAT ? row : row / Index(p.height);
    const Index within = pixel % Index(p.width) * Index(p.w_stride) +
                         (Config::FLAT ? 0 : row % Index(p.height) * Index(p.h_stride)) +
                         plane / Index(p.depth) * Index(p.n_stride);
    // A negative place wraps round to one far past the end.
    const u32 place = p.origin + u32(plane % Index(p.depth)) * p.step + channel / CHANNELS % TAPS * p.tap_step;
    const Index c = channel / (CHANNELS * TAPS) * CHANNELS + channel % CHANNELS, d = place / Config::DIVISOR;
    const bool real = place % Config::DIVISOR == 0 && d < Index(p.source_depth);
    return real ? p.strided + (within + c * Index(p.c_stride) + d * Index(p.d_stride)) : (Element*)&PADDING;
  }
};

template <class Config>
using FoldPlanes = Transpose<Config, DepthTaps<Config>>;

// For a source whose channels are adjacent, in vectors.
template <class Config>
struct FoldPixels : DepthTaps<Config> {
  using Base = DepthTaps<Config>;
  using typename Base::Index, typename Base::Params;
  using Vector = Packet<typename Base::Element, Config::CHANNEL_VECTOR>;

  static DEVICE void run(const Params& p) {
    const Index vectors = Index(p.channels) / Config::CHANNEL_VECTOR,
                index = Index(blockIdx.x) * Base::THREADS + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (index >= vectors * Index(p.pixels)) return;
    reinterpret_cast<Vector*>(p.channels_last)[index] = *reinterpret_cast<const Vector*>(
        Base::strided_element(p, index / vectors, index % vectors * Config::CHANNEL_VECTOR));
  }
};

}  // namespace convfind

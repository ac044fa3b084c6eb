// Moves the pixels that a 1x1 filter touches between a contiguous image and a matrix [channel][pixel of the batch].
// Whatever has no counterpart is zeroed: the end of the matrix's rows, or with SPREAD the pixels that a stride skips.
#pragma once

#include "common/bits.cuh"
#include "common/ptx.cuh"

namespace convfind {

template <class Config>
struct MovePlanes {
  using Element = Bits<Config::ELEMENT_BYTES>;
  using Vector = Packet<Element, Config::VECTOR>;
  static constexpr int CHANNELS = 8;  // of each warp

  struct Params {
    const Element* from;
    Element* to;
    u32 count;  // of the pixels that are written
    u32 channels, images, pitch;
    u32 height, width, rows, columns, stride_h, stride_w;  // the image's size, and how much of it the matrix holds
  };

  // Where the first channel of a written pixel is read, or -1.
  static DEVICE int source_of(const Params& p, u32 pixel) {
    if constexpr (Config::SPREAD) {
      const u32 line = pixel / p.width, h = line % p.height, w = pixel % p.width;
      if (h % p.stride_h || w % p.stride_w) return -1;
      return (line / p.height * p.rows + h / p.stride_h) * p.columns + w / p.stride_w;
    }
    const u32 line = pixel / p.columns, n = line / p.rows;
    if (n >= p.images) return -1;
    return (n * p.channels * p.height + line % p.rows * p.stride_h) * p.width + pixel % p.columns * p.stride_w;
  }

  static DEVICE void run(const Params& p) {
    const u32 groups = p.channels / CHANNELS, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const u32 shares = ceil_div<u32>(groups, Config::TURNS);
    const u32 pixel = (warp / shares * 32 + threadIdx.x % 32) * Config::VECTOR, plane = p.height * p.width;
    const u32 from_step = Config::SPREAD ? p.pitch : plane, to_step = Config::SPREAD ? plane : p.pitch;
    Element* to = p.to + (Config::SPREAD ? pixel / plane * p.channels * plane + pixel % plane : pixel);
    int sources[Config::VECTOR];
    UNROLLED (int i = 0; i < Config::VECTOR; ++i) sources[i] = source_of(p, pixel + i);
    release_next_kernel();
    await_previous_kernel();
    if (pixel >= p.count) return;
    for (u32 first = warp % shares * CHANNELS; first < p.channels; first += shares * CHANNELS) {
      Vector held[CHANNELS];
      UNROLLED (int c = 0; c < CHANNELS; ++c)
        UNROLLED (int i = 0; i < Config::VECTOR; ++i)
          held[c].values[i] = sources[i] < 0 ? 0 : p.from[sources[i] + (first + c) * from_step];
      UNROLLED (int c = 0; c < CHANNELS; ++c) *reinterpret_cast<Vector*>(to + (first + c) * to_step) = held[c];
    }
  }
};

}  // namespace convfind

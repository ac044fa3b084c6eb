// How the implicit GEMMs number their pixels, and where TMA's im2col mode finds them in the source.
// An image is a volume of depth one, whose depth costs no instruction. `Walk` of algorithms/cuda/hopper.py fills it in.
#pragma once

#include "common/hopper.cuh"

namespace convfind {

struct Place {
  int n, d, h, w;
};

template <bool Volume>
struct PixelWalk {
  u32 depth, height, width;  // of the grid of pixels
  int lower_d, lower_h, lower_w, step_d, step_h, step_w;

  static DEVICE Place locate(u32 pixel, u32 depth, u32 height, u32 width) {
    const u32 line = pixel / width, plane = line / height;
    return {int(Volume ? plane / depth : plane), int(Volume ? plane % depth : 0), int(line % height),
            int(pixel % width)};
  }
  DEVICE Place locate(u32 pixel) const { return locate(pixel, depth, height, width); }

  // Where the sum of their numbers lies. One thread divides more slowly than a small tile is multiplied.
  DEVICE Place add(Place at, Place by) const {
    const auto carries = [](int& sum, u32 size) {
      const bool is_over = sum >= int(size);
      sum -= is_over ? size : 0;
      return is_over;
    };
    at.h += by.h + carries(at.w += by.w, width);
    bool carry = carries(at.h, height);
    if constexpr (Volume) carry = carries(at.d += by.d + carry, depth);
    at.n += by.n + carry;
    return at;
  }

  // What a pixel reads at offset zero.
  DEVICE Place corner(Place at) const {
    return {at.n, lower_d + at.d * step_d, lower_h + at.h * step_h, lower_w + at.w * step_w};
  }

  template <int Blocks = 1>
  static DEVICE void load(u32 to, const TensorMap& map, u32 barrier, int channel, Place at, u16 dd, u16 dh, u16 dw) {
    if constexpr (Volume)
      load_im2col<Blocks>(to, map, barrier, channel, at.w, at.h, at.d, at.n, dw, dh, dd);
    else
      load_im2col<Blocks>(to, map, barrier, channel, at.w, at.h, at.n, dw, dh);
  }
};

}  // namespace convfind

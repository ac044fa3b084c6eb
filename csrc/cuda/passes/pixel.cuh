// What the passes over a channels-last image's pixels are given, and their arithmetic. The CPU kernels share this file.
//
// Forward, with v = x + bias, and the mean and `inverse` taken over one pixel's channels:
//   n = (v - mean) inverse,  out = activation((n gamma scale + beta) factor multiplier + addend) + residual.
// Backward, with g = dout activation' factor multiplier and h = g gamma scale:
//   dx = (h - mean(h) - n mean(h n)) inverse,  dgamma = sum(g n scale),  dbeta = sum(g),  dbias = sum(dx).
// Only LAYER_NORM subtracts means. Backward works the statistics out again, which costs less than storing them.
#pragma once

#include "passes/channel.cuh"

namespace convfind {

// In the order of PIXEL_NORMS in core/epilogue.py, and of MODES in passes/pixelnorm.py.
enum PixelNorm { NO_NORM, LAYER_NORM, RMS_NORM, UNIT_NORM };
enum PadMode { ZEROS, REPLICATE, REFLECT };

// Each of `size` positions is taken `repeats` times, and those are padded to `extent`. A negative `before` crops.
struct PlacedAxis {
  int size, repeats, before, extent;

  // The position that `at` is a copy of, or -1.
  DEVICE int source(int mode, int at) const {
    const int last = size * repeats - 1;
    at -= before;
    if (at < 0 || at > last) {
      if (mode == ZEROS) return -1;
      at = mode == REPLICATE ? (at < 0 ? 0 : last) : at < 0 ? -at : 2 * last - at;
    }
    return repeats > 1 ? u32(at) / u32(repeats) : at;
  }

  // Calls `visit` with each position that is a copy of `own`.
  template <class Visit>
  DEVICE void copies(int mode, int own, const Visit& visit) const {
    const int first = before + own * repeats, front = before > 0 ? before : 0, end = before + size * repeats;
    for (int i = 0; i < repeats + (mode == ZEROS ? 0 : front + extent - end); ++i) {
      const int edge = i - repeats, at = edge < 0 ? first + i : edge < front ? edge : end + edge - front;
      if (edge < 0 ? at >= 0 : source(mode, at) == own) visit(at);
    }
  }
};

// Where an image's pixels go in a larger one of `frames` frames, in which `gap` frames from `gap_at` on are left alone.
struct Placement {
  PlacedAxis d, h, w;
  int mode, frames, gap_at, gap;

  DEVICE int placed(int n, int z, int y, int x) const {
    return ((n * frames + z + (z >= gap_at ? gap : 0)) * h.extent + y) * w.extent + x;
  }

  // Of the pixel that is written `index`-th: its number, and that of its source or -1.
  DEVICE void locate(u32 index, int& to, int& from) const {
    const u32 row = index / u32(w.extent), plane = row / u32(h.extent), n = plane / u32(d.extent);
    const int x = index - row * w.extent, y = row - plane * h.extent, z = plane - n * d.extent;
    const int sz = d.source(mode, z), sy = h.source(mode, y), sx = w.source(mode, x);
    to = placed(n, z, y, x);
    from = (sz | sy | sx) < 0 ? -1 : ((n * d.size + sz) * h.size + sy) * w.size + sx;
  }

  // Calls `visit` with the number of each pixel that is a copy of the source's `pixel`.
  template <class Visit>
  DEVICE void copies(u32 pixel, const Visit& visit) const {
    const u32 row = pixel / u32(w.size), plane = row / u32(h.size), n = plane / u32(d.size);
    d.copies(mode, plane - n * d.size, [&](int z) {
      h.copies(mode, row - plane * h.size,
               [&](int y) { w.copies(mode, pixel - row * w.size, [&](int x) { visit(placed(n, z, y, x)); }); });
    });
  }
};

// Pointers are null for what is absent or not wanted.
struct PixelSource {
  const void *x, *bias, *gamma, *beta, *factors;
  const void *multiplier, *addend;  // images of the type of x, which `spread` enlarges to its size
  double eps, scale;
  double a, b;  // the activation's arguments
  int pixels, pixels_per_sample, channels;
  int table_rows;  // from one sample's gamma and beta to the next one's, as in a GroupNorm's coefficients
  Placement spread;

  DEVICE int sample(int pixel) const { return u32(pixel) / u32(pixels_per_sample); }
  DEVICE int modulating(int pixel) const {
    int to, from;
    spread.locate(pixel, to, from);
    return from;
  }
};

struct PixelPassParams {
  PixelSource from;  // its `pixels` are those that are written
  const void* residual;
  void *out, *narrow;  // the second is `out` again, in the type of x
  Placement placement;
};

struct PixelGradientParams {
  PixelSource from;
  const void *grad, *narrow_grad;
  void *total, *grad_x;                 // the first is the sum of those two
  void *grad_multiplier, *grad_addend;  // of the size of x
  void* partial;                        // [part][gamma, beta, bias][channel]
  int parts;
};

struct PixelTotalsParams {
  const void* partial;
  void *grad_gamma, *grad_beta, *grad_bias;
  int parts, channels;
};

struct PlacementGradientParams {
  const void* grad;
  void* grad_x;
  Placement placement;
  int pixels, channels;  // of x
};

template <class A>
struct PixelScale {
  A inverse = 1, weight = 0;  // the second turns sum(h n) into what dx loses along n

  DEVICE PixelScale(int norm, A squares, A channels, A eps) {
    if (norm == UNIT_NORM) {
      const A length = sqrt(squares);
      inverse = 1 / max_or_nan(length, eps), weight = A(length >= eps);
    } else if (norm != NO_NORM) {
      weight = 1 / channels, inverse = 1 / sqrt(squares * weight + eps);
    }
  }
};

}  // namespace convfind

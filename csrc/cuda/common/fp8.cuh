// Tensors in FP8: E4M3 values times a scale, which is a power of two. core/fp8.py gives the same bits.
//
// A kernel cannot know an image's range before it has made all of it. So it is launched twice. The first launch takes
// the expected scale and notes the largest magnitude. The second ends at once if that scale fits, and otherwise does
// the work again with one that does. algorithms/fp8.py supplies the parameters.
#pragma once

#include "common/bits.cuh"
#include "passes/walk.cuh"

namespace convfind {

struct OperandScales {
  const float *image, *weights;
  DEVICE float of(u32 channel) const { return *image * weights[channel]; }
};

struct QuantizeParams {
  u8* values;
  float* scale;
  const float* expected;
  float* peaks;  // what the first launch has found
  int peak_count, is_second;
};

struct Fp8Params {
  OperandScales scales;
  const float* residual_scale;
  QuantizeParams out;
};

// Puts the peak between 128 and 256.
DEVICE float scale_for(float peak) { return __uint_as_float((max(__float_as_uint(peak) >> 23, 8u) - 7) << 23); }
DEVICE float reciprocal_of_scale(float scale) { return __uint_as_float((254u << 23) - __float_as_uint(scale)); }

// NaN for Inf too, which E4M3 lacks and the conversion would turn into 448. `fmaxf` passes over it.
DEVICE float finite_or_nan(float value) { return fmaf(value, 0.f, value); }

DEVICE float warp_max(float value) {
  UNROLLED (int bit = 1; bit < 32; bit *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// Over the block's first `Warps` warps, each of which has four free bytes of shared memory, `Spacing` apart.
template <int Warps, int Spacing = 4>
DEVICE float block_max(float value, u8* shared, int barrier = 0) {
  const auto slot = [shared](int warp) { return reinterpret_cast<float*>(shared + warp * Spacing); };
  value = warp_max(value);
  if (threadIdx.x % 32 == 0) *slot(threadIdx.x / 32) = value;
  sync_threads(barrier, 32 * Warps);
  UNROLLED (int warp = 0; warp < Warps; ++warp) value = fmaxf(value, *slot(warp));
  return value;
}

// The scale that stands once the first launch has ended. A whole warp must call it.
DEVICE float fitting_scale(const QuantizeParams& p) {
  const float expected = *p.expected;
  float peak = 0;
#pragma unroll 5
  for (int i = threadIdx.x % 32; i < p.peak_count; i += 32) peak = fmaxf(peak, p.peaks[i]);
  peak = warp_max(peak);
  const float top = peak * reciprocal_of_scale(expected);
  return peak == 0 || (top >= 4 && top <= 448) ? expected : scale_for(peak);
}

// Begins the second launch, and says whether it has more to do.
DEVICE bool settle_scale(const QuantizeParams& p) {
  release_next_kernel();
  await_previous_kernel();
  const float scale = fitting_scale(p);
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.scale = scale;
  return scale != *p.expected;
}

// One thread's conversions.
struct Quantizer {
  float scale, peak = 0;

  DEVICE u16 pair(float low, float high) {
    low = finite_or_nan(low), high = finite_or_nan(high);
    peak = fmaxf(peak, fmaxf(fabsf(low), fabsf(high)));
    return pack_e4m3(low * reciprocal_of_scale(scale), high * reciprocal_of_scale(scale));
  }

  // `values[i]` is a float.
  template <int Width, class Values>
  DEVICE void store(u8* to, const Values& values) {
    static_assert(Width % 4 == 0, "FP8 is stored in whole words");
    Packet<u32, Width / 4> words;
    UNROLLED (int i = 0; i < Width; i += 4) {
      const u32 low = pair(values[i], values[i + 1]);
      words.values[i / 4] = low | u32(pair(values[i + 2], values[i + 3])) << 16;
    }
    *reinterpret_cast<Packet<u32, Width / 4>*>(to) = words;
  }
};

}  // namespace convfind

// Backward-data can begin the backward of the site that made its input, while that gradient is still on the chip:
//
//   WRITES_MASK        forward: keeps a bit for each output, set where its ReLU let the value through
//   HAS_GATE           zeroes the gradient wherever such a bit is clear
//   HAS_NORM_GRADIENT  sums g and g (raw - mean) for each channel, as `GradientSums` of passes/batchnorm.cuh does
//
// algorithms/relay.py supplies the constants and the parameters.
#pragma once

#include "passes/channel.cuh"

namespace convfind {

struct RelayParams {
  u32* mask;                  // a bit for each element, in memory order
  const void* raw;            // that site's convolution output, laid out as this one's
  const float* coefficients;  // its table: see `Coefficient`
  float a, b;                 // its activation's arguments
};

// One channel of that site's BatchNorm.
template <class Config>
struct NormGradient {
  float scale, shift, mean;

  static DEVICE NormGradient of(const RelayParams& p, u32 channel, u32 channels) {
    const float* column = p.coefficients + channel;
    return {column[SCALE * channels], column[SHIFT * channels], column[MEAN * channels]};
  }

  DEVICE void add(const RelayParams& p, float2& sums, float grad, float raw) const {
    const float g = gradient_from_input(Config::NORM_ACTIVATION, grad, fmaf(raw, scale, shift), p.a, p.b);
    sums.x += g, sums.y += g * (raw - mean);
  }
};

}  // namespace convfind

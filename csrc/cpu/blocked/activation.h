// Activations and their gradients on arrays, in place. Those that models commonly use are vectorised.
#pragma once

#include "cpu/blocked/vector.h"

namespace convfind::BUILD {

// Comparisons are turned so that a NaN passes through.
inline Vector clamped(Vector v, Real low, Real high) {
  v = v < low ? broadcast(low) : v;
  return v > high ? broadcast(high) : v;
}

// 1 / (1 + exp(-v)), where exp(x) = 2^n exp(r) with |r| <= ln(2) / 2 and a Taylor series to the last place of a float.
inline Vector logistic(Vector v) {
  if constexpr (is_same<Real, double>) {
    for (int lane = 0; lane < kLanes; ++lane) v[lane] = sigmoid(v[lane]);
    return v;
  } else {
    constexpr Real kRounder = 0x1.8p23 + 127;  // leaves n, biased as an exponent, in the low bits
    const Vector x = clamped(-v, -87, 89), shifted = x * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
    const Vector r = (x - n * Real(0.693359375)) + n * Real(2.1219444005469057e-4);
    Vector series = broadcast(1. / 5040);
    for (const double term : {1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1., 1.}) series = series * r + Real(term);
    return 1 / (1 + series * Vector(Bits(shifted) << 23));
  }
}

// Applies the activation to `count` values, in an array of whole vectors.
inline void activate_all(int kind, Real* values, int count, Real a, Real b) {
  const auto each = [=](const auto function) {
    for (Real* at = values; at < values + count; at += kLanes) store(at, function(load(at)));
  };
  switch (kind) {
    case IDENTITY:
      return;
    case RELU:
      return each([=](Vector v) { return v < 0 ? Vector{} : v; });
    case CLAMP:
      return each([=](Vector v) { return clamped(v, a, b); });
    case LEAKY_RELU:
      return each([=](Vector v) { return v > 0 ? v : a * v; });
    case SILU:
      return each([=](Vector v) { return v * logistic(v); });
    case SIGMOID:
      return each([=](Vector v) { return logistic(v); });
    case HARDSWISH:
      return each([=](Vector v) { return v * clamped(v + 3, 0, 6) * Real(1. / 6); });
    case HARDSIGMOID:
      return each([=](Vector v) { return clamped(v + 3, 0, 6) * Real(1. / 6); });
    default:
      for (int i = 0; i < count; ++i) values[i] = activate(kind, values[i], a, b);
  }
}

// Replaces each z by grad * activation'(z).
inline void differentiate_all(int kind, Real* z, const Real* grad, int count, Real a, Real b) {
  const auto each = [=](const auto function) {
    for (int i = 0; i < count; i += kLanes) store(z + i, function(load(z + i), load(grad + i)));
  };
  switch (kind) {
    case LEAKY_RELU:
      return each([=](Vector v, Vector g) { return v > 0 ? g : a * g; });
    case SILU:
      return each([=](Vector v, Vector g) {
        const Vector s = logistic(v);
        return g * s * (1 + v * (1 - s));
      });
    case HARDSWISH:
      return each([=](Vector v, Vector g) {
        return v <= -3 ? Vector{} : v >= 3 ? g : g * (v * Real(1. / 3) + Real(0.5));
      });
    default:
      for (int i = 0; i < count; ++i) z[i] = gradient_from_input(kind, grad[i], z[i], a, b);
  }
}

}  // namespace convfind::BUILD

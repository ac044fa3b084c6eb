// The inner loops of the streaming passes. They are plain loops, which each build vectorises for its instruction set.
#pragma once

#include "cpu/blocked/activation.h"

namespace convfind::BUILD {

// Calls `body(i, j)` on each value i of a piece, with j its place in the tables.
template <class Body>
[[gnu::always_inline]] inline void for_values(const Piece<Real>& p, const Body& body) {
  for (int first = 0; first < p.count; first += p.period) {
    const i64 length = std::min(p.period, p.count - first), base = first;
#pragma omp simd
    for (i64 j = 0; j < length; ++j) body(base + j, j);
  }
}

inline Real before_activation(const Piece<Real>& p, i64 i, i64 j) {
  return (p.x[i] * p.scale[j] + p.shift[j]) * p.factor + p.residual[i];
}

inline Real through_bounds(const Piece<Real>& p, i64 i, i64 j) {
  const Real z = before_activation(p, i, j), grad = p.grad[i];
  return (z <= p.low) | (z >= p.high) ? 0 : grad;
}

inline void forward(const Piece<Real> p) {
  for_values(p, [=](i64 i, i64 j) {
    const Real z = before_activation(p, i, j), raised = z < p.low ? p.low : z;
    p.out[i] = raised > p.high ? p.high : raised;
  });
}

inline void moments(const Piece<Real> p) {
  for_values(p, [=](i64 i, i64 j) {
    const Real deviation = p.x[i] - p.mean[j];
    p.first[j] += deviation, p.second[j] += deviation * deviation;
  });
}

inline void gradient_sums(const Piece<Real> p) {
  for_values(p, [=](i64 i, i64 j) {
    const Real g = through_bounds(p, i, j), scaled = g * p.factor;
    p.first[j] += scaled, p.second[j] += scaled * (p.x[i] - p.mean[j]);
    p.out[i] = g;
  });
}

inline void input_gradient(const Piece<Real> p) {
  for_values(p, [=](i64 i, i64 j) {
    p.out[i] = through_bounds(p, i, j) * p.factor * p.scale[j] + (p.correlated[i] * p.slope[j] + p.offset[j]);
  });
}

constexpr PassLoops<Real> kLoops = {forward, moments, gradient_sums, input_gradient, activate_all, differentiate_all};

}  // namespace convfind::BUILD

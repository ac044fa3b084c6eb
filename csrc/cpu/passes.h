// What the streaming passes hand to their inner loops, of which each build in blocked/ has a set.
#pragma once

#include "passes/channel.cuh"

namespace convfind {

// Up to a few thousand contiguous values. Tables repeat every `period` values. What is absent reads as zeros.
template <class A>
struct Piece {
  int count, period;
  const A *x, *residual, *grad, *correlated;  // the last is `x` where the batch's statistics depend on it
  A* out;
  const A *scale, *shift, *mean, *slope, *offset;  // tables
  A *first, *second;                               // tables of sums
  A factor;
  A low, high;  // of an activation that is a clamp; NaN, which compares false, where there is no bound
};

template <class A>
struct PassLoops {
  using Loop = void (*)(Piece<A>);
  Loop forward, moments, gradient_sums, input_gradient;
  // For other activations, in place on arrays that are padded to whole vectors: z to activation(z), or to its gradient.
  void (*activate)(int kind, A* z, int count, A a, A b);
  void (*differentiate)(int kind, A* z, const A* grad, int count, A a, A b);
};

// Set when the extension is loaded.
template <class A>
inline const PassLoops<A>* pass_loops = nullptr;

}  // namespace convfind

// What the streaming passes are given, and what they hand to their inner loops, of which each build in blocked/ has a
// set.
#pragma once

#include "cpu/kernels.h"
#include "passes/channel.cuh"

namespace convfind {

// What the GPU's kernels have as constants.
struct PassOptions {
  int dtype, planar, activation, slope, wide_statistics, wide_norm, published;
};

template <class Shared>
struct PassParams {
  Shared shared;
  PassOptions options;
};

template <template <class> class Kernel>
bool register_pass(const std::string& name) {
  return register_cpu_kernel<Kernel<float>>(name + "_fp32") && register_cpu_kernel<Kernel<double>>(name + "_fp64");
}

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

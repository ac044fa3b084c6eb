// Activations, in float or double. The CPU kernels share this file.
#pragma once

#include "common/scalar.cuh"

namespace convfind {

// In the order of ACTIVATIONS in core/epilogue.py.
enum Activation {
  IDENTITY,
  RELU,
  CLAMP,
  LEAKY_RELU,
  ELU,
  GELU,
  GELU_TANH,
  SILU,
  SIGMOID,
  TANH,
  SOFTPLUS,
  ABS,
  HARDSWISH,
  HARDSIGMOID
};

template <class A>
DEVICE A clamp(A v, A low, A high) {
  return -max_or_nan(-max_or_nan(v, low), -high);
}

template <class A>
DEVICE A sigmoid(A v) {
  if constexpr (is_same<A, float>)
    return fast_divide(1.f, 1.f + fast_exp(-v));
  else
    return 1 / (1 + exp(-v));
}

// `a` and `b` are the operation's arguments. A NaN stays a NaN. With a constant `kind` the switch compiles away.
template <class A>
DEVICE A activate(int kind, A v, A a, A b) {
  switch (kind) {
    case RELU:
      return max_or_nan(v, A(0));
    case CLAMP:
      return clamp(v, a, b);
    case LEAKY_RELU:
      return v > 0 ? v : a * v;
    case ELU:
      return v > 0 ? v : a * expm1(v);
    case GELU:
      return A(0.5) * v * (1 + erf(v * A(0.70710678118654752)));
    case GELU_TANH:
      return v * sigmoid(A(1.5957691216057308) * v * (1 + A(0.044715) * v * v));
    case SILU:
      return v * sigmoid(v);
    case SIGMOID:
      return sigmoid(v);
    case TANH:
      return tanh(v);
    case SOFTPLUS:
      return a * v > b ? v : log1p(exp(a * v)) / a;
    case ABS:
      return fabs(v);
    case HARDSWISH:
      return v * clamp(v + 3, A(0), A(6)) * A(1. / 6);
    case HARDSIGMOID:
      return clamp(v + 3, A(0), A(6)) * A(1. / 6);
    default:
      return v;
  }
}

}  // namespace convfind

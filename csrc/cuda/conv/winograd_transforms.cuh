// Winograd's F(Tile x Tile, 3x3) on the points 0, 1, -1, (2, -2,) and infinity. The CPU kernels share this file.
//
//   forward            y = A' [(G w G') * (B' x B)] A
//   backward-weights   w = G' [(A y A') * (B' x B)] G
//
// Each transform is one of those matrices applied to a line of values, which may be scalars of type S or vectors of
// them.
#pragma once

#include "common/types.cuh"

namespace convfind {

template <int Tile, class S>
struct InputTransform {  // B'
  static constexpr int IN = Tile + 2, OUT = Tile + 2;
  template <class V>
  static DEVICE void apply(const V (&x)[IN], V (&to)[OUT]) {
    if constexpr (Tile == 2) {
      to[0] = x[0] - x[2], to[1] = x[1] + x[2], to[2] = x[2] - x[1], to[3] = x[3] - x[1];
    } else {
      const V even = x[4] - S(4) * x[2], odd = x[3] - S(4) * x[1], near = x[4] - x[2], far = x[3] - x[1];
      to[0] = S(4) * (x[0] - x[2]) + near;
      to[1] = even + odd, to[2] = even - odd;
      to[3] = near + S(2) * far, to[4] = near - S(2) * far;
      to[5] = (x[5] - x[3]) - S(4) * far;
    }
  }
};

template <int Tile, class S>
struct FilterTransform {  // G
  static constexpr int IN = 3, OUT = Tile + 2;
  template <class V>
  static DEVICE void apply(const V (&w)[IN], V (&to)[OUT]) {
    if constexpr (Tile == 2) {
      const V ends = S(0.5) * (w[0] + w[2]);
      to[0] = w[0], to[1] = ends + S(0.5) * w[1], to[2] = ends - S(0.5) * w[1];
    } else {
      const V ends = S(-1. / 6) * (w[0] + w[2]), weighted = S(1. / 24) * w[0] + S(1. / 6) * w[2];
      to[0] = S(0.25) * w[0];
      to[1] = ends - S(1. / 6) * w[1], to[2] = ends + S(1. / 6) * w[1];
      to[3] = weighted + S(1. / 12) * w[1], to[4] = weighted - S(1. / 12) * w[1];
    }
    to[OUT - 1] = w[2];
  }
};

template <int Tile, class S>
struct OutputTransform {  // A'
  static constexpr int IN = Tile + 2, OUT = Tile;
  template <class V>
  static DEVICE void apply(const V (&m)[IN], V (&to)[OUT]) {
    const V sum = m[1] + m[2], difference = m[1] - m[2];
    if constexpr (Tile == 2) {
      to[0] = m[0] + sum, to[1] = difference + m[3];
    } else {
      const V far_sum = m[3] + m[4], far_difference = m[3] - m[4];
      to[0] = m[0] + sum + far_sum;
      to[1] = difference + S(2) * far_difference;
      to[2] = sum + S(4) * far_sum;
      to[3] = difference + S(8) * far_difference + m[5];
    }
  }
};

template <int Tile, class S>
struct OutputGradientTransform {  // A
  static constexpr int IN = Tile, OUT = Tile + 2;
  template <class V>
  static DEVICE void apply(const V (&y)[IN], V (&to)[OUT]) {
    if constexpr (Tile == 2) {
      to[1] = y[0] + y[1], to[2] = y[0] - y[1];
    } else {
      const V even = y[0] + y[2], odd = y[1] + y[3], far_even = y[0] + S(4) * y[2], far_odd = y[1] + S(4) * y[3];
      to[1] = even + odd, to[2] = even - odd;
      to[3] = far_even + S(2) * far_odd, to[4] = far_even - S(2) * far_odd;
    }
    to[0] = y[0], to[OUT - 1] = y[IN - 1];
  }
};

template <int Tile, class S>
struct FilterGradientTransform {  // G'
  static constexpr int IN = Tile + 2, OUT = 3;
  template <class V>
  static DEVICE void apply(const V (&u)[IN], V (&to)[OUT]) {
    const V sum = u[1] + u[2], difference = u[1] - u[2];
    if constexpr (Tile == 2) {
      to[0] = u[0] + S(0.5) * sum, to[1] = S(0.5) * difference, to[2] = S(0.5) * sum + u[3];
    } else {
      const V far_sum = u[3] + u[4];
      to[0] = S(0.25) * u[0] - S(1. / 6) * sum + S(1. / 24) * far_sum;
      to[1] = S(1. / 12) * (u[3] - u[4]) - S(1. / 6) * difference;
      to[2] = S(1. / 6) * (far_sum - sum) + u[5];
    }
  }
};

// Applies a transform down the columns and then along the rows of `load(row, column)`, into `store(row, values)`.
template <class Transform, class V, class Load, class Store>
DEVICE void transform_square(const Load& load, const Store& store) {
  constexpr int IN = Transform::IN, OUT = Transform::OUT;
  V half[OUT][IN];
  UNROLLED (int column = 0; column < IN; ++column) {
    V line[IN], result[OUT];
    UNROLLED (int row = 0; row < IN; ++row) line[row] = load(row, column);
    Transform::apply(line, result);
    UNROLLED (int row = 0; row < OUT; ++row) half[row][column] = result[row];
  }
  UNROLLED (int row = 0; row < OUT; ++row) {
    V result[OUT];
    Transform::apply(half[row], result);
    store(row, result);
  }
}

}  // namespace convfind

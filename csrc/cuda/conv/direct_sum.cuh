// One output element of any convolution, summed straight from its definition. The CPU kernel shares this file.
//
// Every operand has five axes (N or K, C, D, H, W) with any strides. Elements are numbered in the output's memory
// order, so that neighbouring threads touch neighbouring addresses where the layout allows it.
#pragma once

#include "common/epilogue.cuh"

namespace convfind {

template <class Index>
struct DirectGeometry {
  Index x_sizes[5], w_sizes[5], y_sizes[5];
  Index x_strides[5], w_strides[5], y_strides[5];
  Index stride[3], padding[3], dilation[3];
  Index filters_per_group;
  Index count;       // of output elements
  Index spacing[5];  // along each output axis, in element numbers
};

template <class T, class Index, int Dir>
struct DirectSum {
  using A = Accumulator<T>;
  const DirectGeometry<Index>& g;
  Index at[5];  // the output element's coordinates

  DEVICE DirectSum(const DirectGeometry<Index>& geometry, Index element) : g(geometry) {
    const Index(&sizes)[5] = Dir == FWD ? g.y_sizes : Dir == BWD_DATA ? g.x_sizes : g.w_sizes;
    UNROLLED (int axis = 0; axis < 5; ++axis) at[axis] = element / g.spacing[axis] % sizes[axis];
  }

  // The position, in x forward and in y backward, that this tap joins to the output element, or -1.
  DEVICE Index source(int axis, Index tap) const {
    const Index shift = tap * g.dilation[axis] - g.padding[axis];
    if (Dir == FWD) return position_in_x(axis, at[2 + axis], tap);
    const Index scaled = at[2 + axis] - shift, position = scaled / g.stride[axis];
    return scaled >= 0 && scaled % g.stride[axis] == 0 && position < g.y_sizes[2 + axis] ? position : -1;
  }

  DEVICE Index position_in_x(int axis, Index in_y, Index tap) const {
    const Index position = in_y * g.stride[axis] + tap * g.dilation[axis] - g.padding[axis];
    return position >= 0 && position < g.x_sizes[2 + axis] ? position : -1;
  }

  // Forward, with `image` x, and backward-data, with `image` y.
  DEVICE A over_filter(const T* image, const T* w) const {
    const Index(&strides)[5] = Dir == FWD ? g.x_strides : g.y_strides;
    const Index group = at[1] / (Dir == FWD ? g.filters_per_group : g.w_sizes[1]);
    const Index channels = Dir == FWD ? g.w_sizes[1] : g.filters_per_group;
    const Index w_step = g.w_strides[Dir == FWD ? 1 : 0];
    image += at[0] * strides[0] + group * channels * strides[1];
    w += Dir == FWD ? at[1] * g.w_strides[0] : group * channels * w_step + at[1] % g.w_sizes[1] * g.w_strides[1];
    A sum = 0;
    for (Index t = 0; t < g.w_sizes[2]; ++t)
      for (Index r = 0, d = source(0, t); r < g.w_sizes[3]; ++r)
        for (Index s = 0, h = source(1, r); s < g.w_sizes[4]; ++s) {
          const Index column = source(2, s);
          const T* tap = w + t * g.w_strides[2] + r * g.w_strides[3] + s * g.w_strides[4];
          if (d >= 0 && h >= 0 && column >= 0) {
            const T* pixel = image + d * strides[2] + h * strides[3] + column * strides[4];
            for (Index c = 0; c < channels; ++c) sum += widen(pixel[c * strides[1]]) * widen(tap[c * w_step]);
          } else if (Dir == FWD) {
            // Stock multiplies the padding too, so an infinite weight must give NaN here.
            for (Index c = 0; c < channels; ++c) sum += 0 * widen(tap[c * w_step]);
          }
        }
    return sum;
  }

  // Backward-weights, over rows `first` up to `end` of y, counted through its N, D and H axes.
  DEVICE A over_rows(const T* x, const T* y, Index first, Index end) const {
    x += (at[0] / g.filters_per_group * g.w_sizes[1] + at[1]) * g.x_strides[1];
    y += at[0] * g.y_strides[1];
    A total = 0;
    for (Index row = first; row < end; ++row) {
      const Index p = row % g.y_sizes[3], o = row / g.y_sizes[3] % g.y_sizes[2], n = row / g.y_sizes[3] / g.y_sizes[2];
      const Index d = position_in_x(0, o, at[2]), h = position_in_x(1, p, at[3]);
      const T* y_row = y + n * g.y_strides[0] + o * g.y_strides[2] + p * g.y_strides[3];
      const Index x_row = n * g.x_strides[0] + d * g.x_strides[2] + h * g.x_strides[3];
      A sum = 0;
      for (Index q = 0; q < g.y_sizes[4]; ++q) {
        const Index column = position_in_x(2, q, at[4]);
        const A input = d >= 0 && h >= 0 && column >= 0 ? widen(x[x_row + column * g.x_strides[4]]) : A(0);
        sum += input * widen(y_row[q * g.y_strides[4]]);
      }
      total += sum;
    }
    return total;
  }
};

}  // namespace convfind

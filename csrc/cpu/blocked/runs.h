// How the depthwise kernels cut a row of the target into runs, and a row of the filter into strips.
//
// The pixels of a run and the taps of a strip are spaced so that both advance through the source by the same step.
// Pixel i and tap t then meet in the strip's source pixel i + t, whatever the stride, dilation and direction.
#pragma once

#include <vector>

#include "common/types.cuh"

namespace convfind {

struct Axis;
struct Range;

constexpr int kRunPixels = 8, kStripTaps = 7;  // with one value of the source, they fill sixteen registers

struct Strip {
  int column, first_tap, taps;
  unsigned present;  // bit j: source pixel j is needed, and is not padding
};

struct Run {
  int column, pixels;
  int first_strip, end_strip;
};

struct Runs {
  // For these `columns` of the target, where the source has `width`.
  Runs(const Axis& axis, const Range& columns, int width);

  i64 source_step, target_step, tap_step;
  std::vector<Run> runs;
  std::vector<Strip> strips;
};

}  // namespace convfind

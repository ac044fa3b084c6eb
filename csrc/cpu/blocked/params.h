// What the blocked kernels are given, and how they use threads and memory. Nothing here depends on the vector type.
//
// This file is included before a build switches its instruction set on. It therefore names every header whose inline
// functions the builds share: compiled for AVX, one of those could replace the portable copy when they are linked.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/epilogue.cuh"
#include "cpu/blocked/arena.h"
#include "cpu/blocked/runs.h"
#include "cpu/dtype.h"
#include "cpu/kernels.h"
#include "cpu/passes.h"

namespace convfind {

// Axes are N, C, H, W, or for a filter K, C, R, S. `span` counts the elements from the first to the last.
struct Tensor {
  void* data;
  i64 span, strides[4];
  int sizes[4], dtype;

  i64 bytes() const { return span * bytes_of(dtype); }
};

// The source is the image that is read and the target the one that is tiled: x and y, or in backward-data y and x.
struct BlockedParams {
  Tensor x, w, y;
  int stride[2], padding[2], dilation[2], groups, direction;
  int box[3];     // the images, rows and columns of the target that are staged at a time
  int sources;    // source channels that are staged at a time
  int targets;    // target channels in a task
  int reach;      // the most source channels that any vector of target channels depends on
  int parts;      // of the sum in backward-weights
  int lanewise;   // each target channel depends on the source channel of the same number alone
  int in_place;   // depthwise: images are not staged if their layout allows it
  void* filters;  // scratch: packed filters, or the partial sums of their gradient
  EpilogueParams epilogue;
  void* statistics;
  int activation, norm_is_fp32;

  const Tensor& source() const { return direction == BWD_DATA ? y : x; }
  const Tensor& target() const { return direction == BWD_DATA ? x : y; }
  const Tensor& output() const { return direction == BWD_WEIGHTS ? w : target(); }
  int taps() const { return w.sizes[2] * w.sizes[3]; }
};

struct Range {
  int begin, end;
  int size() const { return end - begin; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Part of an image. Rows and columns may lie in the padding.
struct Box {
  int first[3], sizes[3];
  int pixels() const { return sizes[0] * sizes[1] * sizes[2]; }
};

inline Range range_of(const Box& box, int axis) { return {box.first[axis], box.first[axis] + box.sizes[axis]}; }

// How the target is cut into boxes, and its channels into slices.
class Tiling {
 public:
  explicit Tiling(const BlockedParams& p);

  i64 boxes() const { return i64(counts_[0]) * counts_[1] * counts_[2]; }
  Box box(i64 index) const;
  int slices() const { return ceil_div(channels_, p_.targets); }
  Range slice(int index) const { return Range{index * p_.targets, (index + 1) * p_.targets}.within({0, channels_}); }

  // The source channels that these target channels depend on.
  Range sources_of(Range targets) const {
    const int last = std::min(targets.end, channels_) - 1;
    return {targets.begin / targets_per_group * sources_per_group, (last / targets_per_group + 1) * sources_per_group};
  }
  // The most blocks of `p.sources` channels that a slice depends on.
  int blocks() const;

  const int sources_per_group, targets_per_group;

 private:
  const BlockedParams& p_;
  int channels_, extent_[3], counts_[3];
};

// Along one axis, the taps that reach every `Axis::target_step`-th target pixel from `start` on.
struct Phase {
  int start, first_tap, tap_step, taps;
  int first_offset, offset_step;  // into the staged source
};

// One spatial axis. Forward has one phase; backward-data has one for each remainder of the stride.
struct Axis {
  Axis(const BlockedParams& p, int axis);

  int source_start(int target_start) const { return target_start / target_step * source_step + lowest; }

  std::vector<Phase> phases;
  int source_step, target_step, lowest, extent;  // a box's source starts `lowest` pixels off, and is `extent` long
};

// The offset tables of a source that is staged in vectors of `lanes`, with planes of `plane_for(pixels)` values.
class Window {
 public:
  // Phase by phase from `starts`: where each pixel's window lies in the source, and where the pixel lies in the target.
  struct Pixels {
    std::vector<int> starts, in_source, in_target;
  };

  Window(const BlockedParams& p, int lanes, int (*plane_for)(int));

  Box source_of(const Box& box) const {
    return {{box.first[0], down.source_start(box.first[1]), across.source_start(box.first[2])},
            {box.sizes[0], down.extent, across.extent}};
  }
  const Pixels& pixels_of(const Box& box) const {
    return pixels_[(box.sizes[0] < p_.box[0]) + 2 * (box.sizes[1] < p_.box[1]) + 4 * (box.sizes[2] < p_.box[2])];
  }

  const Axis down, across;
  const int plane;
  std::vector<int> taps;  // [phase][channel][tap]

 private:
  Pixels list_pixels(const int (&sizes)[3], int lanes) const;

  const BlockedParams& p_;
  Pixels pixels_[8];  // along each axis a box is whole, or the short last one
};

// Bias and BatchNorm of every target channel, as scales and then shifts, each padded to `channels`.
template <class A>
std::vector<A> affine_table(const BlockedParams& p, int channels);

// Merges `p.epilogue.statistics`, each box's means and sums of squared deviations, into `p.statistics`.
template <class A>
void merge_statistics(const BlockedParams& p, int channels);

struct NamedKernel {
  const char* name;
  CpuKernel kernel;
};

// Registers a build's kernels, with `suffix` added to their names.
template <size_t Count>
bool register_build(const NamedKernel (&kernels)[Count], const std::string& suffix) {
  for (const auto& [name, kernel] : kernels) cpu_kernels().emplace(name + suffix, kernel);
  return true;
}

// Whether the AVX2 build can run here.
inline bool has_avx2() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

inline bool has_avx512() {
#ifdef __x86_64__
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#else
  return false;
#endif
}

}  // namespace convfind

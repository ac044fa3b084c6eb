// Depthwise convolution in all three directions, a row of the target at a time.
//
// With a small filter there is so little to compute that staging would cost as much, so with `p.in_place` channels-last
// images are used where they lie.
#pragma once

#include "cpu/blocked/filters.h"
#include "cpu/blocked/output.h"
#include "cpu/blocked/slide.h"

namespace convfind::BUILD {

constexpr i64 kLeastStreamedBytes = 8 << 20;

// Runs the boxes of one problem, with room in an arena for whichever image has to be staged.
class Depthwise {
 public:
  Depthwise(const BlockedParams& p, Arena& arena)
      : stages_source(!(p.in_place && has_whole_vectors(p.source()))),
        stages_target(!(p.in_place && has_whole_vectors(p.target()))),
        p_(p),
        down_(p, 0),
        across_(p, 1),
        source_plane_(stages_source ? plane_for(p.box[0] * std::min(down_.extent, p.source().sizes[2]) *
                                                std::min(across_.extent, p.source().sizes[3]))
                                    : 0),
        target_plane_(stages_target ? plane_for(p.box[0] * p.box[1] * p.box[2]) : 0),
        source_(arena.add<Real>(vectors_for(p.targets) * source_plane_)),
        target_(arena.add<Real>(staged_values())) {}

  int staged_values() const { return vectors_for(p_.targets) * target_plane_; }
  Block staged_target(char* memory) const { return {target_(memory), target_plane_}; }

  // Calls `after(line)` on each row of the box when it is done.
  template <bool Gradient, class After>
  void run(const Box& box, Range slice, Block filters, char* memory, const After& after) const {
    const Box under = source_of(box);
    const Block staged{source_(memory), source_plane_};
    if (stages_source && under.pixels()) gather(p_.source(), under, slice, staged);
    if (stages_target && Gradient) gather(p_.y, box, slice, staged_target(memory));
    const Grid source = stages_source ? Grid(staged, under) : Grid(p_.source(), slice);
    const Grid target = stages_target ? Grid(staged_target(memory), box) : Grid(p_.target(), slice);

    const Runs runs(across_, range_of(box, 2), p_.source().sizes[3]);
    const int vectors = vectors_for(slice.size());
    const bool streams = is_streamed(box, slice);
    for (int image = box.first[0]; image < box.first[0] + box.sizes[0]; ++image) {
      for (int row = box.first[1]; row < box.first[1] + box.sizes[1]; ++row) {
        const Box line{{image, row, box.first[2]}, {1, 1, box.sizes[2]}};
        Lookahead ahead = streams ? after_row(image, row, source, target, runs.runs.size() * vectors) : Lookahead();
        const Rows rows = rows_of(image, row, source);
        for (const Run& run : runs.runs)
          sweep<Gradient>(
              {runs, run, rows, source, target, target.at(image, row, run.column), vectors, filters, ahead});
        after(line);
      }
    }
  }

  const bool stages_source, stages_target;

 private:
  // Without the padding.
  Box source_of(Box box) const {
    for (int axis = 1; axis < 3; ++axis) {
      const Axis& along = axis == 1 ? down_ : across_;
      const int start = along.source_start(box.first[axis]);
      const Range real = Range{start, start + along.extent}.within({0, p_.source().sizes[axis + 1]});
      box.first[axis] = real.begin, box.sizes[axis] = std::max(0, real.size());
    }
    return box;
  }

  // Whether both images are walked in place, in whole rows, and are too large to be in the cache already.
  bool is_streamed(const Box& box, Range slice) const {
    const Tensor &source = p_.source(), &target = p_.target();
    const auto has_dense_rows = [](const Tensor& t) { return t.strides[2] == i64(t.sizes[3]) * t.sizes[1]; };
    return !stages_source && !stages_target && has_dense_rows(source) && has_dense_rows(target) &&
           slice.size() == target.sizes[1] && box.sizes[2] == target.sizes[3] &&
           source.bytes() + target.bytes() >= kLeastStreamedBytes;
  }

  Lookahead after_row(int image, int row, const Grid& source, const Grid& target, i64 turns) const {
    const int reach = down_.extent - (p_.box[1] - 1) / down_.target_step * down_.source_step;
    const i64 advance = source.row * down_.source_step / down_.target_step;
    const i64 unread = source.at(image, down_.source_start(row) + reach, 0) + row % down_.target_step * advance;
    return {source.data + unread, advance, target.data + target.at(image, row + 1, 0), target.row, turns};
  }

  Rows rows_of(int image, int row, const Grid& source) const {
    const Phase& h = down_.phases[row % down_.target_step];
    const int top = down_.source_start(row) + h.first_offset, width = p_.w.sizes[3] * kLanes;
    const auto is_padding = [&](int r) { return unsigned(top + r * h.offset_step) >= unsigned(p_.source().sizes[2]); };
    int first = 0, end = h.taps;
    while (first < end && is_padding(first)) ++first;
    while (first < end && is_padding(end - 1)) --end;
    return {end - first, source.at(image, top + first * h.offset_step, 0), h.offset_step * source.row,
            i64(h.first_tap + first * h.tap_step) * width, i64(h.tap_step) * width};
  }

  const BlockedParams& p_;
  const Axis down_, across_;
  const int source_plane_, target_plane_;
  const Arena::Buffer<Real> source_, target_;
};

// Forward and backward-data.
inline void convolve_channels(const BlockedParams& p, int threads) {
  const Tiling tiling(p);
  const Output output(p);
  const Block filters{static_cast<Real*>(p.filters), p.taps() * kLanes};
  for (int v = 0, c = 0; c < p.groups; ++v, c += kLanes)
    move_filters<true>(p, tiling, c, {c, c + 1}, every_tap(p, 0), every_tap(p, 1), filters.vector(v));

  Arena arena;
  const Depthwise depthwise(p, arena);
  const auto spare = arena.add<Real>(p.epilogue.residual ? depthwise.staged_values() : 0);
  arena.run(tiling.boxes() * tiling.slices(), threads, [&](i64 task, char* memory) {
    const i64 index = task / tiling.slices();
    const Box box = tiling.box(index);
    const Range slice = tiling.slice(task % tiling.slices());
    int lines = 0;
    const Block own{filters.vector(slice.begin / kLanes), filters.plane};
    depthwise.run<false>(box, slice, own, memory, [&](const Box& line) {
      if (!depthwise.stages_target) output.apply_in_place(index, line, lines++, slice);
    });
    if (depthwise.stages_target) output.write(index, box, slice, depthwise.staged_target(memory), spare(memory));
  });
  output.finish();
}

// Backward-weights. A task sums one part of the boxes, for a slice of the channels.
inline void correlate_channels(const BlockedParams& p, int threads) {
  const Tiling tiling(p);
  const FilterGradient gradient(p, tiling);
  const int plane = p.taps() * kLanes, values = vectors_for(p.targets) * plane;
  Arena arena;
  const Depthwise depthwise(p, arena);
  const auto of_box = arena.add<Real>(values), of_task = arena.add<Real>(values);
  arena.run(i64(p.parts) * tiling.slices(), threads, [&](i64 index, char* memory) {
    const GradientTask task(p, tiling, 1, index);
    Real *terms = of_box(memory), *sums = of_task(memory);
    std::fill_n(sums, values, Real(0));
    for (i64 box = task.first_box; box < task.end_box; ++box) {
      std::fill_n(terms, values, Real(0));
      depthwise.run<true>(tiling.box(box), task.slice, {terms, plane}, memory, [](const Box&) {});
      for (int i = 0; i < values; i += kLanes) store(sums + i, load(sums + i) + load(terms + i));
    }
    for (int c = task.slice.begin; c < task.slice.end; c += kLanes, sums += plane)
      gradient.deliver(task.part, c, {c, c + 1}, sums);
  });
  gradient.finish(threads);
}

inline void depthwise(const BlockedParams& p, int threads) {
  p.direction == BWD_WEIGHTS ? correlate_channels(p, threads) : convolve_channels(p, threads);
}

}  // namespace convfind::BUILD

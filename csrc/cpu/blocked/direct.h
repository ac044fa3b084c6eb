// Dense, few-channel and grouped convolution by the definition, in all three directions.
//
// A task stages a box of the source, a block of channels at a time, and multiplies it into a staged box of the target.
// The order of every sum follows from the tiling alone, so the bits do not depend on the number of threads.
#pragma once

#include "cpu/blocked/filters.h"
#include "cpu/blocked/multiply.h"
#include "cpu/blocked/output.h"

namespace convfind::BUILD {

// Forward and backward-data.
inline void convolve(const BlockedParams& p, int threads) {
  const Tiling tiling(p);
  const Window window(p, kLanes, plane_for);
  const Output output(p);

  // Pack the filters: [vector][phase][source channel][tap].
  const Block filters{static_cast<Real*>(p.filters), p.reach * p.taps() * kLanes};
  parallel_for(vectors_for(p.target().sizes[1]), threads, [&](int v) {
    Real* to = filters.vector(v);
    for (const Phase& h : window.down.phases) {
      for (const Phase& w : window.across.phases) {
        move_filters<true>(p, tiling, v * kLanes, sources_of_vector(p, tiling, v * kLanes), h, w, to);
        to += p.reach * h.taps * w.taps * kLanes;
      }
    }
  });

  const int plane = plane_for(p.box[0] * p.box[1] * p.box[2]);
  Arena arena;
  const auto staged = arena.add<Real>(vectors_for(p.sources) * window.plane);
  const auto summed = arena.add<Real>(vectors_for(p.targets) * plane);
  const auto spare = arena.add<Real>(p.epilogue.residual ? vectors_for(p.targets) * plane : 0);
  arena.run(tiling.boxes() * tiling.slices(), threads, [&](i64 task, char* memory) {
    const Box box = tiling.box(task / tiling.slices());
    const Range slice = tiling.slice(task % tiling.slices()), sources = tiling.sources_of(slice);
    const Block source{staged(memory), window.plane}, sums{summed(memory), plane};
    const Window::Pixels& pixels = window.pixels_of(box);

    for (int begin = sources.begin; begin < sources.end; begin += p.sources) {
      const Range block = sources.within({begin, begin + p.sources});
      gather(p.source(), window.source_of(box), block, source);
      for_panels(tiling, slice, block, [&](const Panel& panel) {
        const int* first = pixels.starts.data();
        const int v = (panel.target - slice.begin) / kLanes, skipped = panel.present.begin - panel.sources.begin;
        const int channel = panel.present.begin - begin;
        int earlier = 0;  // taps of the phases before this one
        for (const Phase& h : window.down.phases) {
          for (const Phase& w : window.across.phases) {
            const int taps = h.taps * w.taps;
            Real* b = filters.vector(panel.target / kLanes) + (earlier * p.reach + skipped * taps) * kLanes;
            multiply({source.data, pixels.in_source.data() + *first,
                      window.taps.data() + earlier * p.sources + channel * taps, pixels.in_target.data() + *first,
                      first[1] - *first, panel.present.size() * taps, Block{b, filters.plane},
                      Block{sums.vector(v), plane}, skipped > 0},
                     panel.vectors);
            earlier += taps, ++first;
          }
        }
      });
    }
    output.write(task / tiling.slices(), box, slice, sums, spare(memory));
  });
  output.finish();
}

// Backward-weights. A task sums one part of the boxes, for a slice of the filters and a block of their channels.
inline void correlate(const BlockedParams& p, int threads) {
  const Tiling tiling(p);
  const Window window(p, kLanes, plane_for);
  const FilterGradient gradient(p, tiling);
  const int plane = plane_for(p.box[0] * p.box[1] * p.box[2]), blocks = tiling.blocks();
  const int most_rows = std::min(p.reach, p.sources) * p.taps(), sums_plane = plane_for(most_rows);
  const std::vector<int> places = consecutive(most_rows);

  Arena arena;
  const auto staged_x = arena.add<Real>(vectors_for(p.sources) * window.plane);
  const auto staged_y = arena.add<Real>(vectors_for(p.targets) * plane);
  const auto summed = arena.add<Real>(vectors_for(p.targets) * sums_plane);
  arena.run(i64(p.parts) * tiling.slices() * blocks, threads, [&](i64 index, char* memory) {
    const GradientTask task(p, tiling, blocks, index);
    if (task.block.size() <= 0) return;
    const Block x{staged_x(memory), window.plane}, y{staged_y(memory), plane}, sums{summed(memory), sums_plane};
    for (i64 box_index = task.first_box; box_index < task.end_box; ++box_index) {
      const Box box = tiling.box(box_index);
      const int* pixels = window.pixels_of(box).in_source.data();
      gather(p.x, window.source_of(box), task.block, x);
      gather(p.y, box, task.slice, y);
      for_panels(tiling, task.slice, task.block, [&](const Panel& panel) {
        const int v = (panel.target - task.slice.begin) / kLanes;
        const int channel = panel.present.begin - task.block.begin;
        multiply(
            {x.data, window.taps.data() + channel * p.taps(), pixels, places.data(), panel.present.size() * p.taps(),
             box.pixels(), Block{y.vector(v), plane}, Block{sums.vector(v), sums_plane}, box_index > task.first_box},
            panel.vectors);
      });
    }
    for_panels(tiling, task.slice, task.block, [&](const Panel& panel) {
      for (int target = panel.target; target < panel.target + panel.vectors * kLanes; target += kLanes)
        gradient.deliver(task.part, target, panel.present, sums.vector((target - task.slice.begin) / kLanes));
    });
  });
  gradient.finish(threads);
}

inline void direct(const BlockedParams& p, int threads) {
  p.direction == BWD_WEIGHTS ? correlate(p, threads) : convolve(p, threads);
}

}  // namespace convfind::BUILD

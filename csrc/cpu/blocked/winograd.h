// Winograd convolution, fused: a task takes a box from the source to the target without its tiles leaving the cache.
//
// Transformed values form one block for each of a tile's positions, with tiles in the place of pixels.
#pragma once

#include "conv/winograd_transforms.cuh"
#include "cpu/blocked/filters.h"
#include "cpu/blocked/multiply.h"
#include "cpu/blocked/output.h"

namespace convfind::BUILD {

// `count` vectors for each position and each vector of channels.
struct Transformed {
  int plane, position;
  Transformed(int count, int channels)
      : plane(plane_for(count)), position(plane_for(vectors_for(channels) * plane / kLanes)) {}
};

// The transforms of one tile size. Each runs over the tiles of one plane, or the filters of one vector.
struct Transforms {
  int tile;
  void (*input)(const Real* image, const Box& tiles, int rows, int columns, Real* to, int position);
  void (*output_gradient)(const Real* image, const Box& tiles, int rows, int columns, Real* to, int position);
  void (*output)(const Real* from, int position, const Box& box, Real* image);
  void (*filter)(const Real* taps, int count, bool turned, Real* to, int position);
  void (*filter_gradient)(const Real* from, int position, int count, Real* taps);

  int positions() const { return (tile + 2) * (tile + 2); }
  Box tiles_of(const Box& box) const {
    return {{}, {box.sizes[0], ceil_div(box.sizes[1], tile), ceil_div(box.sizes[2], tile)}};
  }
};

template <class Transform, class Load>
void spread(const Load& load_value, Real* to, i64 position) {
  transform_square<Transform, Vector>(load_value, [&](int, const Vector(&values)[Transform::OUT]) {
    for (const Vector& value : values) store(to, value), to += position;
  });
}

template <class Transform, class Store>
void collect(const Real* from, i64 position, const Store& store_row) {
  transform_square<Transform, Vector>(
      [=](int row, int column) { return load(from + (row * Transform::IN + column) * position); }, store_row);
}

template <int Tile, class Transform>
[[gnu::flatten]] void transform_image(const Real* image, const Box& tiles, int rows, int columns, Real* to,
                                      int position) {
  const i64 pitch = columns * kLanes;
  for (int line = 0; line < tiles.sizes[0] * tiles.sizes[1]; ++line) {
    const Real* corner = image + (line / tiles.sizes[1] * rows + line % tiles.sizes[1] * Tile) * pitch;
    for (int i = tiles.sizes[2]; i > 0; --i, corner += Tile * kLanes, to += kLanes)
      spread<Transform>([=](int row, int column) { return load(corner + row * pitch + column * kLanes); }, to,
                        position);
  }
}

template <int Tile>
[[gnu::flatten]] void transform_output(const Real* from, int position, const Box& box, Real* image) {
  const int rows = box.sizes[1], columns = box.sizes[2];
  for (int n = 0; n < box.sizes[0]; ++n) {
    for (int top = 0; top < rows; top += Tile) {
      for (int left = 0; left < columns; left += Tile, from += kLanes) {
        Real* corner = image + ((n * rows + top) * columns + left) * kLanes;
        collect<OutputTransform<Tile, Real>>(from, position, [=](int row, const Vector(&values)[Tile]) {
          for (int i = 0; i < Tile; ++i) {
            if (top + row < rows && left + i < columns) store(corner + (row * columns + i) * kLanes, values[i]);
          }
        });
      }
    }
  }
}

template <int Tile>
[[gnu::flatten]] void transform_filter(const Real* taps, int count, bool turned, Real* to, int position) {
  const i64 step = turned ? -kLanes : kLanes;
  for (const Real* first = taps + turned * 8 * kLanes; count > 0; --count, first += 9 * kLanes, to += kLanes)
    spread<FilterTransform<Tile, Real>>([=](int r, int s) { return load(first + (3 * r + s) * step); }, to, position);
}

template <int Tile>
[[gnu::flatten]] void transform_filter_gradient(const Real* from, int position, int count, Real* taps) {
  for (; count > 0; --count, from += kLanes, taps += 9 * kLanes) {
    collect<FilterGradientTransform<Tile, Real>>(from, position, [=](int r, const Vector(&values)[3]) {
      for (int s = 0; s < 3; ++s) store(taps + (3 * r + s) * kLanes, values[s]);
    });
  }
}

template <int Tile>
constexpr Transforms kTransforms = {Tile,
                                    transform_image<Tile, InputTransform<Tile, Real>>,
                                    transform_image<Tile, OutputGradientTransform<Tile, Real>>,
                                    transform_output<Tile>,
                                    transform_filter<Tile>,
                                    transform_filter_gradient<Tile>};

// Stages the source under the tiles of `box`, or with `gradient` the box itself, and transforms it.
inline void stage_tiles(const BlockedParams& p, const Transforms& f, bool gradient, const Box& box, Range channels,
                        Block staged, Real* to, const Transformed& layout) {
  const Box tiles = f.tiles_of(box);
  Box covered = box;
  for (int axis = 1; axis < 3; ++axis) {
    covered.sizes[axis] = tiles.sizes[axis] * f.tile + (gradient ? 0 : 2);
    if (!gradient) covered.first[axis] += p.direction == BWD_DATA ? p.padding[axis - 1] - 2 : -p.padding[axis - 1];
  }
  gather(gradient ? p.y : p.source(), covered, channels, staged);
  for (int v = 0; v < vectors_for(channels.size()); ++v) {
    (gradient ? f.output_gradient : f.input)(staged.vector(v), tiles, covered.sizes[1], covered.sizes[2],
                                             to + v * layout.plane, layout.position);
  }
}

// What forward and backward-weights share: the largest box's tiles, and the tables of the transformed source.
struct TileLayout {
  TileLayout(const BlockedParams& p, const Transforms& f)
      : most(f.tiles_of({{}, {p.box[0], p.box[1], p.box[2]}})),
        staged_plane(plane_for(p.box[0] * (most.sizes[1] * f.tile + 2) * (most.sizes[2] * f.tile + 2))),
        depth(std::min(p.reach, p.sources)),
        source(most.pixels(), p.sources),
        in_order(consecutive(std::max(most.pixels(), depth))),
        channels(p.sources) {
    for (int c = 0; c < p.sources; ++c) channels[c] = c / kLanes * source.plane + c % kLanes;
  }

  const Box most;
  const int staged_plane, depth;
  const Transformed source;
  const std::vector<int> in_order;
  std::vector<int> channels;
};

// Forward and backward-data. Without scratch for the transformed filters, which are four times the size of `w`, each
// task transforms those that it is about to use.
inline void convolve_tiles(const BlockedParams& p, const Transforms& f, int threads) {
  const Tiling tiling(p);
  const TileLayout layout(p, f);
  const Output output(p);
  const int positions = f.positions(), tiles = layout.most.pixels();

  // Filters are [vector][position][source channel].
  const int filter_position = ((p.filters ? p.reach : layout.depth) + 2) * kLanes;
  const Block stored{static_cast<Real*>(p.filters), positions * filter_position};
  const auto transform_filters = [&](int target, Range sources, Real* to) {
    constexpr int kBatch = 32;
    alignas(64) Real taps[kBatch * 9 * kLanes];
    for (int c = sources.begin; c < sources.end; c += kBatch, to += kBatch * kLanes) {
      const Range batch = sources.within({c, c + kBatch});
      move_filters<true>(p, tiling, target, batch, every_tap(p, 0), every_tap(p, 1), taps);
      f.filter(taps, batch.size(), p.direction == BWD_DATA, to, filter_position);
    }
  };
  if (p.filters) {
    parallel_for(vectors_for(p.target().sizes[1]), threads, [&](int v) {
      transform_filters(v * kLanes, sources_of_vector(p, tiling, v * kLanes), stored.vector(v));
    });
  }

  const int plane = plane_for(p.box[0] * p.box[1] * p.box[2]), sums_position = plane_for(tiles);
  const int sums_plane = positions * sums_position, vectors = vectors_for(p.targets);
  Arena arena;
  const auto staged = arena.add<Real>(vectors_for(p.sources) * layout.staged_plane);
  const auto transformed = arena.add<Real>(positions * layout.source.position);
  const auto fresh = arena.add<Real>(p.filters ? 0 : 2 * stored.plane);
  const auto finished = arena.add<Real>(vectors * plane),
             spare = arena.add<Real>(p.epilogue.residual ? vectors * plane : 0);
  const auto summed = arena.add<Real>((2 + (tiling.blocks() > 1) * vectors) * sums_plane);
  arena.run(tiling.boxes() * tiling.slices(), threads, [&](i64 task, char* memory) {
    const Box box = tiling.box(task / tiling.slices());
    const Range slice = tiling.slice(task % tiling.slices()), sources = tiling.sources_of(slice);
    const Block image{finished(memory), plane};
    const int count = f.tiles_of(box).pixels();
    for (int begin = sources.begin; begin < sources.end; begin += p.sources) {
      const Range block = sources.within({begin, begin + p.sources});
      stage_tiles(p, f, false, box, block, {staged(memory), layout.staged_plane}, transformed(memory), layout.source);
      for_panels(tiling, slice, block, [&](const Panel& panel) {
        const int v = (panel.target - slice.begin) / kLanes, skipped = panel.present.begin - panel.sources.begin;
        Real* filters = p.filters ? stored.vector(panel.target / kLanes) + skipped * kLanes : fresh(memory);
        for (int i = 0; i < panel.vectors && !p.filters; ++i)
          transform_filters(panel.target + i * kLanes, panel.present, filters + i * stored.plane);

        // Panels that one block completes all use the same, warm, sums.
        Real* sums = summed(memory) + (panel.present.size() == panel.sources.size() ? 0 : 2 + v) * sums_plane;
        for (int i = 0; i < positions; ++i) {
          multiply({transformed(memory) + i * layout.source.position, layout.in_order.data(),
                    layout.channels.data() + panel.present.begin - begin, layout.in_order.data(), count,
                    panel.present.size(), Block{filters + i * filter_position, stored.plane},
                    Block{sums + i * sums_position, sums_plane}, skipped > 0},
                   panel.vectors);
        }
        for (int i = 0; i < panel.vectors && panel.present.end == panel.sources.end; ++i)
          f.output(sums + i * sums_plane, sums_position, box, image.vector(v + i));
      });
    }
    output.write(task / tiling.slices(), box, slice, image, spare(memory));
  });
  output.finish();
}

// Backward-weights. Products are summed over tiles while still transformed, and turned into filters once a task.
inline void correlate_tiles(const BlockedParams& p, const Transforms& f, int threads) {
  const Tiling tiling(p);
  const TileLayout layout(p, f);
  const FilterGradient gradient(p, tiling);
  const Transformed of_y(layout.most.pixels(), p.targets), of_sums(layout.depth, p.targets);
  const int positions = f.positions(), blocks = tiling.blocks();

  Arena arena;
  const auto staged = arena.add<Real>(vectors_for(std::max(p.sources, p.targets)) * layout.staged_plane);
  const auto x = arena.add<Real>(positions * layout.source.position), y = arena.add<Real>(positions * of_y.position);
  const auto sums = arena.add<Real>(positions * of_sums.position), taps = arena.add<Real>(layout.depth * 9 * kLanes);
  arena.run(i64(p.parts) * tiling.slices() * blocks, threads, [&](i64 index, char* memory) {
    const GradientTask task(p, tiling, blocks, index);
    if (task.block.size() <= 0) return;
    for (i64 box_index = task.first_box; box_index < task.end_box; ++box_index) {
      const Box box = tiling.box(box_index);
      const int count = f.tiles_of(box).pixels();
      stage_tiles(p, f, false, box, task.block, {staged(memory), layout.staged_plane}, x(memory), layout.source);
      stage_tiles(p, f, true, box, task.slice, {staged(memory), layout.staged_plane}, y(memory), of_y);
      for (int i = 0; i < positions; ++i) {
        for_panels(tiling, task.slice, task.block, [&](const Panel& panel) {
          const int v = (panel.target - task.slice.begin) / kLanes;
          multiply(
              {x(memory) + i * layout.source.position, layout.channels.data() + panel.present.begin - task.block.begin,
               layout.in_order.data(), layout.in_order.data(), panel.present.size(), count,
               Block{y(memory) + i * of_y.position + v * of_y.plane, of_y.plane},
               Block{sums(memory) + i * of_sums.position + v * of_sums.plane, of_sums.plane},
               box_index > task.first_box},
              panel.vectors);
        });
      }
    }
    for_panels(tiling, task.slice, task.block, [&](const Panel& panel) {
      for (int target = panel.target; target < panel.target + panel.vectors * kLanes; target += kLanes) {
        const Real* from = sums(memory) + (target - task.slice.begin) / kLanes * of_sums.plane;
        f.filter_gradient(from, of_sums.position, panel.present.size(), taps(memory));
        gradient.deliver(task.part, target, panel.present, taps(memory));
      }
    });
  });
  gradient.finish(threads);
}

template <int Tile>
void winograd(const BlockedParams& p, int threads) {
  (p.direction == BWD_WEIGHTS ? correlate_tiles : convolve_tiles)(p, kTransforms<Tile>, threads);
}

}  // namespace convfind::BUILD

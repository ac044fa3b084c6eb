// Moves parts of tensors into and out of cache-sized blocks. Layout, type and padding end here.
//
// A block has one plane for each vector of channels, and in a plane one vector a pixel. Lanes past the last channel
// hold arbitrary values, which no result depends on.
#pragma once

#include "cpu/blocked/vector.h"

namespace convfind::BUILD {

constexpr int kLinesAhead = 32, kPlanarLinesAhead = 4, kMostPixelsOfShortStream = 400;

struct Block {
  Real* data;
  int plane;
  Real* vector(int index) const { return data + i64(index) * plane; }
};

// Whether vectors of channels can be loaded and stored where they lie.
inline bool has_whole_vectors(const Tensor& t) {
  return t.dtype == kDtype && t.strides[1] == 1 && t.sizes[1] % kLanes == 0;
}

// Finds the vectors of some channels by the image's own coordinates: in such a tensor, or in a block that holds a box.
struct Grid {
  Real* data;
  i64 image, row, column, vector, origin;

  Grid(const Tensor& t, Range channels)
      : data(static_cast<Real*>(t.data) + channels.begin),
        image(t.strides[0]),
        row(t.strides[2]),
        column(t.strides[3]),
        vector(kLanes),
        origin(0) {}

  Grid(Block block, const Box& box)
      : data(block.data),
        image(box.sizes[1] * box.sizes[2] * kLanes),
        row(box.sizes[2] * kLanes),
        column(kLanes),
        vector(block.plane),
        origin(box.first[0] * image + box.first[1] * row + box.first[2] * column) {}

  i64 at(int n, int h, int w) const { return n * image + h * row + w * column - origin; }
};

// Three nested loops over pixels and one over channels, with the strides of both sides.
struct Transfer {
  struct Loop {
    int size;
    i64 in_tensor;
    int in_block;
  };

  const Tensor& tensor;
  i64 offset;
  Block block;
  int channels;
  i64 channel_stride;
  Loop loops[3];

  // Puts the tensor's innermost axis last, and makes it as long as it can be.
  void simplify() {
    const auto order = [this](int outer, int inner) {
      Loop &a = loops[outer], &b = loops[inner];
      if (b.size == 1 || (a.size > 1 && a.in_tensor < b.in_tensor)) std::swap(a, b);
    };
    order(0, 1), order(1, 2), order(0, 1);
    for (Loop& run = loops[2]; loops[1].size > 1;) {
      if (loops[1].in_tensor != run.size * run.in_tensor || loops[1].in_block != run.size * run.in_block) break;
      run.size *= loops[1].size, loops[1] = loops[0], loops[0].size = 1;
    }
  }

  // Calls `body(offset in the tensor, place in the first plane)` for each run of the innermost loop.
  template <class Body>
  void for_runs(const Body& body) const {
    for (int i = 0; i < loops[0].size; ++i) {
      for (int j = 0; j < loops[1].size; ++j)
        body(offset + i * loops[0].in_tensor + j * loops[1].in_tensor,
             block.data + i * loops[0].in_block + j * loops[1].in_block);
    }
  }
};

// Any type and strides. It touches no lane but those of its channels.
template <bool In>
[[gnu::noinline]] void move_scalars(const Transfer& t) {
  with_type<Real>(t.tensor.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* data = static_cast<T*>(t.tensor.data);
    const Transfer::Loop run = t.loops[2];
    t.for_runs([&](i64 offset, Real* place) {
      for (int c = 0; c < t.channels; ++c) {
        T* outside = data + offset + c * t.channel_stride;
        Real* inside = place + i64(c / kLanes) * t.block.plane + c % kLanes;
        for (int i = run.size; i > 0; --i, outside += run.in_tensor, inside += run.in_block) {
          if constexpr (In)
            *inside = widen(*outside);
          else
            *outside = narrow<T>(*inside);
        }
      }
    });
  });
}

// Channels are the tensor's innermost axis: whole vectors move as they are.
template <bool In>
void move_interleaved(const Transfer& t) {
  const Transfer::Loop run = t.loops[2];
  const int whole = t.channels / kLanes * kLanes, rest = t.channels - whole, plane = t.block.plane;
  // The hardware's prefetcher falls behind among so many planes, and does not follow a slice of each pixel's channels.
  const i64 ahead = ceil_div(kLinesAhead * kLine, t.channels) * run.in_tensor;
  t.for_runs([&](i64 offset, Real* place) {
    Real* outside = static_cast<Real*>(t.tensor.data) + offset;
    for (int i = run.size; i > 0; --i, outside += run.in_tensor, place += run.in_block) {
      Real* inside = place;
      for (int c = 0; c < t.channels; c += kLine) __builtin_prefetch(outside + ahead + c, !In);
      for (int c = 0; c < whole; c += kLanes, inside += plane)
        In ? store(inside, load(outside + c)) : store(outside + c, load(inside));
      if (In && rest && outside - static_cast<Real*>(t.tensor.data) + whole + kLanes <= t.tensor.span) {
        store(inside, load(outside + whole));
      } else {
        for (int c = 0; c < rest && c < kLanes; ++c)
          In ? inside[c] = outside[whole + c] : outside[whole + c] = inside[c];
      }
    }
  });
}

// Pixels are the tensor's innermost axis: squares of channels and pixels are transposed in registers. The last square
// of a run overlaps the one before it. A run shorter than a square is read past its end, which the caller has checked.
template <bool In>
void move_planar(const Transfer& t) {
  const Transfer::Loop run = t.loops[2];
  // Each channel is a stream of its own. Short ones end before they can be followed, so the next channels are asked
  // for.
  const i64 pixels = i64(run.size) * (t.loops[1].in_tensor < t.channel_stride ? t.loops[1].size : 1);
  const i64 ahead = pixels <= kMostPixelsOfShortStream ? kLanes * t.channel_stride : kPlanarLinesAhead * kLine;
  for (int first = 0; first < t.channels; first += kLanes) {
    i64 starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) starts[lane] = std::min(first + lane, t.channels - 1) * t.channel_stride;
    t.for_runs([&](i64 offset, Real* place) {
      for (int next = 0; next < run.size; next += kLanes) {
        const int i = std::max(0, std::min(next, run.size - kLanes));
        Real* outside = static_cast<Real*>(t.tensor.data) + offset + i;
        Real* inside = place + i64(first / kLanes) * t.block.plane + i * run.in_block;
        for (const i64 start : starts) __builtin_prefetch(outside + start + ahead, !In);
        Vector square[kLanes];
        for (int j = 0; j < kLanes; ++j) square[j] = load(In ? outside + starts[j] : inside + j * run.in_block);
        transpose(square);
        // Backwards, so that the last real channel overwrites the lanes that were pointed at it.
        for (int j = kLanes - 1; j >= 0; --j) {
          if (!In)
            store(outside + starts[j], square[j]);
          else if (j < run.size)
            store(inside + j * run.in_block, square[j]);
        }
      }
    });
  }
}

template <bool In>
[[gnu::noinline]] void move(Transfer t) {
  t.simplify();
  if (t.tensor.dtype != kDtype) return move_scalars<In>(t);
  if (t.channel_stride == 1) return move_interleaved<In>(t);
  i64 end = t.offset + (t.channels - 1) * t.channel_stride + kLanes;
  for (int i = 0; i < 2; ++i) end += (t.loops[i].size - 1) * t.loops[i].in_tensor;
  const bool fits = t.loops[2].size >= kLanes || (In && end <= t.tensor.span);
  t.loops[2].in_tensor == 1 && fits ? move_planar<In>(t) : move_scalars<In>(t);
}

// The transfer of those `rows` and `columns` of a box that exist.
inline Transfer transfer_of(const Tensor& t, const Box& box, Range rows, Range columns, Range channels, Block block) {
  const int row = box.sizes[2] * kLanes, image = box.sizes[1] * row;
  block.data += (rows.begin - box.first[1]) * row + (columns.begin - box.first[2]) * kLanes;
  return {
      t,
      box.first[0] * t.strides[0] + channels.begin * t.strides[1] + rows.begin * t.strides[2] +
          columns.begin * t.strides[3],
      block,
      channels.size(),
      t.strides[1],
      {{box.sizes[0], t.strides[0], image}, {rows.size(), t.strides[2], row}, {columns.size(), t.strides[3], kLanes}}};
}

// Fills a block with a box of an image, and with zeros where the box lies outside it.
[[gnu::noinline]] inline void gather(const Tensor& t, const Box& box, Range channels, Block block) {
  Range rows = range_of(box, 1).within({0, t.sizes[2]}), columns = range_of(box, 2).within({0, t.sizes[3]});
  if (rows.size() <= 0 || columns.size() <= 0) rows = columns = {0, 0};
  if (rows.size() < box.sizes[1] || columns.size() < box.sizes[2]) {
    for (int v = 0; v < vectors_for(channels.size()); ++v) {
      Real *at = block.vector(v), *line = at;
      const auto clear_to = [&at](Real* end) {
        for (; at < end; at += kLanes) store(at, Vector{});
      };
      for (int image = 0; image < box.sizes[0]; ++image, line += box.sizes[1] * box.sizes[2] * kLanes) {
        for (int row = rows.begin; row < rows.end; ++row) {
          clear_to(line + ((row - box.first[1]) * box.sizes[2] + columns.begin - box.first[2]) * kLanes);
          at += columns.size() * kLanes;
        }
      }
      clear_to(line);
    }
  }
  if (rows.size()) move<true>(transfer_of(t, box, rows, columns, channels, block));
}

inline void scatter(const Tensor& t, const Box& box, Range channels, Block block) {
  move<false>(transfer_of(t, box, range_of(box, 1), range_of(box, 2), channels, block));
}

}  // namespace convfind::BUILD

// Linear upsampling of a channels-last image along each axis by whole factors, and its gradient.
//
// A thread owns one vector of the result and gathers its terms, so the gradient needs no atomics.
#pragma once

#include "passes/walk.cuh"

namespace convfind {

template <class Config>
struct Interpolate {
  using Small = typename Config::SmallT;
  using Large = typename Config::LargeT;
  using Real = Accumulator<Large>;
  static constexpr int LANES = 16 / sizeof(Large);

  struct Params {
    Vector<Small, LANES>* small;
    Vector<Large, LANES>* large;
    i64 count;                                                    // of vectors in the result
    u32 vectors, small_pitch, large_pitch, depth, height, width;  // of the small image; the first three count vectors
  };

  struct Sides {
    u32 x, y, z;
  };

  // The positions are rounded as torch rounds them.
  template <int Factor>
  struct Axis {
    int size;
    Real step;

    DEVICE explicit Axis(int small) : size(small), step(Real(1) / Factor) {
      if constexpr (Config::CORNERS && Factor > 1) step = Real(size - 1) / Real(size * Factor - 1);
    }
    DEVICE Real source(int at) const {
      const Real exact = Config::CORNERS ? step * at : step * (at + Real(0.5)) - Real(0.5);
      return exact < 0 ? 0 : exact;
    }

    // Calls `visit(position, weight)` for the small image's positions that make `at` of the large one.
    template <class Visit>
    DEVICE void for_sources(int at, const Visit& visit) const {
      if constexpr (Factor == 1) return visit(at, Real(1));
      const Real place = source(at);
      const int low = min(int(place), size - 1);
      visit(low, 1 - (place - low));
      visit(min(low + 1, size - 1), place - low);
    }

    // The reverse. Whatever lies within a step of `at` reads it, and rounding may move that range's ends by one.
    template <class Visit>
    DEVICE void for_readers(int at, const Visit& visit) const {
      if constexpr (Factor == 1) return visit(at, Real(1));
      int first = Factor * at - Factor / 2, last = Factor * at + 3 * Factor / 2 - 1;
      if constexpr (Config::CORNERS) {
        const i64 span = i64(size) * Factor - 1, steps = max(size - 1, 1);
        first = (at - 1) * span / steps, last = ((at + 1) * span + steps - 1) / steps;
      }
      for (int reader = max(first, 0); reader <= min(last, size * Factor - 1); ++reader) {
        Real sum = 0;
        for_sources(reader, [&](int read, Real weight) { sum += read == at ? weight : 0; });
        if (sum != 0) visit(reader, sum);
      }
    }
  };

  static DEVICE void run(const Params& p) {
    constexpr bool BACKWARD = Config::BACKWARD;
    constexpr int D = Config::DEPTH, H = Config::HEIGHT, W = Config::WIDTH;
    const i64 index = i64(blockIdx.x) * PASS_THREADS + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (index >= p.count) return;
    const Sides small{p.width, p.height, p.depth}, large{p.width * W, p.height * H, p.depth * D};
    const Sides own = BACKWARD ? small : large, other = BACKWARD ? large : small;
    const u32 pixel = p.count >> 32 ? index / p.vectors : u32(index) / p.vectors;
    const u32 column = index - i64(pixel) * p.vectors, line = pixel / own.x, plane = line / own.y;
    const auto each = [](const auto& axis, int at, const auto& visit) {
      BACKWARD ? axis.for_readers(at, visit) : axis.for_sources(at, visit);
    };
    const Axis<D> down(p.depth);
    const Axis<H> rows(p.height);
    const Axis<W> columns(p.width);

    Real sums[LANES] = {};
    each(down, plane % own.z, [&](int d, Real of_plane) {
      each(rows, line % own.y, [&](int h, Real of_row) {
        const u32 start = ((plane / own.z * other.z + d) * other.y + h) * other.x;
        each(columns, pixel % own.x, [&](int w, Real of_column) {
          const auto add = [&](const auto term) {
            UNROLLED (int i = 0; i < LANES; ++i) sums[i] += of_plane * of_row * of_column * term[i];
          };
          if constexpr (BACKWARD)
            add(p.large[i64(start + w) * p.large_pitch + column]);
          else
            add(p.small[i64(start + w) * p.small_pitch + column]);
        });
      });
    });
    if constexpr (BACKWARD)
      p.small[i64(pixel) * p.small_pitch + column] = Vector<Small, LANES>::rounded(sums);
    else
      p.large[i64(pixel) * p.large_pitch + column] = Vector<Large, LANES>::rounded(sums);
  }
};

}  // namespace convfind

// BatchNorm, activation and a 2-D max-pool in one pass over a channels-last tensor. The full-size activation is never
// written. For backward it keeps, at the pooled size, each winner's place in its window and its value of x: the sums
// that BatchNorm's gradient needs then come from tensors a quarter as large.
#pragma once

#include "passes/pointwise.cuh"

namespace convfind {

// One byte for each value of a vector.
template <int Width>
struct alignas(Width) Places {
  select<(Width >= 4), u32, u8> words[Width >= 4 ? Width / 4 : Width];
  static constexpr int PER_WORD = Width >= 4 ? 4 : 1;
  DEVICE u32 operator[](int i) const { return words[i / PER_WORD] >> i % PER_WORD * 8 & 0xff; }
  DEVICE void add(int i, u32 place) { words[i / PER_WORD] |= place << i % PER_WORD * 8; }
};

template <class Config>
struct MaxPool {
  using W = Walk<Config>;
  using A = typename W::A;
  using In = Vector<typename Config::T, W::WIDTH>;
  using Out = Vector<typename Config::OutT, W::WIDTH>;
  static constexpr int WINDOW = Config::WINDOW, STRIDE = Config::STRIDE, PADDING = Config::PADDING;

  struct Params {
    const In* x;
    Out* out;
    In* winners;
    Places<W::WIDTH>* places;
    ChannelParams channel;
    double a, b;
    WalkParams walk;  // over the output
    PoolParams pool;
  };

  static DEVICE void run(const Params& p) {
    const W walk(p.walk);
    release_next_kernel();
    await_previous_kernel();
    const BlockAffine<Config> affine(walk, p.channel);

    const A a = A(p.a), b = A(p.b);
#pragma unroll 1
    for (int u = 0; u < W::UNROLL; ++u) {
      const int row = walk.row(walk.part, p.walk.parts, u);
      if (!walk.owns(row)) return;
      const int n = walk.sample(row), pixel = row - n * p.walk.rows_per_sample;
      const int top = u32(pixel) / p.pool.pooled_width * STRIDE - PADDING;
      const int left = u32(pixel) % p.pool.pooled_width * STRIDE - PADDING;

      // A tap in the padding repeats the nearest real one, which changes neither the maximum nor its first place.
      In x[WINDOW * WINDOW];
      u32 place_of[WINDOW * WINDOW];
      UNROLLED (int tap = 0; tap < WINDOW * WINDOW; ++tap) {
        const int h = min(max(top + tap / WINDOW, 0), p.pool.height - 1);
        const int w = min(max(left + tap % WINDOW, 0), p.pool.width - 1);
        x[tap] = p.x[walk.at((n * p.pool.height + h) * p.pool.width + w)];
        place_of[tap] = (h - top) * WINDOW + w - left;
      }

      A best[W::WIDTH], winner[W::WIDTH];
      Places<W::WIDTH> places = {};
      UNROLLED (int i = 0; i < W::WIDTH; ++i) {
        u32 place = 0;
        UNROLLED (int tap = 0; tap < WINDOW * WINDOW; ++tap) {
          const A value = activate(Config::ACTIVATION, affine(x[tap][i], i), a, b);
          if (tap == 0 || value > best[i] || value != value)
            best[i] = value, winner[i] = x[tap][i], place = place_of[tap];
        }
        places.add(i, place);
      }
      p.out[walk.at(row)] = Out::rounded(best);
      if constexpr (Config::KEEP) p.winners[walk.at(row)] = In::rounded(winner), p.places[walk.at(row)] = places;
    }
  }
};

// The windows that overlap a cell of STRIDE x STRIDE pixels. Which of them can hold which pixel is known at compile
// time.
template <class Config>
struct CellWindows {
  using W = Walk<Config>;
  using Out = Vector<typename Config::OutT, W::WIDTH>;
  static constexpr int WINDOW = Config::WINDOW, STRIDE = Config::STRIDE, PADDING = Config::PADDING;
  static constexpr int BEFORE = (WINDOW - 1 - PADDING) / STRIDE, COUNT = BEFORE + 1 + (STRIDE - 1 + PADDING) / STRIDE;

  Out grad[COUNT][COUNT] = {};
  Places<W::WIDTH> places[COUNT][COUNT] = {};

  DEVICE CellWindows(const W& walk, const PoolParams& pool, int n, int cell_h, int cell_w, const Out* from,
                     const void* all_places) {
    UNROLLED (int j = 0; j < COUNT; ++j)
      UNROLLED (int k = 0; k < COUNT; ++k) {
        const int h = cell_h + j - BEFORE, w = cell_w + k - BEFORE;
        if (u32(h) >= pool.pooled_height || u32(w) >= pool.pooled_width) continue;
        const i64 at = walk.at((n * pool.pooled_height + h) * pool.pooled_width + w);
        grad[j][k] = from[at], places[j][k] = static_cast<const Places<W::WIDTH>*>(all_places)[at];
      }
  }

  // Of value `i` of the cell's pixel (h, w): that of every window which it won.
  DEVICE typename W::A gradient(int h, int w, int i) const {
    typename W::A sum = 0;
    UNROLLED (int j = 0; j < COUNT; ++j)
      UNROLLED (int k = 0; k < COUNT; ++k) {
        const u32 r = h + PADDING - (j - BEFORE) * STRIDE, s = w + PADDING - (k - BEFORE) * STRIDE;
        if (r < WINDOW && s < WINDOW && places[j][k][i] == r * WINDOW + s) sum += grad[j][k][i];
      }
    return sum;
  }
};

}  // namespace convfind

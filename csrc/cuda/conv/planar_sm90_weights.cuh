// Backward-weights on contiguous (NCHW) tensors by wgmma: rows of one image against rows of the other, summed over
// pixels, so both are K-major as they lie in memory. Tiles are cut and finished as in weights_sm90.cuh.
//
// The left operand is copied in vectors or, with GATHER, is x seen through each tap, pixel by pixel. The right one
// comes by TMA, which rounds TF32, or else in vectors too. Steps do not cross from one run of pixels into the next: for
// TMA a run is a plane, and otherwise the whole batch.
#pragma once

#include "conv/planar_sm90_ring.cuh"
#include "conv/weights_sm90.cuh"

namespace convfind {

template <class Config>
struct PlanarSm90Weights {
  using T = typename Config::T;
  using Tiles = WeightTiles<Config>;
  using Stages = GatherRing<Config::STAGES>;
  static constexpr int RUN = ROW_BYTES / sizeof(T), TILE_M = Tiles::TILE_M, TILE_N = Tiles::TILE_N;
  static constexpr int ROW_BLOCKS = Tiles::ROW_BLOCKS, COLUMNS = Tiles::COLUMNS;
  static constexpr bool RIGHT_BY_TMA = Config::RIGHT_VECTOR == 0;
  static constexpr int RIGHT_AT = TILE_M * ROW_BYTES, STAGE_BYTES = RIGHT_AT + TILE_N * ROW_BYTES;
  static constexpr int BARRIERS_AT = Config::STAGES * STAGE_BYTES;
  using Registers = RegisterSplit<Tiles::CONSUMERS, ROW_BLOCKS * COLUMNS / 2>;
  static_assert(BARRIERS_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  // Tap t of position i of dy reads x at i * step + lower + t * spread.
  struct Axis {
    int outputs, size, taps, step, lower, spread;
  };
  struct Params {
    TensorMap right_map;
    Planes<const T> left, right;
    Tiles tiles;
    u32 run_pixels, run_steps;
    Axis h, w;
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const int warp = warp_index();
    Stages ring{{shared + BARRIERS_AT}};
    if (threadIdx.x == 0) {
      ring.initialise(4 * Tiles::CONSUMERS);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4 * Tiles::CONSUMERS) {
      Registers::as_producer();
      p.tiles.for_each_segment([&](u32 tile, u32 first, u32 count) { produce(p, shared, ring, tile, first, count); });
      Stages::stop_producing();
    } else {
      Registers::as_consumer();
      consume(p, shared, ring, warp);
    }
  }

  static DEVICE void produce(const Params& p, u32 shared, Stages& ring, u32 tile, u32 first, u32 count) {
    const u32 row = p.tiles.first_filter(tile), column = 64 * p.tiles.first_column_block(tile);
    const Taps taps(p, row);
    for (u32 run = first / p.run_steps, at = first % p.run_steps * RUN; count > 0; --count) {
      const u32 stage = shared + ring.stage * STAGE_BYTES;
      const auto load = [&](u32 full) {
        if constexpr (RIGHT_BY_TMA) load_box(stage + RIGHT_AT, p.right_map, full, at, column, run);
      };
      ring.produce(RIGHT_BY_TMA ? TILE_N * ROW_BYTES : 0, load, [&] {
        if constexpr (Config::GATHER)
          taps.gather(p, stage, run, at);
        else
          copy_rows<TILE_M, Config::LEFT_VECTOR>(p, stage, p.left, row, run, at);
        if constexpr (!RIGHT_BY_TMA)
          copy_rows<TILE_N, Config::RIGHT_VECTOR>(p, stage + RIGHT_AT, p.right, column, run, at);
      });
      if ((at += RUN) >= p.run_pixels) at = 0, ++run;
    }
  }

  // Rows past the last channel are left as they are, since their sums are never stored.
  template <int Rows, int Vector>
  static DEVICE void copy_rows(const Params& p, u32 to, const Planes<const T>& image, u32 first_row, u32 run, u32 at) {
    constexpr int LANES = RUN / Vector, TOGETHER = 128 / LANES, BYTES = Vector * sizeof(T);
    const u32 vector = threadIdx.x % LANES, own_row = threadIdx.x % 128 / LANES;
    const bool real = (at += vector * Vector) < p.run_pixels;
    const T* from =
        image.values + ((real ? image.offset_of(run * p.run_pixels + at) : 0) + (first_row + own_row) * image.plane);
    const int rows = image.channels - first_row - own_row;
    UNROLLED (int row = 0; row < Rows; row += TOGETHER, from += TOGETHER * image.plane) {
      const u32 place =
          row / 8 * 8 * ROW_BYTES + swizzled(own_row + row % 8, vector * BYTES / 16) + vector * BYTES % 16;
      if (row < rows) copy_async<BYTES>(to + place, from, real);
    }
  }

  // Rows are (tap, channel). A warp gathers every fourth group of eight, which share their tap, and a lane one pixel.
  struct Taps {
    static constexpr int GROUPS = TILE_M / 32, ABSENT = 0x4000;
    int offsets[GROUPS], shifts[GROUPS];

    DEVICE Taps(const Params& p, u32 first_row) {
      if constexpr (Config::GATHER) {
        UNROLLED (int i = 0; i < GROUPS; ++i) {
          const u32 row = first_row + 32 * i + threadIdx.x % 128 / 32 * 8, tap = row / p.left.channels;
          const int dh = p.h.lower + tap / p.w.taps * p.h.spread, dw = p.w.lower + tap % p.w.taps * p.w.spread;
          offsets[i] = row % p.left.channels * p.left.plane + dh * p.w.size + dw;
          shifts[i] = (row < p.tiles.filters ? dh : ABSENT) * 0x10000 + u16(dw);
        }
      }
    }

    DEVICE void gather(const Params& p, u32 to, u32 run, u32 at) const {
      const u32 lane = threadIdx.x % 32, pixel = run * p.run_pixels + at + lane, line = pixel / p.w.outputs;
      const u32 h = at + lane < p.run_pixels ? line % p.h.outputs * p.h.step : ABSENT,
                w = pixel % p.w.outputs * p.w.step;
      const u32 offset = line / p.h.outputs * p.left.channels * p.left.plane + h * p.w.size + w;
      to += threadIdx.x % 128 / 32 * 8 * ROW_BYTES + lane % 4 * 4;
      UNROLLED (int i = 0; i < GROUPS; ++i) {
        const bool real = h + (shifts[i] >> 16) < p.h.size && w + short(shifts[i]) < p.w.size;
        const T* from = p.left.values + (real ? offset + offsets[i] : 0);
        UNROLLED (int row = 0; row < 8; ++row, from += p.left.plane)
          copy_async<4>(to + 32 * i * ROW_BYTES + swizzled(row, lane / 4), from, real);
      }
    }
  };

  static DEVICE void consume(const Params& p, u32 shared, Stages ring, int warp) {
    const int consumer = warp / 4, lane = threadIdx.x % 32;
    const int row = consumer / Tiles::GRID_N * ROW_BLOCKS * 64 + warp % 4 * 16 + lane % 16;
    const u64 columns = describe_matrix(shared + RIGHT_AT + consumer % Tiles::GRID_N * COLUMNS * ROW_BYTES);
    const auto fetch = [&](u32(&a)[ROW_BLOCKS][4], u32 stage, int slice) {
      UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
        load_matrices(a[m], shared + stage * STAGE_BYTES + m * BOX_BYTES + swizzled(row, 2 * slice + lane / 16));
    };
    const auto right = [&](u32 stage, int slice) { return advanced(columns, stage * STAGE_BYTES + 32 * slice); };

    float sums[ROW_BLOCKS][COLUMNS / 2] = {};  // see `wgmma`
    p.tiles.for_each_segment([&](u32 tile, u32, u32 count) {
      ring.template consume<T, false, !RIGHT_BY_TMA>(sums, count, fetch, right);
      float4* slot = p.tiles.slot(p.tiles.own_block(), tile) + threadIdx.x;
      const auto for_each_quad = [&](const auto& visit) {
        UNROLLED (int quad = 0; quad < ROW_BLOCKS * COLUMNS / 8; ++quad) {
          const float* four = &sums[quad / (COLUMNS / 8)][quad % (COLUMNS / 8) * 4];
          visit(quad, float4{four[0], four[1], four[2], four[3]});
        }
      };
      if (count == p.tiles.steps)
        for_each_quad([&](int quad, float4 values) { p.tiles.store(tile, quad, threadIdx.x, values); });
      else
        for_each_quad([&](int quad, float4 values) { slot[quad * Tiles::THREADS] = values; });
    });
  }
};

}  // namespace convfind

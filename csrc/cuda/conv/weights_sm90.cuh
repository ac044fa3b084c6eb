// Backward-weights on Hopper: filters x (source channels x taps), summed over pixels, with both operands MN-major.
//
// There are few tiles and a long sum, so the steps of all tiles are laid end to end and cut evenly among the blocks.
// A block that sees all of a tile stores it. Any other leaves its accumulators in scratch, as they lie in its
// registers, and `FinishWeightsSm90` adds those in block order, so that every run gives the same bits.
// If every tile is cut in the same places, neighbouring blocks take the same steps of neighbouring tiles: along a row,
// which has dy in common, or with ROWS_FIRST along a column, which has x. L2 then serves them up to a third sooner.
// With PAIRED as well, each two blocks are a cluster, and one load of that operand serves both.
// A `Steps` type says what one step loads and multiplies.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "passes/reduce.cuh"

namespace convfind {

// How the result is cut up. Consumers form a GRID_M x GRID_N array, and each has ROW_BLOCKS x 64 rows of COLUMNS.
// Columns come in blocks of 64 channels of one tap, taps innermost.
//
// With UNIT it is turned, to fit any multiple of 32 filters and channels. Filters are then the columns, and rows come
// in units of UNIT channels of one tap. With REUSE as well, a unit spans that many taps along W, one for each consumer.
template <class Config>
struct WeightTiles {
  using Out = typename Config::OutT;
  static constexpr int GRID_N = Config::GRID_N, ROW_BLOCKS = Config::ROW_BLOCKS, COLUMNS = Config::COLUMNS;
  static constexpr int CONSUMERS = Config::GRID_M * GRID_N, THREADS = 128 * CONSUMERS;
  static constexpr int TILE_M = Config::GRID_M * ROW_BLOCKS * 64, TILE_N = GRID_N * COLUMNS,
                       QUADS = TILE_M * TILE_N / 4;
  static constexpr int X_BLOCKS = 1 + (Config::PAIRED && Config::ROWS_FIRST),
                       Y_BLOCKS = 1 + (Config::PAIRED && !Config::ROWS_FIRST);

  Out* values;
  float4* partials;  // [block + tile][quad][thread]
  u32 filters, channels, taps;
  u32 column_tiles, steps, total_steps, blocks;

  // This block's number in the order of the steps.
  DEVICE u32 own_block() const {
    const u32 tiles = total_steps / steps, rows = tiles / column_tiles, turn = blockIdx.x % tiles;
    if (blocks % tiles) return blockIdx.x;
    const u32 tile = Config::ROWS_FIRST ? turn % rows * column_tiles + turn / rows : turn;
    return tile * (blocks / tiles) + blockIdx.x / tiles;
  }
  DEVICE u32 first_step(u32 block) const { return u64(block) * total_steps / blocks; }
  DEVICE u32 block_of(u32 step) const { return (u64(step + 1) * blocks - 1) / total_steps; }
  DEVICE u32 first_filter(u32 tile) const { return tile / column_tiles * TILE_M; }
  DEVICE u32 first_column_block(u32 tile) const { return tile % column_tiles * (TILE_N / 64); }
  DEVICE u32 first_unit(u32 tile) const { return tile / column_tiles * (TILE_M / Config::REUSE / Config::UNIT); }
  DEVICE u32 first_column(u32 tile) const { return tile % column_tiles * TILE_N; }
  DEVICE float4* slot(u32 block, u32 tile) const { return partials + u64(block + tile) * QUADS; }

  // Calls `visit(tile, first step within it, number of steps)` for this block's share.
  template <class Visit>
  DEVICE void for_each_segment(const Visit& visit) const {
    const u32 block = own_block(), end = first_step(block + 1);
    for (u32 step = first_step(block); step < end;) {
      const u32 count = min(end - step, steps - step % steps);
      visit(step / steps, step % steps, count);
      step += count;
    }
  }

  // A quad is four consecutive accumulators of a thread: two columns of two rows that are 8 apart.
  // A whole warp calls it, of which the first 16 threads or all have something that `is_real`.
  DEVICE void store(u32 tile, u32 quad, u32 thread, float4 sums, bool is_real = true) const {
    if constexpr (Config::UNIT)
      store_turned(tile, quad, thread, sums, is_real);
    else if (is_real)
      store_upright(tile, quad, thread, sums);
  }

  // Rows are channels here. The threads of four rows swap values until each has those four of one filter.
  DEVICE void store_turned(u32 tile, u32 quad, u32 thread, float4 sums, bool is_real) const {
    constexpr u32 UNIT = Config::UNIT, REUSE = Config::REUSE;
    const u32 consumer = thread / 128, lane = thread % 32;
    const bool is_odd = lane & 4, is_lower = lane & 8;
    const u32 left = pack<Out>(sums.x, sums.z), right = pack<Out>(sums.y, sums.w);
    const u32 beside = __shfl_xor_sync(~0u, is_odd ? left : right, 4);
    const u32 even = is_odd ? beside : left, odd = is_odd ? right : beside;
    const u32 upper = (even & 0xffff) | odd << 16, lower = even >> 16 | (odd & 0xffff0000);
    const u32 others = __shfl_xor_sync(~0u, is_lower ? upper : lower, 8);

    const u32 block = consumer / REUSE * ROW_BLOCKS + quad / (COLUMNS / 8);
    const u32 row = block * 64 + thread % 128 / 32 * 16 + is_lower * 8 + lane / 16 * 4;
    const u32 unit = first_unit(tile) + row / UNIT, tap = unit % (taps / REUSE) * REUSE + consumer % REUSE;
    const u32 channel = unit / (taps / REUSE) * UNIT + row % UNIT;
    const u32 filter = first_column(tile) + quad % (COLUMNS / 8) * 8 + lane % 4 * 2 + is_odd;
    if (is_real && filter < filters && channel < channels)
      *reinterpret_cast<uint2*>(values + (filter * taps + tap) * channels + channel) =
          is_lower ? uint2{others, lower} : uint2{upper, others};
  }

  DEVICE void store_upright(u32 tile, u32 quad, u32 thread, float4 sums) const {
    const u32 consumer = thread / 128, lane = thread % 32;
    const u32 filter = first_filter(tile) + (consumer / GRID_N * ROW_BLOCKS + quad / (COLUMNS / 8)) * 64 +
                       thread % 128 / 32 * 16 + lane / 4;
    const u32 block = first_column_block(tile) + consumer % GRID_N * (COLUMNS / 64) + quad % (COLUMNS / 8) / 8;
    const u32 channel = block / taps * 64 + quad % 8 * 8 + lane % 4 * 2;
    UNROLLED (int half = 0; half < 2; ++half) {
      if (channel >= channels || filter + 8 * half >= filters) continue;
      Out* to = values + ((filter + 8 * half) * taps + block % taps) * channels + channel;
      const float2 pair = half ? float2{sums.z, sums.w} : float2{sums.x, sums.y};
      if constexpr (sizeof(Out) == 4)
        *reinterpret_cast<float2*>(to) = pair;
      else
        *reinterpret_cast<u32*>(to) = pack<Out>(pair.x, pair.y);
    }
  }
};

template <class Config, class Steps>
struct WeightsSm90 {
  using Tiles = WeightTiles<Config>;
  using Stages = Ring<Config::STAGES, Tiles::X_BLOCKS * Tiles::Y_BLOCKS>;
  static constexpr int ROW_BLOCKS = Tiles::ROW_BLOCKS, COLUMNS = Tiles::COLUMNS,
                       BARRIERS_AT = Config::STAGES * Steps::STAGE_BYTES;
  using Registers = RegisterSplit<Tiles::CONSUMERS, ROW_BLOCKS * COLUMNS / 2>;
  static_assert(BARRIERS_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Params {
    TensorMap x, y;
    Tiles tiles;
    Steps steps;
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const int consumer = warp_index() / 4;
    Stages ring{shared + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.x), prefetch_map(p.y);
      ring.initialise(4 * Tiles::CONSUMERS);
      fence_async_proxy();
    }
    Stages::await_initialised();
    await_previous_kernel();
    if (consumer == Tiles::CONSUMERS) {
      Registers::as_producer();
      if (is_loader()) {
        p.tiles.for_each_segment(
            [&](u32 tile, u32 first, u32 count) { p.steps.load(p.x, p.y, p.tiles, tile, first, count, shared, ring); });
        release_next_kernel();
        ring.close();
      }
    } else {
      Registers::as_consumer();
      float sums[ROW_BLOCKS][COLUMNS / 2] = {};  // see `wgmma`
      p.tiles.for_each_segment([&](u32 tile, u32, u32 count) {
        ring.drain(
            count,
            [&](u32 stage, int step) {
              Steps::multiply(sums, shared + stage * Steps::STAGE_BYTES, consumer, step > 0);
            },
            [] {});
        UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) pin_registers(sums[m]);
        if (count == p.tiles.steps) {
          for_each_quad(sums, [&](int quad, float4 values) { p.tiles.store(tile, quad, threadIdx.x, values); });
        } else {
          float4* slot = p.tiles.slot(p.tiles.own_block(), tile) + threadIdx.x;
          for_each_quad(sums, [&](int quad, float4 values) { slot[quad * Tiles::THREADS] = values; });
        }
      });
    }
  }

  template <class Visit>
  static DEVICE void for_each_quad(const float (&sums)[ROW_BLOCKS][COLUMNS / 2], const Visit& visit) {
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
      UNROLLED (int i = 0; i < COLUMNS / 2; i += 4)
        visit(m * (COLUMNS / 8) + i / 4, float4{sums[m][i], sums[m][i + 1], sums[m][i + 2], sums[m][i + 3]});
  }
};

template <class Config>
struct FinishWeightsSm90 {
  using Tiles = WeightTiles<Config>;
  static constexpr int LANES = Config::LANES, BLOCKS_PER_TILE = Tiles::QUADS / LANES;

  struct Params {
    Tiles tiles;
  };
  struct Quad {
    float4 v;
    DEVICE void operator+=(const Quad& o) { v = {v.x + o.v.x, v.y + o.v.y, v.z + o.v.z, v.w + o.v.w}; }
  };

  static DEVICE void run(const Params& p) {
    const Tiles& tiles = p.tiles;
    const u32 tile = blockIdx.x / BLOCKS_PER_TILE, index = blockIdx.x % BLOCKS_PER_TILE * LANES + threadIdx.x % LANES;
    const u32 first = tiles.block_of(tile * tiles.steps),
              parts = tiles.block_of((tile + 1) * tiles.steps - 1) - first + 1;
    release_next_kernel();
    await_previous_kernel();
    if (parts == 1) return;
    const Quad total = sum_over_parts<LANES, Config::SLICES, Quad>(
        parts, [&](int part) { return Quad{tiles.slot(first + part, tile)[index]}; });
    static_assert(LANES % 16 == 0, "see `store`");
    if (threadIdx.x < max(LANES, 32))
      tiles.store(tile, index / Tiles::THREADS, index % Tiles::THREADS, total.v, threadIdx.x < LANES);
  }
};

}  // namespace convfind

// Backward-weights at stride 1 with few channels. A block sums all taps of CHUNK channels x 32 filters in registers.
//
// A step is a patch of x with its halo in SPAN planes, and the same patch of dy in every plane that those reach.
// Taps within a plane shift x, which is wgmma's M side: 64 channels of one tap, or 32 of two. Taps across planes shift
// dy, and lie side by side along N. Blocks take steps in turn, so that neighbours find each other's halos in L2, and
// each leaves its sums in scratch, laid out as the weight.
#pragma once

#include "conv/sweep_sm90_patch.cuh"

namespace convfind {

template <class Config>
struct SweepSm90Weights {
  using Stages = Ring<Config::STAGES>;
  static constexpr int CHUNK = Config::CHUNK, SLOTS = Config::SLOTS, SPAN = Config::SPAN, TILE = 32;
  static constexpr int CONSUMERS = Config::CONSUMERS, ROW_BLOCKS = Config::ROW_BLOCKS, TAPS_A_BLOCK = 64 / CHUNK;
  using X = Patch<Config, 2 * CHUNK>;
  static constexpr int SLOT = TILE / 2;  // accumulators
  static constexpr bool ODD_TAP = Config::ODD_TAP;
  static constexpr int RING_IS_IDLE = 1, HALVES_MEET = 2;  // named barriers
  using Registers = RegisterSplit<CONSUMERS, ROW_BLOCKS * SLOTS * SLOT>;
  static_assert(ODD_TAP ? (CONSUMERS - 1) * ROW_BLOCKS * 2 == X::TAPS - 1 && CHUNK == 32 && SPAN % 2 == 0
                        : CONSUMERS * ROW_BLOCKS * TAPS_A_BLOCK >= X::TAPS,
                "the consumers must hold every tap");

  // Shared memory
  static constexpr int Y_ROW = 2 * TILE, Y_PLANE = 64 * Y_ROW, Y_BYTES = (SPAN + SLOTS - 1) * Y_PLANE;
  static constexpr int Y_AT = (SPAN * X::BYTES + 1023) / 1024 * 1024, STAGE_BYTES = Y_AT + Y_BYTES;
  static constexpr int RING_AT = Config::STAGES * STAGE_BYTES;
  static_assert(RING_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Params {
    TensorMap x, y;
    float* partials;  // [team][filter][tap][channel]
    Axes<u32> runs;
    Axes<int> padding, tap_steps;
    u32 filters, channels, chunks, tiles, total_runs;
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const u32 tile = blockIdx.x % p.tiles, team = blockIdx.x / p.tiles, teams = gridDim.x / p.tiles;
    const u32 channel = tile % p.chunks * CHUNK, filter = tile / p.chunks * TILE;
    const int consumer = warp_index() / 4;
    Stages ring{shared + RING_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.x), prefetch_map(p.y);
      ring.initialise(4 * CONSUMERS);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (consumer == CONSUMERS) {
      Registers::as_producer();
      if (!is_loader()) return;
      for (u32 index = team; index < p.total_runs; index += teams, ring.advance()) {
        const Axes<int> at = X::corner_of(index, p.runs, SPAN);
        const u32 full = ring.fill(SPAN * X::BYTES + Y_BYTES), stage = shared + ring.stage * STAGE_BYTES;
        load_box(stage, p.x, full, channel, at.column - p.padding.column, at.row - p.padding.row, at.plane, at.batch);
        load_box(stage + Y_AT, p.y, full, filter, at.column, at.row, at.plane + p.padding.plane - (SLOTS - 1),
                 at.batch);
      }
      release_next_kernel();
    } else {
      Registers::as_consumer();
      const Tile own{p, team, channel, filter};
      const int steps = ceil_div(p.total_runs - team, teams);
      if (ODD_TAP && consumer == CONSUMERS - 1)
        sum_odd_tap(own, shared, ring, steps);
      else
        sum_taps(own, shared, ring, steps, consumer * ROW_BLOCKS * TAPS_A_BLOCK);
    }
  }

  static DEVICE int own_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

  // Where a block's sums go.
  struct Tile {
    const Params& p;
    u32 team, channel, filter;

    // Stores `sum(i)`, for each accumulator of this thread's part of one tap within a plane.
    // Slot j pairs a plane of x with the plane of dy that it reaches through tap SLOTS - 1 - j.
    template <class Sum>
    DEVICE void store(int tap, const Sum& sum) const {
      const u32 own_channel = channel + own_row() % CHUNK, own_filter = filter + threadIdx.x % 4 * 2;
      const u32 a_filter = SLOTS * X::TAPS * p.channels;
      const int in_plane = tap / Config::S * p.tap_steps.row + tap % Config::S * p.tap_steps.column;
      float* const start = p.partials + (u64(team) * p.filters + own_filter) * a_filter + own_channel;
      UNROLLED (int i = 0; i < SLOTS * SLOT; ++i) {
        const u32 slot = i / SLOT, k = i % SLOT / 4 * 8 + i % 2, c = i / 2 % 2 * 8;
        if (tap < X::TAPS && own_filter + k < p.filters && own_channel + c < p.channels)
          start[k * a_filter + (in_plane + (SLOTS - 1 - slot) * p.tap_steps.plane) * p.channels + c] = sum(i);
      }
    }
  };

  // One stage's products, on every `Step`th plane. The halves of M start `first` and `second` bytes into a plane of x.
  template <int Step, int Count>
  static DEVICE void multiply(float (&sums)[Count], u32 stage, u32 first, u32 second) {
    const u64 x = describe_matrix<2 * CHUNK>(stage + first, X::GROUP, second - first);
    const u64 y = describe_matrix<Y_ROW>(stage + Y_AT, 8 * Y_ROW, Y_PLANE);
    UNROLLED (int plane = 0; plane < SPAN; plane += Step)
      UNROLLED (int k = 0; k < 4; ++k)  // of 16 pixels
        wgmma<typename Config::T, true, true>(sums, advanced(x, plane * X::BYTES + 2 * k * X::GROUP),
                                              advanced(y, plane * Y_PLANE + 16 * k * Y_ROW), true);
  }

  // Rows past the last tap repeat it.
  static DEVICE void sum_taps(const Tile& tile, u32 shared, Stages ring, int steps, int first_tap) {
    const auto tap_of = [&](int block, int row) { return first_tap + block * TAPS_A_BLOCK + row / CHUNK; };
    const auto start_of = [&](int block, int row) { return X::start_of(min(tap_of(block, row), X::TAPS - 1)); };
    float sums[ROW_BLOCKS][SLOTS * SLOT] = {};
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) pin_registers(sums[m]);  // or ptxas zeroes them inside the pipeline
    const auto step = [&](u32 stage, int) {
      UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
        multiply<1>(sums[m], shared + stage * STAGE_BYTES, start_of(m, 0), start_of(m, 63));
    };
    ring.drain(steps, step, [] {});
    if constexpr (ODD_TAP) arrive_threads(RING_IS_IDLE, 128 * CONSUMERS);
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) {
      pin_registers(sums[m]);
      tile.store(tap_of(m, own_row()), [&](int i) { return sums[m][i]; });
    }
  }

  // A last tap of 32 channels has no partner, so M is that tap in two planes, and N has a slot more.
  static DEVICE void sum_odd_tap(const Tile& tile, u32 shared, Stages ring, int steps) {
    constexpr u32 START = X::start_of(X::TAPS - 1);
    float sums[(SLOTS + 1) * SLOT] = {};
    pin_registers(sums);
    ring.drain(
        steps, [&](u32 stage, int) { multiply<2>(sums, shared + stage * STAGE_BYTES, START, START + X::BYTES); },
        [] {});
    pin_registers(sums);
    float* const upper = reinterpret_cast<float*>(shared_memory()) + threadIdx.x % 64;
    sync_threads(RING_IS_IDLE, 128 * CONSUMERS);
    if (own_row() >= 32) {
      UNROLLED (int i = 0; i < SLOTS * SLOT; ++i) upper[64 * i] = sums[SLOT + i];
    }
    sync_threads(HALVES_MEET, 128);
    if (own_row() < 32) tile.store(X::TAPS - 1, [&](int i) { return sums[i] + upper[64 * i]; });
  }
};

}  // namespace convfind

// Forward and backward-data as an implicit GEMM on Hopper: pixels x output channels x (taps x source channels).
//
// Blocks are persistent. One producer thread streams 128-byte slices of each tap through a ring, by TMA in im2col mode,
// which also supplies the padding and the tails as zeros. Consumer warpgroups share a tile, or with PINGPONG take
// alternate tiles. Backward-data reads the same filter as an MN-major operand, or in TF32 a transposed copy of it.
//
// Strided backward-data computes each phase of a tile in turn, so that blocks are evenly loaded and dy is read from
// memory once. Phases without taps are zeroed meanwhile by the producer's idle warps.
// With RESIDENT_STEPS, a block keeps to one run of output channels and loads its filters only once.
// With SPLIT, for problems too small to fill the chip, blockIdx.y cuts the sum up and passes/reduce.cuh finishes it.
// With a prologue, which needs POINTWISE, the consumers rewrite each stage's pixels before they multiply them.
#pragma once

#include "common/prologue.cuh"
#include "conv/igemm_sm90_output.cuh"

namespace convfind {

template <class Config>
struct IgemmSm90 {
  using T = typename Config::T;
  using Output = IgemmOutput<Config>;
  static constexpr bool PINGPONG = Config::PINGPONG, RESIDENT = Config::RESIDENT_STEPS > 0,
                        FORWARD = Config::DIRECTION == FWD, K_MAJOR = FORWARD || sizeof(T) == 4;
  static constexpr int RUN = ROW_BYTES / sizeof(T);
  static constexpr int CONSUMERS = Config::CONSUMERS, SHARERS = PINGPONG ? 1 : CONSUMERS;
  static constexpr int ROW_BLOCKS = Config::ROW_BLOCKS, TILE_M = 64 * ROW_BLOCKS * SHARERS, TILE_N = Config::TILE_N;
  static_assert(!(Config::SPLIT && (RESIDENT || Config::SCATTER)), "a split sum is one phase, loaded as it goes");
  static_assert(!PINGPONG || CONSUMERS == 2, "ping-pong takes two consumers");
  // ptxas fits each instruction within the registers that a thread starts with, and four warpgroups start with 128.
  static constexpr int MMA_N = CONSUMERS == 3 && TILE_N == 256 ? 128 : TILE_N;
  static_assert(!Config::HAS_PROLOGUE || (Config::POINTWISE && !Config::SPLIT), "a step must be one run of channels");
  static constexpr int PROLOGUE_BARRIER = 4;
  using Stages = Ring<Config::STAGES>;
  using Registers = RegisterSplit<CONSUMERS, ROW_BLOCKS * TILE_N / 2>;

  // Shared memory
  static constexpr int SOURCE_BYTES = TILE_M * ROW_BYTES, FILTER_BYTES = TILE_N * ROW_BYTES;
  static constexpr int STAGE_BYTES = SOURCE_BYTES + (RESIDENT ? 0 : FILTER_BYTES);
  static constexpr int RESIDENT_AT = Config::STAGES * STAGE_BYTES;
  static constexpr int OUTPUT_AT = RESIDENT_AT + Config::RESIDENT_STEPS * FILTER_BYTES;
  static constexpr int BARRIERS_AT = OUTPUT_AT + Output::BYTES;
  static_assert(BARRIERS_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Phase {
    u8 h, w, first_tap, taps;
  };
  struct Tap {
    u8 dh, dw;  // from the lower corner
    u16 index;
  };
  struct Params {
    TensorMap source, filter;
    typename Output::Params output;
    PrologueParams prologue;
    int chunks;  // of RUN source channels
    int lower_h, lower_w, step_h, step_w;
    int phase_count;
    Phase phases[64];
    Tap taps[128];
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const int warp = warp_index();
    const Stages ring{shared + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.source), prefetch_map(p.filter);
      ring.initialise(4 * SHARERS);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4 * CONSUMERS) {
      Registers::as_producer();
      if (warp > 4 * CONSUMERS) {
        if constexpr (Config::ZERO_FILL)
          Output::zero_empty_phases(p.output, 3 * blockIdx.x + warp % 4 - 1, 3 * gridDim.x);
      } else if (threadIdx.x % 32 == 0) {
        produce(p, shared, ring);
      }
    } else {
      Registers::as_consumer();
      consume(p, shared, ring, warp);
    }
  }

  // Which of a tile's steps this block takes.
  struct Share {
    int first, count;
    DEVICE explicit Share(int steps) : first(0), count(steps) {
      if constexpr (Config::SPLIT)
        first = blockIdx.y * steps / gridDim.y, count = (blockIdx.y + 1) * steps / gridDim.y - first;
    }
  };

  static DEVICE void produce(const Params& p, u32 shared, Stages ring) {
    const auto& grid = p.output.grid;
    const Phase last = p.phases[p.phase_count - 1];
    const Share own((last.first_tap + last.taps) * p.chunks);
    for (u32 tile = blockIdx.x; tile < grid.tiles; tile += gridDim.x) {
      const u32 pixel = tile / grid.column_tiles * TILE_M, column = tile % grid.column_tiles * TILE_N;
      const u32 line = pixel / grid.width;
      const int w = p.lower_w + pixel % grid.width * p.step_w, h = p.lower_h + line % grid.height * p.step_h,
                n = line / grid.height;
      const bool with_filter = !RESIDENT || tile == blockIdx.x;
      u32 resident = shared + RESIDENT_AT;
      int t = own.first / p.chunks, c = own.first % p.chunks * RUN;
      for (int step = 0; step < own.count; ++step, resident += FILTER_BYTES, ring.advance()) {
        const Tap tap = p.taps[t];
        const u32 full = ring.fill(SOURCE_BYTES + (with_filter ? FILTER_BYTES : 0));
        const u32 source = shared + ring.stage * STAGE_BYTES, filter = RESIDENT ? resident : source + SOURCE_BYTES;
        if constexpr (Config::POINTWISE)
          load_box(source, p.source, full, c, pixel);
        else
          load_im2col(source, p.source, full, c, w, h, n, tap.dw, tap.dh);
        if (with_filter && FORWARD) {
          load_box(filter, p.filter, full, c, tap.index, column);
        } else if (with_filter && K_MAJOR) {
          load_box(filter, p.filter, full, c, column, tap.index);
        } else if (with_filter) {
          UNROLLED (int i = 0; i < TILE_N / 64; ++i)
            load_box(filter + i * BOX_BYTES, p.filter, full, column + 64 * i, tap.index, c);
        }
        if ((c += RUN) == RUN * p.chunks) c = 0, ++t;
      }
    }
    release_next_kernel();
  }

  // A warp's own rows of one step. The tiles of the same pixels take turns to write x.
  static DEVICE void normalise(const Params& p, u8* stage, u32 tile, int first_row, u32 step) {
    using V = typename Prologue<Config>::V;
    const auto& grid = p.output.grid;
    const u32 lane = threadIdx.x % 32, channel = step * RUN + lane % 8 * 8, top = tile / grid.column_tiles * TILE_M;
    if (channel >= p.prologue.channels) return;
    const Prologue<Config> prologue(p.prologue, channel);
    const bool writes = step % grid.column_tiles == tile % grid.column_tiles;
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) {
      const u32 row = first_row + 64 * m + lane / 8;
      const auto place = [&](int i) { return reinterpret_cast<V*>(stage + swizzled(row + 4 * i, lane % 8)); };
      const V raw[4] = {*place(0), *place(1), *place(2), *place(3)};
      UNROLLED (int i = 0; i < 4; ++i) {
        const u32 pixel = top + row + 4 * i, at = pixel * p.prologue.channels + channel;
        *place(i) = prologue.apply(p.prologue, raw[i], writes && pixel < grid.pixels, at);
      }
    }
  }

  static DEVICE void consume(const Params& p, u32 shared, Stages ring, int warp) {
    const auto& grid = p.output.grid;
    const int consumer = warp / 4, first_row = PINGPONG ? 0 : consumer * 64 * ROW_BLOCKS;
    const u64 sources = describe_matrix(shared + first_row * ROW_BYTES);
    const u64 filters = describe_matrix(shared + (RESIDENT ? RESIDENT_AT : SOURCE_BYTES));
    const Turns turns{consumer};
    Output output(p.output, shared_memory() + OUTPUT_AT, warp);
    if constexpr (PINGPONG) turns.begin();

    float sums[ROW_BLOCKS][TILE_N / 2] = {};  // see `wgmma`
    int turn = 0;
    for (u32 tile = blockIdx.x; tile < grid.tiles; tile += gridDim.x)
      for (int index = 0; index < (Config::SCATTER ? p.phase_count : 1); ++index) {
        const Phase phase = p.phases[index];
        const int steps = Share(phase.taps * p.chunks).count, first_step = phase.first_tap * p.chunks;
        if (PINGPONG && turn++ % 2 != consumer) {
          ring.skip(steps);
          continue;
        }
        output.begin_tile(tile / grid.column_tiles * TILE_M + first_row, tile % grid.column_tiles * TILE_N, phase.h,
                          phase.w);

        const auto prepare = [&](u32 stage, int step) {
          if constexpr (Config::HAS_PROLOGUE) {
            normalise(p, shared_memory() + stage * STAGE_BYTES, tile, first_row + warp % 4 * 16, step);
            fence_async_proxy();
            sync_threads(PROLOGUE_BARRIER + consumer, 128);
          }
        };
        const auto multiply = [&](u32 stage, int step) {
          const u64 a = advanced(sources, stage * STAGE_BYTES);
          const u64 b = advanced(filters, RESIDENT ? (first_step + step) * FILTER_BYTES : stage * STAGE_BYTES);
          UNROLLED (int k = 0; k < 4; ++k)
            UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
              UNROLLED (int n = 0; n < TILE_N; n += MMA_N)
                wgmma<T, false, !K_MAJOR>(
                    reinterpret_cast<float (&)[MMA_N / 2]>(sums[m][n / 2]), advanced(a, m * BOX_BYTES + 32 * k),
                    advanced(b, n * ROW_BYTES + (K_MAJOR ? 32 : 16 * ROW_BYTES) * k), step > 0 || k > 0);
        };
        const auto pass_turn = [&] {
          if constexpr (PINGPONG) turns.pass();
        };
        if constexpr (PINGPONG) turns.await();
        if (Config::EMPTY_PHASES && steps == 0) {
          pass_turn();
        } else {
          ring.drain(steps, prepare, multiply, pass_turn);
        }
        UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) pin_registers(sums[m]);
        if constexpr (Config::SPLIT)
          output.store_partial(sums);
        else
          output.store_tile(sums, Config::EMPTY_PHASES && steps == 0);
      }
    output.finish();
  }
};

}  // namespace convfind

// Forward and backward-data as an implicit GEMM on Hopper: pixels x output channels x (taps x source channels).
//
// Blocks are persistent. One producer thread streams runs of channels of each tap through a ring, by TMA in im2col
// mode, which also supplies the padding and the tails as zeros. Consumer warpgroups share a tile, or with PINGPONG take
// alternate tiles. Backward-data reads the same filter as an MN-major operand, or in TF32 a transposed copy of it.
//
// With REUSE, one load of the source serves that many taps along W, each of which sees it from another first row. For
// that the grid's lines take in the padding between them, and the pixels so added are computed and dropped.
// With SKIPS_PLANES, a tile leaves out the depth taps that would read nothing but padding.
// Strided backward-data computes each phase of a tile in turn, so that blocks are evenly loaded and dy is read from
// memory once. Phases without taps are zeroed meanwhile by the producer's idle warps.
// With RESIDENT_STEPS, a block keeps to one run of output channels and loads its filters only once.
// With SPLIT, for problems too small to fill the chip, blockIdx.y cuts the sum up and passes/reduce.cuh finishes it.
// With SPREAD, for the same problems, blockIdx.y is the phase.
// With PER_SAMPLE, for the sums of a GroupNorm, blockIdx.z is the sample and no tile spans two.
// With JOINS, for causal video layers, each output plane counts as a sample. So a load reads one plane, which may lie
// among the earlier frames that are the second of the SOURCES, or be zeros or a copy of an edge.
// With a prologue, which needs POINTWISE, the consumers rewrite each stage's pixels before they multiply them.
// With FP8, each 16-bit channel of the source and the filter is a pair of E4M3 ones, and the filter is always K-major.
// The tensor cores then keep about 13 bits of a sum, so a very long one moves to fp32 every PARTIAL_STEPS steps.
#pragma once

#include "common/prologue.cuh"
#include "conv/igemm_sm90_fp8_output.cuh"

namespace convfind {

template <class Config>
struct IgemmSm90 {
  using T = typename Config::T;
  using Factor = select<Config::FP8, e4m3, T>;
  using Output = IgemmOutput<Config>;
  using Writer = select<Config::ONLY_FP8, IgemmFp8Output<Config>, Output>;
  static constexpr bool PINGPONG = Config::PINGPONG, RESIDENT = Config::RESIDENT_STEPS > 0,
                        FORWARD = Config::DIRECTION == FWD, K_MAJOR = FORWARD || Config::FP8 || sizeof(T) == 4;
  static constexpr int ROW = Config::ROW, RUN = ROW / sizeof(T), REUSE = Config::REUSE;
  static constexpr int CONSUMERS = Config::CONSUMERS, SHARERS = PINGPONG ? 1 : CONSUMERS;
  static constexpr int ROW_BLOCKS = Config::ROW_BLOCKS, TILE_M = 64 * ROW_BLOCKS * SHARERS, TILE_N = Config::TILE_N;
  static_assert(!(Config::SPLIT && (RESIDENT || Config::PHASED || REUSE > 1)),
                "a split sum is one phase, loaded as it goes");
  static_assert(!PINGPONG || CONSUMERS == 2, "ping-pong takes two consumers");
  // ptxas fits each instruction within the registers that a thread starts with, and four warpgroups start with 128.
  static constexpr int MMA_N = CONSUMERS == 3 && TILE_N == 256 ? 128 : TILE_N;
  static_assert(!Config::HAS_PROLOGUE || (Config::POINTWISE && !Config::SPLIT && ROW == ROW_BYTES),
                "a step must be one run of 64 channels");
  static_assert(!(RESIDENT && (Config::SKIPS_PLANES || Config::SPREAD)), "a block's first tile must load every tap");
  static_assert(!(RESIDENT && Config::PARTIAL_STEPS), "no sum that long has room for its filters");
  static constexpr int PROLOGUE_BARRIER = 4;
  using Sums = float[ROW_BLOCKS][TILE_N / 2];
  using Stages = Ring<Config::STAGES>;
  using Registers =
      RegisterSplit<CONSUMERS, ROW_BLOCKS * TILE_N / (Config::PARTIAL_STEPS ? 1 : 2) + 48 * Config::ONLY_FP8>;

  // Shared memory. An MN-major filter comes in boxes of RUN rows of FILTER_ROW bytes.
  static constexpr int FILTER_ROW = K_MAJOR ? ROW : TILE_N % 64 ? 64 : ROW_BYTES;
  static constexpr int LOADED_BYTES = Config::SOURCE_ROWS * ROW, SOURCE_BYTES = (LOADED_BYTES + 1023) / 1024 * 1024;
  static constexpr int TAP_BYTES = TILE_N * ROW, FILTER_BYTES = REUSE * TAP_BYTES;
  static constexpr int STAGE_BYTES = SOURCE_BYTES + (RESIDENT ? 0 : FILTER_BYTES);
  static constexpr int RESIDENT_AT = Config::STAGES * STAGE_BYTES;
  static constexpr int OUTPUT_AT = RESIDENT_AT + Config::RESIDENT_STEPS * FILTER_BYTES;
  static constexpr int BARRIERS_AT = OUTPUT_AT + Writer::BYTES;
  static_assert(BARRIERS_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Phase {
    u8 d, h, w, end;  // its taps follow those of the phase before it
  };
  struct Tap {      // or the first of REUSE
    u8 dd, dh, dw;  // from the lower corner
    u8 index;
  };
  struct Params {
    TensorMap sources[Config::SOURCES], filter;
    typename Output::Params output;
    PrologueParams prologue;
    int chunks;  // of RUN source channels
    int source_depth, zero_frames, frames_before, phase_count;
    Phase phases[64];
    Tap taps[128];
  };

  static DEVICE void run(const Params& p, const Fp8Params& fp8 = {}) {
    const u32 shared = shared_address(shared_memory());
    const int warp = warp_index();
    const Stages ring{shared + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.sources[0]), prefetch_map(p.filter);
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
      } else if (elect_one()) {
        produce(p, shared, ring);
      }
    } else {
      Registers::as_consumer();
      consume(p, fp8, shared, ring, warp);
    }
  }

  static DEVICE int first_phase() { return Config::SPREAD ? blockIdx.y : 0; }
  static DEVICE int end_phase(const Params& p) {
    return Config::PHASED && !Config::SPREAD ? p.phase_count : first_phase() + 1;
  }

  // The steps that this block takes for one phase of the tile that starts at `pixel`.
  struct Share {
    int tap, chunk = 0, count;
    DEVICE Share(const Params& p, int phase, u32 pixel) : tap(phase ? p.phases[phase - 1].end : 0) {
      int end = p.phases[phase].end;
      if constexpr (Config::SKIPS_PLANES) {
        const auto& walk = p.output.walk;
        const Place top = walk.corner(walk.locate(pixel)),
                    bottom = walk.corner(walk.locate(min(pixel + TILE_M, p.output.grid.end()) - 1));
        if (top.n == bottom.n) {
          while (tap + 1 < end && bottom.d + p.taps[tap].dd < 0) ++tap;
          while (tap + 1 < end && top.d + p.taps[end - 1].dd >= p.source_depth) --end;
        }
      }
      count = (end - tap) * p.chunks;
      if constexpr (Config::SPLIT) {
        const int first = blockIdx.y * count / gridDim.y;
        count = (blockIdx.y + 1) * count / gridDim.y - first, tap += first / p.chunks, chunk = first % p.chunks;
      }
    }
  };

  static DEVICE void load_filter(const Params& p, u32 to, u32 full, int tap, int channel, int column) {
    if constexpr (FORWARD || Config::FP8) {
      load_box(to, p.filter, full, channel, tap, column);
    } else if constexpr (K_MAJOR) {
      load_box(to, p.filter, full, channel, column, tap);
    } else {
      UNROLLED (int n = 0; n < TILE_N; n += FILTER_ROW / 2)
        load_box(to + n * ROW, p.filter, full, column + n, tap, channel);
    }
  }

  static DEVICE void load_source(const Params& p, u32 to, u32 full, int channel, u32 pixel, Place corner, Tap tap) {
    const TensorMap* map = p.sources;
    if constexpr (Config::JOINS) {
      const int plane = corner.d + tap.dd - p.zero_frames, own = plane - p.frames_before;
      const bool is_earlier = Config::SOURCES > 1 && own < 0;
      corner.d = plane < 0 ? -1 : is_earlier ? plane : max(0, min(own, p.source_depth - 1));
      map += is_earlier, tap.dd = 0;
    }
    if constexpr (Config::POINTWISE)
      load_box(to, *map, full, channel, pixel);
    else
      p.output.walk.load(to, *map, full, channel, corner, tap.dd, tap.dh, tap.dw);
  }

  static DEVICE void produce(const Params& p, u32 shared, Stages ring) {
    const auto& grid = p.output.grid;
    const auto& walk = p.output.walk;
    for (u32 tile = blockIdx.x; tile < grid.tiles; tile += gridDim.x) {
      const u32 pixel = grid.begin() + tile / grid.column_tiles * TILE_M, column = tile % grid.column_tiles * TILE_N;
      const Place corner = walk.corner(walk.locate(pixel));
      const bool with_filter = !RESIDENT || tile == blockIdx.x;
      u32 resident = shared + RESIDENT_AT;
      for (int phase = first_phase(); phase < end_phase(p); ++phase)
#pragma unroll 1
        for (Share left(p, phase, pixel); left.count > 0; --left.count, resident += FILTER_BYTES, ring.advance()) {
          const Tap tap = p.taps[left.tap];
          const int channel = left.chunk * RUN;
          const u32 full = ring.fill(LOADED_BYTES + (with_filter ? FILTER_BYTES : 0));
          const u32 source = shared + ring.stage * STAGE_BYTES, filter = RESIDENT ? resident : source + SOURCE_BYTES;
          load_source(p, source, full, channel, pixel, corner, tap);
          if (with_filter) {
            UNROLLED (int s = 0; s < REUSE; ++s)
              load_filter(p, filter + s * TAP_BYTES, full, tap.index + (FORWARD ? s : -s), channel, column);
          }
          if (++left.chunk == p.chunks) left.chunk = 0, ++left.tap;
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

  // Slices `First` to `End` of a step, each 32 bytes of channels.
  template <int First, int End>
  static DEVICE void multiply_slices(float (&sums)[ROW_BLOCKS][TILE_N / 2], u64 a, u64 b, bool accumulate) {
    UNROLLED (int s = 0; s < REUSE; ++s)
      UNROLLED (int k = First; k < End; ++k)
        UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
          UNROLLED (int n = 0; n < TILE_N; n += MMA_N)
            wgmma<Factor, false, !K_MAJOR>(reinterpret_cast<float (&)[MMA_N / 2]>(sums[m][n / 2]),
                                           advanced(a, (64 * m + s * Config::SPACING) * ROW + 32 * k),
                                           advanced(b, s * TAP_BYTES + n * ROW + (K_MAJOR ? 32 : 16 * FILTER_ROW) * k),
                                           accumulate || s > 0 || k > First);
  }

  // As `Ring::drain`, but it adds the sums of short runs of steps to `totals`.
  template <class Multiply, class Issued>
  static DEVICE void drain_in_parts(Stages& ring, Sums& sums, Sums& totals, int steps, const Multiply& multiply,
                                    const Issued& issued) {
    for (; steps > 0; steps -= Config::PARTIAL_STEPS) {
      ring.drain(min(steps, Config::PARTIAL_STEPS), multiply, [&] {
        if (steps <= Config::PARTIAL_STEPS) issued();
      });
      UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) {
        pin_registers(sums[m]);
        UNROLLED (int i = 0; i < TILE_N / 2; ++i) totals[m][i] += sums[m][i];
      }
    }
  }

  static DEVICE void consume(const Params& p, const Fp8Params& fp8, u32 shared, Stages ring, int warp) {
    const auto& grid = p.output.grid;
    const int consumer = warp / 4, first_row = PINGPONG ? 0 : consumer * 64 * ROW_BLOCKS;
    const u64 sources = describe_matrix<ROW>(shared + first_row * ROW);
    const u64 filters =
        describe_matrix<FILTER_ROW>(shared + (RESIDENT ? RESIDENT_AT : SOURCE_BYTES), 8 * FILTER_ROW, RUN * FILTER_ROW);
    const Turns turns{consumer};
    Writer output(p.output, fp8, shared_memory() + OUTPUT_AT, warp);
    if constexpr (PINGPONG) turns.begin();

    float sums[ROW_BLOCKS][TILE_N / 2] = {};  // see `wgmma`
    int turn = 0;
    for (u32 tile = blockIdx.x; tile < grid.tiles; tile += gridDim.x)
      for (int index = first_phase(); index < end_phase(p); ++index) {
        const u32 pixel = grid.begin() + tile / grid.column_tiles * TILE_M;
        const Share own(p, index, pixel);
        const int steps = own.count, first_step = own.tap * p.chunks;
        if (PINGPONG && turn++ % 2 != consumer) {
          ring.skip(steps);
          continue;
        }
        const Phase phase = p.phases[index];
        output.begin_tile(pixel + first_row, tile % grid.column_tiles * TILE_N, {0, phase.d, phase.h, phase.w});

        const auto prepare = [&](u32 stage, int step) {
          if constexpr (Config::HAS_PROLOGUE) {
            normalise(p, shared_memory() + stage * STAGE_BYTES, tile, first_row + warp % 4 * 16, step);
            fence_async_proxy();
            sync_threads(PROLOGUE_BARRIER + consumer, 128);
          }
        };
        int chunk = own.chunk;
        const auto multiply = [&](u32 stage, int step) {
          const u64 a = advanced(sources, stage * STAGE_BYTES);
          const u64 b = advanced(filters, RESIDENT ? (first_step + step) * FILTER_BYTES : stage * STAGE_BYTES);
          bool accumulate = step > 0;
          if constexpr (Config::LAST_SLICES < ROW / 32) {  // the last chunk has only zeros after those
            if (++chunk == p.chunks) {
              chunk = 0;
            } else {
              begin_wgmma();  // ptxas wants one after every branch
              multiply_slices<Config::LAST_SLICES, ROW / 32>(sums, a, b, accumulate);
              accumulate = true;
            }
            begin_wgmma();
          }
          multiply_slices<0, Config::LAST_SLICES>(sums, a, b, accumulate);
        };
        const auto pass_turn = [&] {
          if constexpr (PINGPONG) turns.pass();
        };
        if constexpr (PINGPONG) turns.await();
        if constexpr (Config::PARTIAL_STEPS > 0) {
          Sums totals = {};
          if (Config::EMPTY_PHASES && steps == 0) pass_turn();
          drain_in_parts(ring, sums, totals, steps, multiply, pass_turn);
          if constexpr (Config::SPLIT)
            output.store_partial(totals);
          else
            output.store_tile(totals, false);
          continue;
        }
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

// For FP8 operands, or an FP8 output, which takes two launches: see common/fp8.cuh.
template <class Config>
struct IgemmSm90Fp8 {
  struct Params {
    typename IgemmSm90<Config>::Params product;
    Fp8Params fp8;
  };

  static DEVICE void run(const Params& p) {
    if (Config::QUANTIZES && p.fp8.out.is_second && !settle_scale(p.fp8.out)) return;
    IgemmSm90<Config>::run(p.product, p.fp8);
  }
};

}  // namespace convfind

// Backward-weights of the layers that thin.cuh serves, with the same tiles of x and the roles of filter and sums
// exchanged: the positions of a strip are the reduction, and the filter's gradient stays in registers.
//
// A persistent block owns BLOCK_GROUPS groups, or one pass and one range of outputs of a single group. Within a team
// each warp has X_CHUNKS of the window by Y_CHUNKS of dy's channels, for all R filter rows, so it loads each row of x
// once for a band. Pairs of chunks of one operand make the MMA's 16 rows. Blocks write their sums as they hold them,
// and ThinWeightsSum adds them in order and finds their places in dw.
#pragma once

#include "conv/thin_gather.cuh"
#include "passes/reduce.cuh"

namespace convfind {

// Which sums each block and warp holds.
template <class Config>
struct ThinWeightsShare {
  static constexpr bool X_PAIRED = Config::Y_CHUNKS % 2;
  static constexpr int X_STEP = X_PAIRED ? 2 : 1, Y_STEP = X_PAIRED ? 1 : 2;
  static constexpr int X_COUNT = Config::X_CHUNKS / X_STEP, Y_COUNT = Config::Y_CHUNKS / Y_STEP;
  static constexpr int SPLIT = Config::X_SPLIT * Config::Y_SPLIT, SLICES = Config::BLOCK_GROUPS * SPLIT;
  static constexpr int FRAGMENTS = Config::R * X_COUNT * Y_COUNT, BLOCK_QUADS = SLICES * FRAGMENTS * 32;
  static_assert(Config::X_CHUNKS % X_STEP == 0, "one operand needs an even number of chunks");

  u32 block_group, pass, block_tile;  // the block's
  u32 group, x_chunk, y_chunk;        // the warp's, within the block

  DEVICE ThinWeightsShare(u32 block, u32 slice)
      : block_group(block / (Config::PASSES * Config::RANGES) * Config::BLOCK_GROUPS),
        pass(block / Config::RANGES % Config::PASSES),
        block_tile(block % Config::RANGES * Config::BLOCK_TILES),
        group(slice / SPLIT),
        x_chunk(slice % Config::X_SPLIT * Config::X_CHUNKS),
        y_chunk(slice / Config::X_SPLIT % Config::Y_SPLIT * Config::Y_CHUNKS) {}
};

template <class Config>
struct ThinWeights {
  using T = typename Config::T;
  using G = Gather<Config>;
  using Share = ThinWeightsShare<Config>;
  static constexpr int WORKERS = Config::WORKERS, R = G::R;
  static constexpr int X_STEP = Share::X_STEP, Y_STEP = Share::Y_STEP, X_COUNT = Share::X_COUNT,
                       Y_COUNT = Share::Y_COUNT;

  struct TargetBox {
    static constexpr int CHANNELS = G::TARGET_CHANNELS, GROUP_WIDTH = G::TARGET_WIDTH;
    static constexpr int CHUNKS = Config::BLOCK_GROUPS * Config::BLOCK_TILES;
    static constexpr int IMAGES = Config::IMAGES, ROWS = Config::BANDS * G::BAND_ROWS, COLS = Config::COLS;
    static constexpr int FOLD = 1, FOLD_STRIDE = 1, STRIDE = 1;
    static constexpr int ROW_PITCH = Config::TARGET_ROW_PITCH, IMAGE_PITCH = Config::TARGET_IMAGE_PITCH,
                         RAW_PITCH = Config::TARGET_RAW_PITCH, PIECE = Config::TARGET_PIECE;
  };
  using X = typename G::Source;
  using Y = Tile<T, Loaders<Config>, TargetBox>;

  struct Params {
    Images<T> source, target;
    float4* partials;  // [blockIdx.y][blockIdx.x][slice][fragment][lane]
    int top, left;
    TileWalk::Params walk;
  };

  // A stage holds a tile of x and then one of dy, and so do the repacked bytes.
  struct Feed {
    static constexpr int PASSES = 1, STAGE_BYTES = X::STAGE_BYTES + Y::STAGE_BYTES;
    static constexpr int REPACKED_BYTES = X::REPACKED_BYTES + Y::REPACKED_BYTES;
    const Params& p;
    u32 x_channel, y_channel;

    DEVICE void fetch(u8* stage, Corner tile, int) const {
      X::fetch(stage, p.source, G::source_corner(tile, p.top, p.left), x_channel);
      Y::fetch(stage + X::STAGE_BYTES, p.target, G::target_corner(tile), y_channel);
    }
    DEVICE void repack(u8* to, const u8* stage, Corner tile) const {
      if constexpr (X::REPACKS) X::repack(to, stage, p.source, G::source_corner(tile, p.top, p.left));
      if constexpr (Y::REPACKS)
        Y::repack(to + X::REPACKED_BYTES, stage + X::STAGE_BYTES, p.target, G::target_corner(tile));
    }
  };
  static_assert(Ring<Config, Feed>::BYTES <= Config::SHARED_BYTES, "the plan lays out shared memory differently");

  using Sums = float[R][X_COUNT][Y_COUNT][4];

  // This lane's row for ldmatrix: a position in the strip, and in a paired operand one of two chunks.
  template <int Step>
  static DEVICE u32 lane_position() {
    return Step == 2 ? threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8 : threadIdx.x % 16;
  }
  template <int Step>
  static DEVICE u32 lane_chunk(int fragment) {
    return fragment * Step + threadIdx.x / 8 % Step;
  }

  static DEVICE void multiply_strip(Sums& sums, u32 strip, u32 x_tile, u32 y_tile, const u32 (&x_offsets)[X_COUNT],
                                    const u32 (&y_offsets)[Y_COUNT]) {
    const Corner at = G::locate(strip * 16 + lane_position<Y_STEP>());
    x_tile += G::window_offset(G::locate(strip * 16 + lane_position<X_STEP>()));
    y_tile += Y::offset(at.image, at.row * G::BAND_ROWS, at.col);

    // The positions that fill up the last strip must add nothing
    u32 keep[2];
    UNROLLED (int half = 0; half < 2; ++half) {
      const int left = G::POSITIONS - int(strip * 16 + half * 8 + threadIdx.x % 4 * 2);
      keep[half] = G::POSITIONS % 16 == 0 || left > 1 ? ~0u : left == 1 ? 0xffff : 0;
    }

    u32 x[G::BAND_SPAN][X_COUNT][2 * X_STEP], y[Y_COUNT][2 * Y_STEP];
    bool loaded[G::BAND_SPAN] = {};
    UNROLLED (int j = 0; j < G::BAND_ROWS; ++j) {
      UNROLLED (int n = 0; n < Y_COUNT; ++n) {
        load_matrices<true>(y[n], y_tile + y_offsets[n] + j * Config::TARGET_ROW_PITCH);
        UNROLLED (int i = 0; i < 2 * Y_STEP; ++i) y[n][i] &= keep[i / Y_STEP];
      }
      UNROLLED (int r = 0; r < R; ++r) {
        const int row = G::source_row(j, r);
        UNROLLED (int m = 0; m < X_COUNT; ++m) {
          if (!loaded[row]) load_matrices<true>(x[row][m], x_tile + x_offsets[m] + row * Config::SOURCE_ROW_PITCH);
          UNROLLED (int n = 0; n < Y_COUNT; ++n) {
            const u32 *a = Share::X_PAIRED ? x[row][m] : y[n], *b = Share::X_PAIRED ? y[n] : x[row][m];
            mma<T>(sums[r][m][n], a[0], a[1], a[2], a[3], b[0], b[1]);
          }
        }
        loaded[row] = true;
      }
    }
  }

  // The teams add up their sums where the ring was.
  static DEVICE void write_sums(const Sums& sums, float4* partials) {
    float4* const staged = reinterpret_cast<float4*>(shared_memory());
    partials += (u64(blockIdx.y) * gridDim.x + blockIdx.x) * Share::BLOCK_QUADS;
    float4* own = (Config::TEAMS > 1 ? staged : partials) + threadIdx.x / 32 * Share::FRAGMENTS * 32 + threadIdx.x % 32;
    if constexpr (Config::TEAMS > 1) sync_threads(ONLY_WORKERS, WORKERS);
    UNROLLED (int i = 0; i < Share::FRAGMENTS; ++i) {
      const auto& four = sums[i / (X_COUNT * Y_COUNT)][i / Y_COUNT % X_COUNT][i % Y_COUNT];
      own[i * 32] = {four[0], four[1], four[2], four[3]};
    }
    if constexpr (Config::TEAMS > 1) {
      sync_threads(ONLY_WORKERS, WORKERS);
      for (u32 i = threadIdx.x; i < Share::BLOCK_QUADS; i += WORKERS) {
        float4 total = staged[i];
        UNROLLED (int team = 1; team < Config::TEAMS; ++team) {
          const float4 part = staged[team * Share::BLOCK_QUADS + i];
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        partials[i] = total;
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const u32 warp = threadIdx.x / 32, team = warp / Share::SLICES;
    const Share share(blockIdx.x, warp % Share::SLICES);

    const Feed feed = {p, share.block_group * G::SOURCE_WIDTH + share.pass * G::DEPTH * 8,
                       share.block_group * G::TARGET_WIDTH + share.block_tile * 8};
    Ring<Config, Feed> ring{feed, p.walk};
    if (!ring.start([] {})) return;

    // Chunks past the end repeat the last one; their sums are never used
    u32 x_offsets[X_COUNT], y_offsets[Y_COUNT];
    UNROLLED (int m = 0; m < X_COUNT; ++m)
      x_offsets[m] =
          share.group * G::DEPTH * 16 + G::chunk_offset(min(share.x_chunk + lane_chunk<X_STEP>(m), u32(G::CHUNKS - 1)));
    UNROLLED (int n = 0; n < Y_COUNT; ++n)
      y_offsets[n] = share.group * Config::BLOCK_TILES * 16 +
                     min(share.y_chunk + lane_chunk<Y_STEP>(n), u32(Config::BLOCK_TILES - 1)) * 16;

    Sums sums = {};
    for (; !ring.done(); ring.advance()) {
      const auto ready = ring.next();
      const u8* x = X::REPACKS ? ready.repacked : ready.stage;
      const u8* y = Y::REPACKS ? ready.repacked + X::REPACKED_BYTES : ready.stage + X::STAGE_BYTES;
#pragma unroll 1
      for (u32 strip = team; strip < G::STRIPS; strip += Config::TEAMS)
        multiply_strip(sums, strip, shared_address(x), shared_address(y), x_offsets, y_offsets);
    }
    release_next_kernel();
    write_sums(sums, p.partials);
  }
};

template <class Config>
struct ThinWeightsSum {
  using T = typename Config::T;
  using G = Gather<Config>;
  using Share = ThinWeightsShare<Config>;
  static constexpr int LANES = Config::SUM_LANES;

  struct Params {
    const float4* partials;
    T* w;
    int quads, parts;
  };

  struct Quad {
    float values[4];
    DEVICE void operator+=(const Quad& other) {
      UNROLLED (int i = 0; i < 4; ++i) values[i] += other.values[i];
    }
  };

  static DEVICE void run(const Params& p) {
    const u32 quad = blockIdx.x * LANES + threadIdx.x % LANES, lane = quad % 32,
              fragment = quad / 32 % Share::FRAGMENTS;
    const Share share(quad / Share::BLOCK_QUADS, quad / (32 * Share::FRAGMENTS) % Share::SLICES);
    const u32 r = fragment / (Share::X_COUNT * Share::Y_COUNT);
    int places[4];
    bool wanted = false;
    UNROLLED (int i = 0; i < 4; ++i) {
      const u32 row = lane / 4 + i / 2 * 8, col = lane % 4 * 2 + i % 2;
      const u32 term = (share.x_chunk + fragment / Share::Y_COUNT % Share::X_COUNT * Share::X_STEP) * 8 +
                       (Share::X_PAIRED ? row : col);
      const u32 output =
          (share.y_chunk + fragment % Share::Y_COUNT * Share::Y_STEP) * 8 + (Share::X_PAIRED ? col : row);
      places[i] =
          quad < p.quads && term < G::CHUNKS * 8 && output < Config::BLOCK_TILES * 8
              ? G::weight_index(share.block_group + share.group, share.pass, r, term, share.block_tile * 8 + output)
              : -1;
      wanted |= places[i] >= 0;
    }
    release_next_kernel();
    await_previous_kernel();
    const Quad total = sum_over_parts<LANES, Config::SUM_SLICES, Quad>(wanted ? p.parts : 0, [&](int part) {
      const float4 four = p.partials[u64(part) * p.quads + quad];
      return Quad{{four.x, four.y, four.z, four.w}};
    });
    UNROLLED (int i = 0; i < 4; ++i)
      if (places[i] >= 0 && threadIdx.x < LANES) p.w[places[i]] = narrow<T>(total.values[i]);
  }
};

}  // namespace convfind

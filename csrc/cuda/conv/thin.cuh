// Forward and backward-data of layers whose filters fit in shared memory: stems, thin layers and narrow groups.
//
// Such layers are bound by memory, so the source is read once. A persistent block keeps the filters of BLOCK_GROUPS
// groups, or of a range of one group's outputs, and takes tiles with their halo through a ring (thin_ring.cuh); a
// wide source comes in PASSES slices of channels. Every tap is an ldmatrix at a constant offset into the tile.
//
// The warps form TEAMS, which share out a tile's strips (see thin_gather.cuh). Within a team each warp has a slice of
// the outputs: WARP_TILES n8 tiles of each of WARP_GROUPS groups, with SPLIT warps to a group.
#pragma once

#include "conv/thin_gather.cuh"
#include "conv/thin_output.cuh"

namespace convfind {

template <class Config>
struct Thin {
  using T = typename Config::T;
  using G = Gather<Config>;
  using Source = typename G::Source;
  using Output = ThinOutput<Config>;
  static constexpr int WORKERS = Config::WORKERS, PASSES = Config::PASSES;
  static constexpr int R = G::R, CHUNKS = G::CHUNKS, TILES = Config::WARP_TILES, BLOCK_TILES = Config::SPLIT * TILES;
  static constexpr int SLICES = WORKERS / 32 / Config::TEAMS, ITEMS = ceil_div(G::STRIPS, Config::TEAMS);
  static_assert(PASSES == 1 || ITEMS == 1, "a warp's sums must stay in registers from pass to pass");

  // The filters lie as 8 x 8 matrices of 128 bytes, whose rows run along C as in w; backward-data reads them
  // transposed.
  static constexpr int CHUNK_PITCH = 128 * (G::BACKWARD ? BLOCK_TILES : 1),
                       TILE_PITCH = 128 * (G::BACKWARD ? 1 : CHUNKS);
  static constexpr int ROW_PITCH = 128 * CHUNKS * BLOCK_TILES, GROUP_PITCH = PASSES * R * ROW_PITCH;

  struct Params {
    Images<T> source, target;
    const T* w;
    int top, left;  // of the first window
    TileWalk::Params walk;
    EpilogueParams epilogue;
  };

  struct Feed {
    static constexpr int PASSES = Config::PASSES;
    static constexpr int STAGE_BYTES = Source::STAGE_BYTES, REPACKED_BYTES = Source::REPACKED_BYTES;
    const Params& p;
    int first_channel;

    DEVICE void fetch(u8* stage, Corner tile, int pass) const {
      Source::fetch(stage, p.source, G::source_corner(tile, p.top, p.left), first_channel + pass * G::DEPTH * 8);
    }
    DEVICE void repack(u8* to, const u8* stage, Corner tile) const {
      Source::repack(to, stage, p.source, G::source_corner(tile, p.top, p.left));
    }
  };

  // Shared memory, after the ring
  static constexpr int FILTERS = Ring<Config, Feed>::BYTES, OUTPUT = FILTERS + Config::BLOCK_GROUPS * GROUP_PITCH;
  static_assert(OUTPUT + Output::BYTES == Config::SHARED_BYTES, "the plan lays out shared memory differently");

  static DEVICE void fetch_filters(u8* filters, const T* w, int first_group, int first_tile) {
    constexpr int BYTES = Config::BLOCK_GROUPS * GROUP_PITCH, C = Config::GROUP_C;
    // The element of w that belongs `at` bytes into the filters, or `more` elements further along the same row
    const auto index = [&](u32 at, u32 more) {
      const u32 group = first_group + at / GROUP_PITCH, pass = at / (R * ROW_PITCH) % PASSES, r = at / ROW_PITCH % R;
      const u32 term = at / CHUNK_PITCH % CHUNKS * 8, output = (first_tile + at / TILE_PITCH % BLOCK_TILES) * 8;
      const u32 row = at / 16 % 8, col = at / 2 % 8 + more;
      return G::weight_index(group, pass, r, term + (G::BACKWARD ? row : col), output + (G::BACKWARD ? col : row));
    };
    if constexpr (C % 2 == 0) {
      constexpr int PIECE = C % 8 == 0 ? 16 : C % 4 == 0 ? 8 : 4;
#pragma unroll 2
      for (u32 at = threadIdx.x * PIECE; at < BYTES; at += WORKERS * PIECE)
        copy_async<PIECE>(shared_address(filters + at), w + index(at, 0), index(at, 0) >= 0);
    } else {
      // Free of branches, so that the loads of several turns overlap. Folded, a row is a run of w that may end early.
      constexpr bool RUNS = !G::BACKWARD && Config::FOLD && Config::GROUPS == 1;
#pragma unroll 4
      for (int turn = 0; turn < ceil_div(BYTES, WORKERS * 16); ++turn) {
        const u32 at = min(turn * WORKERS + threadIdx.x, u32(BYTES / 16 - 1)) * 16;
        const int first = index(at, 0), left = first < 0 ? 0 : G::S * C - at / CHUNK_PITCH % CHUNKS * 8;
        u32 pairs[4] = {};
        UNROLLED (int i = 0; i < 8; ++i) {
          const int element = !RUNS ? index(at, i) : i < left ? first + i : -1;
          const u32 value = __ldg(&w[max(element, 0)].bits);
          pairs[i / 2] |= (element < 0 ? 0 : value) << i % 2 * 16;
        }
        if (turn * WORKERS + threadIdx.x < BYTES / 16)
          *reinterpret_cast<uint4*>(filters + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  // Adds `Count` chunks of every filter row to one group's sums. The addresses are this lane's, for ldmatrix.
  template <int Count>
  static DEVICE void multiply(typename Output::Sums& sums, int first_tile, u32 source, u32 filters) {
    // With an even stride, two filter rows of a lone chunk always meet the same pair of source rows: one k16 MMA.
    constexpr int TOGETHER = Count == 1 && Config::ROW_STRIDE % 2 == 0 ? 2 : 1;
    u32 a[G::BAND_SPAN][2 * Count];
    bool loaded[G::BAND_SPAN] = {};
    UNROLLED (int r = 0; r < R; r += TOGETHER) {
      const int last = r + TOGETHER <= R ? r + TOGETHER - 1 : r;
      UNROLLED (int i = 0; i < Config::ROWS * TOGETHER; ++i) {
        const int row = G::source_row(i / TOGETHER, i % TOGETHER ? last : r);
        if (!loaded[row]) load_matrices(a[row], source + row * Config::SOURCE_ROW_PITCH);
        loaded[row] = true;
      }
      UNROLLED (int tile = 0; tile < TILES; ++tile) {
        u32 b[Count * TOGETHER];
        const u32 second = Count == 2 ? CHUNK_PITCH : (last - r) * ROW_PITCH;
        load_matrices<G::BACKWARD>(b, filters + r * ROW_PITCH + tile * TILE_PITCH + threadIdx.x / 8 % 2 * second);
        UNROLLED (int j = 0; j < Config::ROWS; ++j) {
          auto& sum = sums[G::target_row(j, r)][first_tile + tile];
          const auto &low = a[G::source_row(j, r)], &high = a[G::source_row(j, last)];
          if (Count == 2 || last > r)
            mma<T>(sum, low[0], low[1], high[2 * Count - 2], high[2 * Count - 1], b[0], b[Count * TOGETHER - 1]);
          else
            mma<T>(sum, low[0], low[1], b[0]);
        }
      }
    }
  }

  static DEVICE void multiply_strip(typename Output::Sums& sums, u32 windows, u32 filters) {
    const bool upper = threadIdx.x % 32 >= 16;
    UNROLLED (int group = 0; group < Config::WARP_GROUPS; ++group) {
      const u32 source = windows + group * G::DEPTH * 16, own = filters + group * GROUP_PITCH;
      UNROLLED (int chunk = 0; chunk + 1 < CHUNKS; chunk += 2) {
        const u32 offset = G::chunk_offset(chunk), gap = G::chunk_offset(chunk + 1) - offset;
        multiply<2>(sums, group * TILES, source + (upper ? gap : 0) + offset, own + chunk * CHUNK_PITCH);
      }
      if constexpr (CHUNKS % 2)
        multiply<1>(sums, group * TILES, source + G::chunk_offset(CHUNKS - 1), own + (CHUNKS - 1) * CHUNK_PITCH);
    }
  }

  static DEVICE void run(const Params& p) {
    u8* const shared = shared_memory();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp % SLICES, team = warp / SLICES;
    const int block_group = blockIdx.x / Config::RANGES * Config::BLOCK_GROUPS;
    const int block_tile = blockIdx.x % Config::RANGES * BLOCK_TILES;
    const int group = slice / Config::SPLIT * Config::WARP_GROUPS, tile = slice % Config::SPLIT * TILES;

    Ring<Config, Feed> ring{{p, block_group * G::SOURCE_WIDTH}, p.walk};
    if (!ring.start([&] { fetch_filters(shared + FILTERS, p.w, block_group, block_tile); })) return;
    Output output(shared + OUTPUT, p.epilogue, block_group + group, block_tile + tile);
    const u32 filters = shared_address(shared + FILTERS) + group * GROUP_PITCH + tile * TILE_PITCH + lane % 8 * 16;
    const auto next = [&] {
      const auto ready = ring.next();
      return shared_address(Source::REPACKS ? ready.repacked : ready.stage) + group * G::DEPTH * 16;
    };

    for (; !ring.done(); ring.advance()) {
      u32 source = PASSES == 1 ? next() : 0;
#pragma unroll 1
      for (int item = 0; item < ITEMS; ++item) {
        const u32 strip = item * Config::TEAMS + team, position = strip * 16 + lane % 16;
        const bool busy = G::STRIPS % Config::TEAMS == 0 || strip < G::STRIPS;
        const Corner at = G::locate(position);
        typename Output::Sums sums = {};
#pragma unroll 1
        for (int pass = 0; pass < PASSES; ++pass) {
          if constexpr (PASSES > 1) source = next();
          if (busy) multiply_strip(sums, source + G::window_offset(at), filters + pass * R * ROW_PITCH);
        }
        if (busy) output.store(sums, p.target, p.epilogue, G::target_corner(ring.tile()), at, position < G::POSITIONS);
      }
    }
    release_next_kernel();
    output.finish(p.epilogue);
  }
};

}  // namespace convfind

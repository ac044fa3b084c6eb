// A warp's way from sums to the target in thin.cuh: the epilogue, BatchNorm's statistics, and stores that pass through
// a buffer of its own so that they are as wide as the channel count allows, or with PLANAR (NCHW) the rows.
#pragma once

#include "common/bits.cuh"
#include "common/epilogue.cuh"
#include "common/welford_block.cuh"
#include "conv/thin_gather.cuh"

namespace convfind {

template <class Config>
struct ThinOutput {
  using T = typename Config::T;
  using G = Gather<Config>;
  using E = Epilogue<Config>;
  using Channel = typename E::Channel;
  static constexpr int ROWS = G::BAND_ROWS, TILES = Config::WARP_GROUPS * Config::WARP_TILES, COLUMNS = TILES * 8;
  static constexpr int WARPS = Config::WORKERS / 32, SLICES = WARPS / Config::TEAMS, VECTOR = Config::STORE_VECTOR;
  static constexpr int PITCH = (TILES | 1) * 16, BUFFER_BYTES = 16 * PITCH;
  static constexpr int BYTES = WARPS * BUFFER_BYTES + (E::HAS_AFFINE ? SLICES * COLUMNS * sizeof(Channel) : 0);
  static_assert(!E::HAS_STATISTICS || G::PHASES == 1, "statistics need one column for each channel");
  static constexpr bool PLANAR = Config::PLANAR;
  static_assert(!PLANAR || (G::PHASES == 1 && !E::HAS_RESIDUAL), "phases and residuals must be channels-last");
  using Sums = float[ROWS][TILES][4];
  using Packed = u32[ROWS][TILES][2];
  using Piece = Bits<VECTOR * 2>;

  u8* buffer;
  Channel* channels;
  int first_group, first_tile;
  Welford<float, 2 * TILES> moments = {};

  // A barrier must come before the first `store`.
  DEVICE ThinOutput(u8* shared, const EpilogueParams& epilogue, int group, int tile)
      : buffer(shared + threadIdx.x / 32 * BUFFER_BYTES),
        channels(reinterpret_cast<Channel*>(shared + WARPS * BUFFER_BYTES) + threadIdx.x / 32 % SLICES * COLUMNS),
        first_group(group),
        first_tile(tile) {
    if (!E::HAS_AFFINE || threadIdx.x >= SLICES * 32) return;
    for (u32 i = threadIdx.x % 32; i < COLUMNS; i += 32) {
      const Column own = column(i);
      channels[i] = own.phase < G::PHASES ? E::channel(epilogue, own.channel) : Channel{};
    }
  }

  // `at` is the position of row lane % 16 of the sums, in the tile at `corner`.
  DEVICE void store(const Sums& sums, const Images<T>& target, const EpilogueParams& epilogue, Corner corner, Corner at,
                    bool real) {
    const u32 lane = threadIdx.x % 32, row_pitch = target.width * (PLANAR ? 1 : G::TARGET_CHANNELS);
    const int image = corner.image + at.image, row = corner.row + at.row * ROWS,
              col = (corner.col + at.col) * G::PHASES;
    real &= image < target.count && col < target.width;
    const u32 element = PLANAR ? (u32(image) * G::TARGET_CHANNELS * target.height + row) * row_pitch + col
                               : (u32(image) * target.height + row) * row_pitch + col * G::TARGET_CHANNELS;
    const Pixel own = {element, real ? target.height - row : 0, target.width - col};

    // The epilogue, in the layout of the MMA
    const Pixel halves[2] = {own.of_lane(lane / 4), own.of_lane(lane / 4 + 8)};
    Packed packed;
    UNROLLED (int tile = 0; tile < TILES; ++tile) {
      const u32 left = tile * 8 + lane % 4 * 2;
      const Channel low = E::HAS_AFFINE ? channels[left] : Channel{}, high = E::HAS_AFFINE ? channels[left + 1] : low;
      UNROLLED (int i = 0; i < 2 * ROWS; ++i) {
        const int j = i / 2, half = i % 2;
        const float2 added = residual(epilogue, halves[half], left, j, row_pitch);
        packed[j][tile][half] = pack<T>(E::apply(epilogue, sums[j][tile][2 * half], low, added.x),
                                        E::apply(epilogue, sums[j][tile][2 * half + 1], high, added.y));
      }
    }
    if constexpr (E::HAS_STATISTICS) {
      moments.template add<2 * ROWS>(
          [&](int i, int c) {
            const float2 pair = unpack<T>(packed[i / 2][c / 2][i % 2]);
            return c % 2 ? pair.y : pair.x;
          },
          [&](int i) { return i / 2 < halves[i % 2].rows; });
    }
    if constexpr (PLANAR)
      write_planes(packed, target, own);
    else
      write_pixels(packed, target, own, row_pitch);
  }

  // Writes the block's part of the statistics. Every worker must call it.
  DEVICE void finish(const EpilogueParams& epilogue) {
    if constexpr (E::HAS_STATISTICS) {
      const u32 lane = threadIdx.x % 32;
      __syncwarp();
      merge_lanes<4, 32>(moments);
      UNROLLED (int i = 0; i < 2 * TILES; ++i)
        if (lane < 4) reinterpret_cast<Welford<float>*>(buffer)[i / 2 * 8 + lane * 2 + i % 2] = moments.channel(i);
      sync_threads(ONLY_WORKERS, Config::WORKERS);
      if (threadIdx.x >= SLICES * 32) return;
      for (u32 i = lane; i < COLUMNS; i += 32) {
        Welford<float> total = {};
        UNROLLED (int team = 0; team < Config::TEAMS; ++team)
          total += reinterpret_cast<const Welford<float>*>(buffer + team * SLICES * BUFFER_BYTES)[i];
        if (column(i).phase == 0)
          static_cast<Welford<float>*>(epilogue.statistics)[blockIdx.y * G::TARGET_CHANNELS + column(i).channel] =
              total;
      }
    }
  }

 private:
  // What a column of the warp's sums stands for. The phase of padding is PHASES or more.
  struct Column {
    int phase, channel;
  };
  DEVICE Column column(u32 i) const {
    constexpr u32 GROUP_COLUMNS = Config::WARP_TILES * 8;
    const u32 output = first_tile * 8 + i % GROUP_COLUMNS;
    const u32 channel = (first_group + i / GROUP_COLUMNS) * G::TARGET_WIDTH + output % G::TARGET_WIDTH;
    return {channel < G::TARGET_CHANNELS ? int(output / G::TARGET_WIDTH) : G::PHASES, int(channel)};
  }

  // An element in a band's first row, and how many rows from there on exist.
  struct Place {
    u32 element;
    int rows;
  };

  // A position's first element, and the rows and columns of the target that remain from there.
  struct Pixel {
    u32 element;
    int rows, cols;

    DEVICE Pixel of_lane(int lane) const {
      return {__shfl_sync(~0u, element, lane), __shfl_sync(~0u, rows, lane),
              G::PHASES > 1 ? min(__shfl_sync(~0u, cols, lane), +G::PHASES) : 1};
    }
    DEVICE Place place(Column column) const {
      return {element + column.phase * G::TARGET_CHANNELS + column.channel, column.phase < cols ? rows : 0};
    }
  };

  // Puts one row of the band into the buffer, `tile_pitch` bytes from one n8 tile to the next.
  template <bool Transposed>
  static DEVICE void stage(const u32 (&tiles)[TILES][2], u32 matrix_row, u32 tile_pitch) {
    __syncwarp();
    UNROLLED (int tile = 0; tile + 1 < TILES; tile += 2) {
      const u32 matrices[4] = {tiles[tile][0], tiles[tile][1], tiles[tile + 1][0], tiles[tile + 1][1]};
      store_matrices<Transposed>(matrix_row + tile * tile_pitch, matrices);
    }
    if constexpr (TILES % 2) store_matrices<Transposed>(matrix_row + (TILES - 1) * tile_pitch, tiles[TILES - 1]);
    __syncwarp();
  }

  // Each lane takes the same pieces of every row.
  DEVICE void write_pixels(const Packed& packed, const Images<T>& target, Pixel own, u32 row_pitch) const {
    const u32 lane = threadIdx.x % 32;
    constexpr int OUTPUTS = G::PHASES * G::TARGET_WIDTH;
    constexpr int PIECES = (Config::WARP_GROUPS == 1 && OUTPUTS < COLUMNS ? OUTPUTS : COLUMNS) / VECTOR;
    constexpr int TURNS = ceil_div(16 * PIECES, 32);
    Place places[TURNS];
    UNROLLED (int turn = 0; turn < TURNS; ++turn) {
      const u32 i = turn * 32 + lane;
      places[turn] = own.of_lane(i / PIECES).place(column(i % PIECES * VECTOR));
      if (i >= 16 * PIECES) places[turn].rows = 0;
    }
    const u32 matrix_row = shared_address(buffer) + lane % 16 * PITCH + lane / 16 * 16;
    UNROLLED (int j = 0; j < ROWS; ++j) {
      stage<false>(packed[j], matrix_row, 16);
      UNROLLED (int turn = 0; turn < TURNS; ++turn) {
        const u32 i = turn * 32 + lane;
        const Piece piece = reinterpret_cast<const Piece*>(buffer + i / PIECES % 16 * PITCH)[i % PIECES];
        if (j < places[turn].rows)
          *reinterpret_cast<Piece*>(const_cast<T*>(target.data) + (places[turn].element + j * row_pitch)) = piece;
      }
    }
  }

  // The buffer is [half of the strip][column][8 positions]. The second half's columns are shuffled across the banks.
  DEVICE void write_planes(const Packed& packed, const Images<T>& target, Pixel own) const {
    constexpr int PIECES = 16 / VECTOR, STEP = 32 / PIECES, WIDTH = Config::WARP_GROUPS * G::TARGET_WIDTH;
    const auto place = [](u32 half, u32 column) { return (half * COLUMNS + (column ^ half * 4)) * 16; };
    const u32 lane = threadIdx.x % 32, position = lane % PIECES * VECTOR, plane = target.height * target.width;
    const int first_column = lane / PIECES, skipped = first_tile * 8 + first_column;
    const int channel = first_group * G::TARGET_WIDTH + skipped;
    const int channels = min(WIDTH - skipped, G::TARGET_CHANNELS - channel);
    const Pixel pixel = own.of_lane(position);
    const u32 matrix_row = shared_address(buffer) + place(lane / 8 % 2, lane / 16 * 8 + lane % 8);
    UNROLLED (int j = 0; j < ROWS; ++j) {
      stage<true>(packed[j], matrix_row, 128);
      T* to = const_cast<T*>(target.data) + (pixel.element + j * target.width + channel * plane);
      UNROLLED (int more = 0; more < COLUMNS; more += STEP, to += STEP * plane) {
        const u8* from = buffer + place(position / 8, (first_column + more) % COLUMNS) + position % 8 * 2;
        const Piece piece = *reinterpret_cast<const Piece*>(from);
        if (j < pixel.rows && more < channels && first_column + more < COLUMNS) *reinterpret_cast<Piece*>(to) = piece;
      }
    }
  }

  // The residual at columns `left` and `left + 1` of row `j`.
  DEVICE float2 residual(const EpilogueParams& epilogue, Pixel pixel, u32 left, int j, u32 row_pitch) const {
    constexpr int TOGETHER = VECTOR > 1 ? 2 : 1;
    u32 pair = 0;
    UNROLLED (int i = 0; i < 2 * E::HAS_RESIDUAL; i += TOGETHER) {
      const Place place = pixel.place(column(left + i));
      const T* from = static_cast<const T*>(epilogue.residual) + (place.element + j * row_pitch);
      if (j < place.rows) pair |= u32(__ldg(reinterpret_cast<const Bits<TOGETHER * 2>*>(from))) << 16 * i;
    }
    return unpack<T>(pair);
  }
};

}  // namespace convfind

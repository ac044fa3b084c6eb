// The implicit GEMM's backward-weights, for any filter. A step is 64 consecutive pixels of dy, and for each block of
// channels the pixels of x that its tap joins to them, which TMA gathers in im2col mode.
#pragma once

#include "conv/igemm_sm90_walk.cuh"
#include "conv/weights_sm90.cuh"

namespace convfind {

struct FilterShape {
  u32 height, width, dilation_d, dilation_h, dilation_w;

  // A byte for each axis, W lowest.
  DEVICE u32 offsets(u32 tap) const {
    const u32 line = tap / width;
    return line / height * dilation_d << 16 | line % height * dilation_h << 8 | tap % width * dilation_w;
  }
};

template <class Config>
DEVICE void load_tap(u32 to, const TensorMap& x, u32 full, u32 channel, u32 pixel, Place corner, u32 offsets) {
  if constexpr (Config::POINTWISE)
    load_box<WeightTiles<Config>::X_BLOCKS>(to, x, full, channel, pixel);
  else
    PixelWalk<Config::VOLUME>::template load<WeightTiles<Config>::X_BLOCKS>(
        to, x, full, channel, corner, u8(offsets >> 16), u8(offsets >> 8), u8(offsets));
}

template <class Config>
struct UprightSteps {
  using Tiles = WeightTiles<Config>;
  static constexpr int Y_BOXES = Tiles::TILE_M / 64, X_BOXES = Tiles::TILE_N / 64,
                       STAGE_BYTES = (Y_BOXES + X_BOXES) * BOX_BYTES;

  PixelWalk<Config::VOLUME> walk;
  FilterShape shape;

  template <class Stages>
  DEVICE void load(const TensorMap& x, const TensorMap& y, const Tiles& tiles, u32 tile, u32 first, u32 count,
                   u32 shared, Stages& ring) const {
    const u32 filter = tiles.first_filter(tile);
    u32 channels[X_BOXES], offsets[X_BOXES];
    UNROLLED (int i = 0; i < X_BOXES; ++i) {
      const u32 block = tiles.first_column_block(tile) + i;
      channels[i] = block / tiles.taps * 64, offsets[i] = shape.offsets(block % tiles.taps);
    }
    const Place stride = walk.locate(64);
    Place at = walk.locate(64 * first);
#pragma unroll 1
    for (u32 pixel = 64 * first; count > 0; --count, pixel += 64, at = walk.add(at, stride), ring.advance()) {
      const Place corner = walk.corner(at);
      const u32 full = ring.fill(STAGE_BYTES), stage = shared + ring.stage * STAGE_BYTES;
      if (ring.template loads<Tiles::Y_BLOCKS>()) {
        UNROLLED (int i = 0; i < Y_BOXES; ++i)
          load_box<Tiles::Y_BLOCKS>(stage + i * BOX_BYTES, y, full, filter + 64 * i, pixel);
      }
      if (!ring.template loads<Tiles::X_BLOCKS>()) continue;
      UNROLLED (int i = 0; i < X_BOXES; ++i)
        load_tap<Config>(stage + (Y_BOXES + i) * BOX_BYTES, x, full, channels[i], pixel, corner, offsets[i]);
    }
  }

  static DEVICE void multiply(float (&sums)[Tiles::ROW_BLOCKS][Tiles::COLUMNS / 2], u32 stage, int consumer,
                              bool accumulate) {
    const u64 a = describe_matrix(stage + consumer / Tiles::GRID_N * Tiles::ROW_BLOCKS * BOX_BYTES);
    const u64 b = describe_matrix(stage + (Y_BOXES + consumer % Tiles::GRID_N * (Tiles::COLUMNS / 64)) * BOX_BYTES);
    UNROLLED (int k = 0; k < 4; ++k)
      UNROLLED (int m = 0; m < Tiles::ROW_BLOCKS; ++m)
        wgmma<typename Config::T, true, true>(sums[m], advanced(a, m * BOX_BYTES + 16 * ROW_BYTES * k),
                                              advanced(b, 16 * ROW_BYTES * k), accumulate || k > 0);
  }
};

// With REUSE, the consumers read the same units of x, each from the first row of its own tap along W. As in
// igemm_sm90.cuh the lines then take in the padding between them, where dy reads as zero.
template <class Config>
struct TurnedSteps {
  using Tiles = WeightTiles<Config>;
  using Walk = PixelWalk<Config::VOLUME>;
  static constexpr int UNIT = Config::UNIT, REUSE = Config::REUSE, UNITS = Tiles::TILE_M / REUSE / UNIT;
  static constexpr int X_ROW = 2 * UNIT, Y_ROW = Tiles::TILE_N % 64 ? 64 : ROW_BYTES;
  static constexpr int UNIT_BYTES = Config::SOURCE_ROWS * X_ROW, Y_BYTES = Tiles::TILE_N * ROW_BYTES;
  static constexpr int STAGE_BYTES = Y_BYTES + UNITS * UNIT_BYTES;
  static_assert(Tiles::GRID_N == 1 && (REUSE == 1 || REUSE == Tiles::CONSUMERS), "see above");

  Walk walk;
  FilterShape shape;

  template <class Stages>
  DEVICE void load(const TensorMap& x, const TensorMap& y, const Tiles& tiles, u32 tile, u32 first, u32 count,
                   u32 shared, Stages& ring) const {
    const u32 filter = tiles.first_column(tile), taps = tiles.taps / REUSE;
    u32 units[UNITS];  // the offsets of each, and above them how many units of channels it lies after the first
    const u32 channel = tiles.first_unit(tile) / taps * UNIT, first_tap = tiles.first_unit(tile) % taps;
    UNROLLED (int i = 0; i < UNITS; ++i)
      units[i] = (first_tap + i) / taps << 24 | shape.offsets((first_tap + i) % taps * REUSE);
    const Place stride = walk.locate(64);
    Place at = walk.locate(64 * first);
#pragma unroll 1
    for (u32 pixel = 64 * first; count > 0; --count, pixel += 64, at = walk.add(at, stride), ring.advance()) {
      const Place corner = walk.corner(at);
      const u32 full = ring.fill(STAGE_BYTES), stage = shared + ring.stage * STAGE_BYTES;
      UNROLLED (int n = 0; n < Tiles::TILE_N; n += Y_ROW / 2) {
        if constexpr (Config::PADS_Y)
          Walk::load(stage + n * ROW_BYTES, y, full, filter + n, at, 0, 0, 0);
        else
          load_box(stage + n * ROW_BYTES, y, full, filter + n, pixel);
      }
      UNROLLED (int i = 0; i < UNITS; ++i)
        load_tap<Config>(stage + Y_BYTES + i * UNIT_BYTES, x, full, channel + (units[i] >> 24) * UNIT, pixel, corner,
                         units[i]);
    }
  }

  static DEVICE void multiply(float (&sums)[Tiles::ROW_BLOCKS][Tiles::COLUMNS / 2], u32 stage, int consumer,
                              bool accumulate) {
    constexpr int BLOCK_BYTES = 64 / UNIT * UNIT_BYTES;
    const u32 own = consumer * (REUSE > 1 ? Config::SPACING * X_ROW : Tiles::ROW_BLOCKS * BLOCK_BYTES);
    const u64 a = describe_matrix<X_ROW>(stage + Y_BYTES + own, 8 * X_ROW, UNIT_BYTES),
              b = describe_matrix<Y_ROW>(stage);
    UNROLLED (int k = 0; k < 4; ++k)
      UNROLLED (int m = 0; m < Tiles::ROW_BLOCKS; ++m)
        wgmma<typename Config::T, true, true>(sums[m], advanced(a, m * BLOCK_BYTES + 16 * X_ROW * k),
                                              advanced(b, 16 * Y_ROW * k), accumulate || k > 0);
  }
};

template <class Config>
using IgemmSm90Weights = WeightsSm90<Config, select<Config::UNIT != 0, TurnedSteps<Config>, UprightSteps<Config>>>;

}  // namespace convfind

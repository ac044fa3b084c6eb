// The implicit GEMM's backward-weights, for any filter. A step is 64 consecutive pixels of dy, and for each block of
// columns the pixels of x that its tap joins to them, which TMA gathers in im2col mode.
#pragma once

#include "conv/weights_sm90.cuh"

namespace convfind {

template <class Config>
struct Im2colSteps {
  using Tiles = WeightTiles<Config>;
  static constexpr int Y_BOXES = Tiles::TILE_M / 64, X_BOXES = Tiles::TILE_N / 64,
                       STAGE_BYTES = (Y_BOXES + X_BOXES) * BOX_BYTES;

  u32 height, width;  // of dy
  u32 filter_width;
  int lower_h, lower_w, stride_h, stride_w, dilation_h, dilation_w;

  template <class Stages>
  DEVICE void load(const TensorMap& x, const TensorMap& y, const Tiles& tiles, u32 tile, u32 first, u32 count,
                   u32 shared, Stages& ring) const {
    const u32 filter = tiles.first_filter(tile);
    u32 channels[X_BOXES], shifts[X_BOXES];
    UNROLLED (int i = 0; i < X_BOXES; ++i) {
      const u32 block = tiles.first_column_block(tile) + i, tap = block % tiles.taps;
      channels[i] = block / tiles.taps * 64;
      shifts[i] = tap / filter_width * dilation_h << 16 | tap % filter_width * dilation_w;
    }
    for (u32 pixel = 64 * first; count > 0; --count, pixel += 64, ring.advance()) {
      const u32 line = pixel / width;
      const int w = lower_w + pixel % width * stride_w, h = lower_h + line % height * stride_h, n = line / height;
      const u32 full = ring.fill(STAGE_BYTES), stage = shared + ring.stage * STAGE_BYTES;
      UNROLLED (int i = 0; i < Y_BOXES; ++i) load_box(stage + i * BOX_BYTES, y, full, filter + 64 * i, pixel);
      UNROLLED (int i = 0; i < X_BOXES; ++i) {
        const u32 to = stage + (Y_BOXES + i) * BOX_BYTES;
        if constexpr (Config::POINTWISE)
          load_box(to, x, full, channels[i], pixel);
        else
          load_im2col(to, x, full, channels[i], w, h, n, u16(shifts[i]), shifts[i] >> 16);
      }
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

template <class Config>
using IgemmSm90Weights = WeightsSm90<Config, Im2colSteps<Config>>;

}  // namespace convfind

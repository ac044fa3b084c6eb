// The form in which the thin kernels see a convolution; algorithms/cuda/thin_gather.py derives its constants.
//
// Each position of a *target* (y, or dx in backward-data) gathers a window of a *source* (x, or dy). For one filter
// row that is a matrix product: the window's columns and channels are its CHUNKS of 8 terms, and the target's channels
// its outputs. In strided backward-data a position stands for COL_PHASES neighbouring pixels, whose channels are all
// outputs. PACK narrow groups make one whose width is a multiple of 8. Both leave zeros in the matrix.
//
// A tile is IMAGES x BANDS x COLS positions, each BAND_ROWS target rows tall. They are numbered through and cut into
// strips of 16, so a strip wastes nothing on narrow images, and a warp uses each source row for all rows of the band.
#pragma once

#include "conv/thin_ring.cuh"

namespace convfind {

template <class Config>
struct Gather {
  using T = typename Config::T;
  static constexpr bool BACKWARD = Config::DIRECTION == BWD_DATA;
  static constexpr int R = Config::R, S = Config::S, DEPTH = Config::DEPTH, PHASES = Config::COL_PHASES;
  static constexpr int SOURCE_GROUP = BACKWARD ? Config::GROUP_K : Config::GROUP_C,
                       TARGET_GROUP = BACKWARD ? Config::GROUP_C : Config::GROUP_K;
  static constexpr int SOURCE_WIDTH = Config::PACK * SOURCE_GROUP, TARGET_WIDTH = Config::PACK * TARGET_GROUP;
  static constexpr int TARGET_CHANNELS = Config::GROUPS * TARGET_GROUP;
  static constexpr int CHUNKS = Config::FOLD ? DEPTH : Config::WINDOW * DEPTH;  // DEPTH chunks a pixel in one pass

  static constexpr int BAND_ROWS = Config::ROWS * Config::ROW_PHASES, BAND_STEP = Config::ROWS * Config::ROW_STRIDE;
  static constexpr int BAND_SPAN = Config::SOURCE_ROWS - (Config::BANDS - 1) * BAND_STEP;
  static constexpr int POSITIONS = Config::IMAGES * Config::BANDS * Config::COLS, STRIPS = ceil_div(POSITIONS, 16);

  struct SourceBox {
    static constexpr int CHANNELS = Config::GROUPS * SOURCE_GROUP, GROUP_WIDTH = SOURCE_WIDTH;
    static constexpr int CHUNKS = Config::BLOCK_GROUPS * DEPTH;
    static constexpr int IMAGES = Config::IMAGES, ROWS = Config::SOURCE_ROWS, COLS = Config::SOURCE_COLS;
    static constexpr int FOLD = Config::FOLD ? Config::WINDOW : 1, FOLD_STRIDE = Config::FOLD ? Config::COL_STRIDE : 1;
    static constexpr int STRIDE = Config::COL_STRIDE / FOLD_STRIDE;
    static constexpr int ROW_PITCH = Config::SOURCE_ROW_PITCH, IMAGE_PITCH = Config::SOURCE_IMAGE_PITCH,
                         RAW_PITCH = Config::SOURCE_RAW_PITCH, PIECE = Config::SOURCE_PIECE;
  };
  using Source = Tile<T, Loaders<Config>, SourceBox>;

  // The rows of a band's target and source that filter row `r` joins in the band's `step`, one of Config::ROWS.
  static DEVICE constexpr int target_row(int step, int r) {
    constexpr int STEP = Config::ROW_PHASES;
    return step * STEP + ((r * Config::ROW_DILATION - Config::ROW_OFFSET) % STEP + STEP) % STEP;
  }
  static DEVICE constexpr int source_row(int step, int r) {
    if (!BACKWARD) return step * Config::ROW_STRIDE + r * Config::ROW_DILATION;
    return (target_row(step, r) + Config::ROW_OFFSET - r * Config::ROW_DILATION) / Config::ROW_PHASES;
  }

  // The image, band and column of a position in its tile. Those that fill up the last strip repeat the last one.
  static DEVICE Corner locate(u32 position) {
    if constexpr (POSITIONS % 16) position = min(position, u32(POSITIONS - 1));
    const u32 line = position / Config::COLS, image = Config::IMAGES > 1 ? line / Config::BANDS : 0;
    return {int(image), int(line - image * Config::BANDS), int(position % Config::COLS)};
  }

  // Bytes from the source tile's start to a position's window, and from there to one of its chunks.
  static DEVICE u32 window_offset(Corner at) {
    return Source::offset(at.image, at.row * BAND_STEP, 0) + at.col * Source::PIXEL_PITCH;
  }
  static DEVICE constexpr u32 chunk_offset(u32 chunk) {
    return Source::offset(0, 0, chunk / DEPTH * Config::COL_DILATION) + chunk % DEPTH * 16;
  }

  static DEVICE Corner source_corner(Corner tile, int top, int left) {
    return {tile.image * Config::IMAGES, tile.row * Config::BANDS * BAND_STEP + top,
            tile.col * Config::COLS * Config::COL_STRIDE + left};
  }
  static DEVICE Corner target_corner(Corner tile) {
    return {tile.image * Config::IMAGES, tile.row * Config::BANDS * BAND_ROWS, tile.col * Config::COLS};
  }

  // The element of w at a `term` and an `output` of the matrix of packed `group`, `pass` and filter row `r`; or -1
  // where the matrix holds a zero.
  static DEVICE int weight_index(u32 group, u32 pass, u32 r, u32 term, u32 output) {
    constexpr u32 PIXEL = Config::FOLD ? SOURCE_WIDTH : DEPTH * 8;
    const u32 col = term / PIXEL, from = pass * PIXEL + term % PIXEL;
    const u32 phase = PHASES > 1 ? output / TARGET_WIDTH : 0, to = output - phase * TARGET_WIDTH;
    const u32 s = BACKWARD ? Config::COL_OFFSET / Config::COL_DILATION + phase - col * PHASES : col;
    const u32 member = to / TARGET_GROUP, real_group = group * Config::PACK + member;
    const bool real = (s < S) & (col < Config::WINDOW) & (phase < PHASES) & (member < Config::PACK) &
                      (real_group < Config::GROUPS) & (from / SOURCE_GROUP == member);
    const u32 k = BACKWARD ? from % SOURCE_GROUP : to % TARGET_GROUP;
    const u32 c = BACKWARD ? to % TARGET_GROUP : from % SOURCE_GROUP;
    return real ? (((real_group * Config::GROUP_K + k) * R + r) * S + s) * Config::GROUP_C + c : -1;
  }
};

}  // namespace convfind

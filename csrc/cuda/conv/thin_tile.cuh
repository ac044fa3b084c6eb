// Brings a box of a tensor into shared memory, in 16-byte chunks of 8 channels that ldmatrix can read.
#pragma once

#include "common/ptx.cuh"

namespace convfind {

template <class T>
struct Images {
  const T* data;
  int count, height, width;
};

struct Corner {
  int image, row, col;
};

// `Box` gives the tensor's CHANNELS and GROUP_WIDTH, the box's IMAGES, ROWS, COLS and CHUNKS, and its pitches in bytes.
// What lies outside the tensor reads as zero. Columns are sorted by their remainder modulo STRIDE, so that the pixels
// that a strided filter tap meets are neighbours in shared memory.
//
// With an even channel count, cp.async puts every piece in its place. Otherwise (RAW_PITCH > 0) it copies whole rows as
// they lie, and `repack` cuts them up. A column may then hold a run of FOLD pixels, each run FOLD_STRIDE pixels after
// the last: the 7 taps of 3 channels in a stem's filter row fill 21 of 24 places, where padded pixels would take 56.
//
// An NCHW tensor (PIECE > 0) is copied plane by plane, in pieces of PIECE pixels that are wholly inside or outside the
// image, into rows of RAW_PITCH bytes. `repack` transposes those.
template <class T, class Threads, class Box>
struct Tile {
  static constexpr int CHANNELS = Box::CHANNELS, IMAGES = Box::IMAGES, ROWS = Box::ROWS, COLS = Box::COLS;
  static constexpr int PIXEL_PITCH = (Box::CHUNKS | 1) * 16;  // odd, so that 8 pixels cover all banks
  static constexpr bool REPACKS = Box::RAW_PITCH > 0;
  static constexpr int BYTES = IMAGES * Box::IMAGE_PITCH;
  static constexpr int RAW_BYTES = IMAGES * ROWS * Box::RAW_PITCH, PLANE_PITCH = RAW_BYTES | 16;
  static constexpr int STAGE_BYTES = Box::PIECE ? 8 * Box::CHUNKS * PLANE_PITCH : REPACKS ? RAW_BYTES : BYTES;
  static constexpr int REPACKED_BYTES = REPACKS ? BYTES : 0;

  static DEVICE constexpr u32 offset(u32 image, u32 row, u32 col) {
    const u32 place = col % Box::STRIDE * ceil_div(COLS, Box::STRIDE) + col / Box::STRIDE;
    return image * Box::IMAGE_PITCH + row * Box::ROW_PITCH + place * PIXEL_PITCH;
  }

  // Starts the copies of the box at `corner` and `channel` into `stage`.
  static DEVICE void fetch(u8* stage, const Images<T>& from, Corner corner, int channel) {
    if constexpr (Box::PIECE > 0)
      fetch_planes(shared_address(stage), from, corner, channel);
    else if constexpr (REPACKS)
      fetch_rows(shared_address(stage), from, corner);
    else
      fetch_pieces(shared_address(stage), from, corner, channel);
  }

  static DEVICE void repack(u8* tile, const u8* stage, const Images<T>& from, Corner corner) {
    if constexpr (Box::PIECE > 0)
      transpose_planes(tile, shared_address(stage), corner);
    else
      cut_rows(tile, stage, from, corner);
  }

 private:
  static DEVICE void cut_rows(u8* tile, const u8* stage, const Images<T>& from, Corner corner) {
    constexpr int RUN = Box::FOLD * CHANNELS;
#pragma unroll 1
    for (u32 i = Threads::index(); i < IMAGES * ROWS * COLS; i += Threads::COUNT) {
      const u32 col = i % COLS, line = i / COLS, row = line % ROWS, image = IMAGES > 1 ? line / ROWS : 0;
      const u32 start = element(from, corner, image, row, 0) % 8 + col * Box::FOLD_STRIDE * CHANNELS;
      const u32* raw = reinterpret_cast<const u32*>(stage + line * Box::RAW_PITCH) + start / 2;
      u32 run[Box::CHUNKS * 4] = {};
      UNROLLED (int word = 0; word < ceil_div(RUN, 2); ++word)
        run[word] = __funnelshift_r(raw[word], raw[word + 1], start * 16);
      if constexpr (RUN % 2) run[RUN / 2] &= 0xffff;

      // Past either end of the row lies another row, not padding.
      const int first = corner.col + col * Box::FOLD_STRIDE;
      if (first < 0 || first + Box::FOLD > from.width) {
        UNROLLED (int e = 0; e < RUN; ++e)
          if (u32(first + e / CHANNELS) >= from.width) run[e / 2] &= e % 2 ? 0xffff : 0xffff0000;
      }
      uint4* to = reinterpret_cast<uint4*>(tile + offset(image, row, col));
      UNROLLED (int c = 0; c < Box::CHUNKS; ++c) to[c] = {run[4 * c], run[4 * c + 1], run[4 * c + 2], run[4 * c + 3]};
    }
  }

  // A warp takes 8 pixels of a row at a time, through all channels.
  static DEVICE void transpose_planes(u8* tile, u32 stage, Corner corner) {
    constexpr int UNITS = Box::RAW_PITCH / 16, CHUNKS = Box::CHUNKS, AT_ONCE = CHUNKS > 2 ? 4 : CHUNKS;
    const u32 lane = threadIdx.x % 32, shift = u32(corner.col) % Box::PIECE;
#pragma unroll 2
    for (u32 unit = Threads::index() / 32; unit < IMAGES * ROWS * UNITS; unit += Threads::COUNT / 32) {
      const u32 line = unit / UNITS, image = IMAGES > 1 ? line / ROWS : 0, col = unit % UNITS * 8 + lane / 4 - shift;
      u32* const to =
          reinterpret_cast<u32*>(tile + offset(image, line - image * ROWS, col < COLS ? col : 0)) + lane % 4;
      UNROLLED (int first = 0; first < CHUNKS; first += AT_ONCE) {
        u32 pairs[AT_ONCE];
        load_matrices<true>(pairs, stage + min(first * 8 + lane, u32(CHUNKS * 8 - 1)) * PLANE_PITCH + unit * 16);
        UNROLLED (int i = 0; i < AT_ONCE; ++i)
          if (first + i < CHUNKS && col < COLS) to[(first + i) * 4] = pairs[i];
      }
    }
  }

  // Wraps around for places before the tensor's start.
  static DEVICE u32 element(const Images<T>& from, Corner corner, u32 image, u32 row, u32 col) {
    return (((corner.image + image) * from.height + corner.row + row) * from.width + corner.col + col) * CHANNELS;
  }

  // A thread keeps its column and channels and walks down the rows, so a copy costs one test and one addition.
  static DEVICE void fetch_pieces(u32 stage, const Images<T>& from, Corner corner, int first_channel) {
    constexpr int BOTH = CHANNELS | Box::GROUP_WIDTH;
    constexpr int VECTOR = BOTH % 8 == 0 ? 8 : BOTH % 4 == 0 ? 4 : 2, PIECES = Box::CHUNKS * 8 / VECTOR;
    constexpr int LINE = IMAGES * COLS * PIECES, SHARES = LINE < Threads::COUNT ? Threads::COUNT / LINE : 1;
    static_assert(BOTH % 2 == 0, "cp.async copies at least 4 bytes");
#pragma unroll 1
    for (u32 i = Threads::index(); i < SHARES * LINE; i += Threads::COUNT) {
      const u32 piece = i % PIECES, col = i / PIECES % COLS, image = i / (PIECES * COLS) % IMAGES;
      const u32 share = SHARES > 1 ? i / LINE : 0, channel = first_channel + piece * VECTOR;
      const bool inside = corner.image + image < from.count && corner.col + col < from.width && channel < CHANNELS;
      const u32 height = inside ? from.height : 0, to = stage + offset(image, share, col) + piece * VECTOR * 2;
      const u32 first = element(from, corner, image, share, col) + channel;
      UNROLLED (int row = 0; row < ROWS; row += SHARES)
        if (row + SHARES <= ROWS || row + share < ROWS)
          copy_async<VECTOR * 2>(to + row * Box::ROW_PITCH, from.data + (first + u32(row * CHANNELS) * from.width),
                                 corner.row + share + row < height);
    }
  }

  // A thread keeps its pixels and walks through the channels.
  static DEVICE void fetch_planes(u32 stage, const Images<T>& from, Corner corner, int first_channel) {
    constexpr int PIECE = Box::PIECE, MOST = Box::RAW_PITCH / (2 * PIECE), NEEDED = ceil_div(COLS + PIECE - 1, PIECE);
    constexpr int PIECES = NEEDED < MOST ? NEEDED : MOST, PLANE = IMAGES * ROWS * PIECES, DEPTH = Box::CHUNKS * 8;
    constexpr int SHARES = PLANE * 8 <= 3 * Threads::COUNT ? 8 : PLANE * 4 <= 3 * Threads::COUNT ? 4 : 2;
    const u32 plane = from.height * from.width;
#pragma unroll 1
    for (u32 i = Threads::index(); i < SHARES * PLANE; i += Threads::COUNT) {
      const u32 piece = i % PIECES, line = i % PLANE / PIECES, own = IMAGES > 1 ? line / ROWS : 0, share = i / PLANE;
      const u32 image = corner.image + own, row = corner.row + line - own * ROWS;
      const u32 col = (corner.col & -PIECE) + piece * PIECE, channel = first_channel + share;
      const int channels = image < from.count && row < from.height && col < from.width ? CHANNELS - channel : 0;
      const u32 to = stage + share * PLANE_PITCH + line * Box::RAW_PITCH + piece * PIECE * 2;
      const u32 first = (image * CHANNELS + channel) * plane + row * from.width + col;
#pragma unroll 8
      for (int c = 0; c < DEPTH; c += SHARES)
        copy_async<PIECE * 2>(to + c * PLANE_PITCH, from.data + (first + c * plane), c < channels);
    }
  }

  // Copies the aligned 16-byte units that cover each row.
  static DEVICE void fetch_rows(u32 stage, const Images<T>& from, Corner corner) {
    constexpr int UNITS = Box::RAW_PITCH / 16;
    const u32 end = from.count * from.height * from.width * CHANNELS;
#pragma unroll 1
    for (u32 i = Threads::index(); i < IMAGES * ROWS * UNITS; i += Threads::COUNT) {
      const u32 row = i / UNITS % ROWS, image = IMAGES > 1 ? i / (UNITS * ROWS) : 0;
      const u32 first = element(from, corner, image, row, 0) / 8 * 8 + i % UNITS * 8;
      copy_async<16>(stage + i * 16, from.data + first,
                     corner.image + image < from.count && corner.row + row < from.height && first < end);
    }
  }
};

}  // namespace convfind

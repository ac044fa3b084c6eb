// The planes of depthwise_toeplitz.cuh in shared memory, and their way there and back.
//
// A unit is 8 columns of one row and channel: 16 bytes, one row of an ldmatrix fragment. A fragment's 8 lines lie an
// odd number of units apart, so they fall in different banks. Padding takes no room: lanes whose line is outside the
// tile are pointed at spare units. In NCHW each warp moves its own planes; in channels-last the block moves 16-byte
// pieces of pixels, and stmatrix and ldmatrix transpose them.
#pragma once

#include "conv/depthwise_common.cuh"

namespace convfind::depthwise {

// Shared memory starts with 128 bytes of zeros, and 128 that take the stores nobody reads.
constexpr int ZEROS_AT = 0, WASTE_AT = 128, SPARE_BYTES = 256;

DEVICE void clear_spare() {
  if (threadIdx.x < 32) reinterpret_cast<u32*>(shared_memory() + ZEROS_AT)[threadIdx.x] = 0;
  __syncthreads();
}

DEVICE float sum_over_warp(float value) {
  UNROLLED (int bit = 16; bit; bit /= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

template <class Config>
DEVICE void sync_lines() {
  if constexpr (Config::CHANNELS_LAST)
    __syncthreads();
  else
    __syncwarp();
}

// A block's channels, and the corner of its tile of the output.
template <class Config>
struct Place {
  int channel, warp, plane, tile, row, column;  // `plane` is the first of the warp's own

  DEVICE Place() : warp(threadIdx.x / 32), plane(warp * Config::WARP_CHANNELS) {
    constexpr u32 BLOCKS = ceil_div(Config::C, Config::BLOCK_CHANNELS),
                  ACROSS = ceil_div(Config::OUT_WIDTH, 8 * Config::OUT_UNITS);
    channel = blockIdx.x % BLOCKS * Config::BLOCK_CHANNELS, tile = blockIdx.x / BLOCKS;
    row = Config::OUT_ROWS < Config::OUT_HEIGHT ? tile / ACROSS * Config::OUT_ROWS : 0;
    column = tile % ACROSS * 8 * Config::OUT_UNITS;
  }
};

// For each channel, IMAGES tiles of `Rows` x `Units` from an image of `Height` x `Width`, from byte `Start` on.
template <class Config, int Start, int Height, int Width, int Rows, int Units, int RunLength, int UnitLanes = 8>
struct Lines {
  using T = typename Config::T;
  static constexpr bool CHANNELS_LAST = Config::CHANNELS_LAST;
  static constexpr int C = Config::C, CHANNELS = Config::BLOCK_CHANNELS, DEPTH = Config::DEPTH, IMAGES = Config::IMAGES;

  // Distances in units. Lines are an odd distance apart: by the pitch if DEPTH is odd, else by one spare unit.
  static constexpr int PER_IMAGE = 8 / IMAGES, PITCH = Units | DEPTH % 2, SKEW = 1 - DEPTH % 2,
                       LINE = DEPTH * PITCH + SKEW;
  static DEVICE constexpr int congruent(int least, int residue) { return least + (residue - least % 8 + 8) % 8; }
  static constexpr int IMAGE = congruent(Rows * PITCH + Rows / DEPTH * SKEW, (PER_IMAGE * LINE) % 8);
  static constexpr int PLANE = congruent(IMAGES * IMAGE + 3, 4), END = Start + 16 * CHANNELS * PLANE;

  // A piece is a lane's `RunLength` columns in NCHW, and 8 pixels x 8 channels in channels-last. The pieces of one turn
  // form a box of columns, rows and images, so that every turn's addresses are a constant away from the first's.
  static constexpr int OCTETS = CHANNELS_LAST ? CHANNELS / 8 : 1, PIECE_COLUMNS = CHANNELS_LAST ? 8 : RunLength;
  static constexpr int SLOTS = 32 / Config::WARP_CHANNELS, PER_ROW = 8 * Units / PIECE_COLUMNS;
  static constexpr int BOX_PIECES = PER_ROW < SLOTS ? PER_ROW : SLOTS, ROW_SLOTS = SLOTS / BOX_PIECES;
  static constexpr int BOX_ROWS = Rows < ROW_SLOTS ? Rows : ROW_SLOTS, IMAGE_SLOTS = ROW_SLOTS / BOX_ROWS;
  static constexpr int BOX_IMAGES = IMAGES < IMAGE_SLOTS ? IMAGES : IMAGE_SLOTS;
  static constexpr int ACROSS = ceil_div(PER_ROW, BOX_PIECES), DOWN = ceil_div(Rows, BOX_ROWS);
  static constexpr int TURNS = ACROSS * DOWN * ceil_div(IMAGES, BOX_IMAGES);
  using Piece = Run<T, PIECE_COLUMNS>;

  struct Position {
    int image, row, column;
  };
  static DEVICE constexpr Position of_turn(int turn) {
    return {turn / ACROSS / DOWN * BOX_IMAGES, turn / ACROSS % DOWN * BOX_ROWS,
            turn % ACROSS * BOX_PIECES * PIECE_COLUMNS};
  }
  // Slots beyond the box get a row that no tile has.
  static DEVICE Position of_slot(u32 slot) {
    const u32 line = slot / BOX_PIECES, image = BOX_IMAGES > 1 ? line / BOX_ROWS : 0;
    const bool used = BOX_PIECES * BOX_ROWS * BOX_IMAGES == SLOTS || line < BOX_ROWS * BOX_IMAGES;
    return {int(image), used ? int(line - image * BOX_ROWS) : Rows, int(slot % BOX_PIECES * PIECE_COLUMNS)};
  }
  static DEVICE bool in_tile(Position slot, Position turn) {
    return slot.row < Rows - turn.row && (turn.image + BOX_IMAGES <= IMAGES || slot.image < IMAGES - turn.image) &&
           (turn.column + BOX_PIECES * PIECE_COLUMNS <= 8 * Units || slot.column < 8 * Units - turn.column);
  }
  static DEVICE constexpr u32 index_of(u32 n, u32 c, u32 h, u32 w) {
    return CHANNELS_LAST ? ((n * Height + h) * Width + w) * C + c : ((n * C + c) * Height + h) * Width + w;
  }
  static DEVICE u32 byte_of(u32 channel, u32 unit) {
    return Start + 16 * (channel * PLANE + channel / 8 * (4 / OCTETS) + unit);
  }
  static DEVICE u32 address(u32 byte) { return shared_address(shared_memory()) + byte; }

  int images, top, left;
  int first_line;          // the row on which this lane's line of a fragment starts
  u32 first_fragment;      // and its address
  Position loaded, named;  // the piece that this lane loads, and the one whose place in shared memory it names
  u32 first_index, first_byte;
  int lane_column;

  DEVICE Lines(const Place<Config>& place, int images, int top, int left) : images(images), top(top), left(left) {
    const u32 lane = threadIdx.x % 32, line = lane % 8;
    first_line = line % PER_IMAGE * DEPTH;
    first_fragment =
        address(byte_of(place.plane, line / PER_IMAGE * IMAGE + line % PER_IMAGE * LINE + lane / UnitLanes % 2));

    // In channels-last a warp moves four pieces: lane i loads pixel i / 4 of piece i % 4, and names one channel's unit.
    const u32 to_load = 4 * place.warp + lane % 4, to_name = 4 * place.warp + lane % 8 / 2;
    loaded = of_slot(CHANNELS_LAST ? to_load / OCTETS : lane), named = of_slot(CHANNELS_LAST ? to_name / OCTETS : lane);
    const int channel = place.channel + (CHANNELS_LAST ? to_load % OCTETS * 8 : place.warp);
    lane_column = C % CHANNELS && channel >= C ? Width : left + loaded.column + (CHANNELS_LAST ? lane / 4 : 0);
    first_index = index_of(loaded.image, channel, top + loaded.row, lane_column);
    const u32 plane = CHANNELS_LAST ? to_name % OCTETS * 8 + lane / 8 * 2 + lane % 2 : place.warp;
    first_byte = byte_of(plane, named.image * IMAGE + named.row * PITCH) + 2 * named.column;
  }

  // Fragments: one row of each line, in one of the warp's planes. The first `UnitLanes` lanes name one unit, and the
  // following ones the next.

  static DEVICE constexpr bool any_line_holds(int row) { return row < Rows && row + (PER_IMAGE - 1) * DEPTH >= 0; }

  DEVICE u32 fragment(int plane, int row, int unit, u32 spare) const {
    const u32 at = first_fragment + 16 * (plane * PLANE + row * PITCH + floor_div(row, DEPTH) * SKEW + unit);
    const bool row_inside = (row >= 0 && row + (PER_IMAGE - 1) * DEPTH < Rows) || u32(first_line + row) < Rows;
    const bool unit_inside = u32(unit) < Units - 1 || u32(unit + threadIdx.x / UnitLanes % 2) < Units;
    return row_inside && unit_inside ? at : address(spare) | at % 128;
  }
  DEVICE u32 source(int plane, int row, int unit) const { return fragment(plane, row, unit, ZEROS_AT); }
  DEVICE u32 target(int plane, int row, int unit) const { return fragment(plane, row, unit, WASTE_AT); }

  DEVICE bool is_real(int first_image, int line, int row, int column) const {
    row += line % PER_IMAGE * DEPTH;
    return first_image + line / PER_IMAGE < images && row < min(Rows, Height - top) && column < 8 * Units &&
           u32(left + column) < Width;
  }

  // Pieces

  DEVICE bool in_tensor(int turn, int first_image) const {
    const Position at = of_turn(turn);
    return in_tile(loaded, at) && loaded.image + first_image < images - at.image &&
           u32(top + loaded.row + at.row) < Height && u32(lane_column + at.column) < Width;
  }
  template <class Element>
  DEVICE Element* in_global(Element* tensor, int turn, int first_image) const {
    const Position at = of_turn(turn);
    return tensor + int(first_index + index_of(first_image, 0, 0, 0)) + index_of(at.image, 0, at.row, at.column);
  }
  DEVICE u32 in_shared(int turn, u32 spare) const {
    const Position at = of_turn(turn);
    const u32 unit = at.image * IMAGE + at.row * PITCH + u32(named.row + at.row) / DEPTH * SKEW;
    return in_tile(named, at) ? first_byte + 16 * unit + 2 * at.column : spare;
  }

  // Reads the turns from `first` on, with zeros for padding.
  template <int Count>
  DEVICE void fetch(Piece (&pieces)[Count], const T* tensor, int first_image, int first = 0) const {
    UNROLLED (int turn = first; turn < min(TURNS, first + Count); ++turn) {
      pieces[turn - first] = {};
      if (!in_tensor(turn, first_image)) continue;
      if constexpr (CHANNELS_LAST)
        load_once(pieces[turn - first].parts, in_global(tensor, turn, first_image));
      else
        pieces[turn - first] = Piece::at(in_global(tensor, turn, first_image));
    }
  }

  template <int Count>
  DEVICE void stage(const Piece (&pieces)[Count], int first = 0) const {
    UNROLLED (int turn = first; turn < min(TURNS, first + Count); ++turn) {
      if constexpr (CHANNELS_LAST)
        store_matrices<true>(address(in_shared(turn, WASTE_AT)), pieces[turn - first].parts);
      else
        pieces[turn - first].store(reinterpret_cast<T*>(shared_memory() + in_shared(turn, WASTE_AT)));
    }
  }

  // For what is not fetched ahead, in batches that need few registers.
  DEVICE void fetch_and_stage(const T* tensor, int first_image) const {
    constexpr int BATCH = ceil_div(TURNS, ceil_div(TURNS, 56 / PIECE_COLUMNS));
    UNROLLED (int first = 0; first < TURNS; first += BATCH) {
      Piece pieces[BATCH];
      fetch(pieces, tensor, first_image, first);
      stage(pieces, first);
    }
  }

  DEVICE void flush(T* tensor, int first_image) const {
    UNROLLED (int turn = 0; turn < TURNS; ++turn) {
      Piece piece;
      if constexpr (CHANNELS_LAST)
        load_matrices<true>(piece.parts, address(in_shared(turn, ZEROS_AT)));
      else
        piece = Piece::at(reinterpret_cast<const T*>(shared_memory() + in_shared(turn, ZEROS_AT)));
      if (in_tensor(turn, first_image)) piece.store(in_global(tensor, turn, first_image));
    }
  }
};

// Where the next tiles wait while the current ones are multiplied.
enum Waiting { IN_GLOBAL, IN_REGISTERS, IN_SHARED };

// Brings tiles into `Lines` one request ahead. In shared memory each thread has slots of its own, from byte `Start` on.
template <class Config, class Lines, int Start>
struct Prefetch {
  using T = typename Config::T;
  using Piece = typename Lines::Piece;
  static constexpr int WAITING = Config::WAITING, TURNS = Lines::TURNS;
  static constexpr int END = Start + (WAITING == IN_SHARED ? TURNS * Config::THREADS * 16 : 0);

  const Lines& lines;
  const T* tensor;
  Piece held[TURNS];

  static DEVICE T* slot(int turn) {
    return reinterpret_cast<T*>(shared_memory() + Start) + 8 * (turn * Config::THREADS + threadIdx.x);
  }

  DEVICE void request(int first_image) {
    if constexpr (WAITING == IN_REGISTERS) lines.fetch(held, tensor, first_image);
    if constexpr (WAITING == IN_SHARED) {
      UNROLLED (int turn = 0; turn < TURNS; ++turn)
        copy_run<8>(slot(turn), lines.in_global(tensor, turn, first_image), lines.in_tensor(turn, first_image));
      commit_copies();
    }
  }

  DEVICE void deliver(int first_image) const {
    if constexpr (WAITING == IN_GLOBAL) lines.fetch_and_stage(tensor, first_image);
    if constexpr (WAITING == IN_REGISTERS) lines.stage(held);
    if constexpr (WAITING == IN_SHARED) {
      await_copies<0>();
      UNROLLED (int first = 0; first < TURNS; first += 4) {
        Piece pieces[4];
        UNROLLED (int turn = first; turn < min(TURNS, first + 4); ++turn) pieces[turn - first] = Piece::at(slot(turn));
        lines.stage(pieces, first);
      }
    }
  }
};

template <class Config>
using InputLines =
    Lines<Config, SPARE_BYTES, Config::IN_HEIGHT, Config::IN_WIDTH, Config::IN_ROWS, Config::IN_UNITS, Config::IN_RUN>;
template <class Config>
using OutputLines = Lines<Config, InputLines<Config>::END, Config::OUT_HEIGHT, Config::OUT_WIDTH, Config::OUT_ROWS,
                          Config::OUT_UNITS, Config::OUT_RUN, Config::DIRECTION == BWD_WEIGHTS ? 16 : 8>;

}  // namespace convfind::depthwise

// Depthwise convolution of volumes, in the three directions and both layouts.
//
// A thread keeps a tile of ROWS x COLUMNS outputs of one plane in registers. For each depth tap it streams the rows
// under the tile through registers, straight from global memory, and uses each value for every tap that meets it.
// Lanes run along the innermost axis and then along depth, so that L1 serves the planes that neighbours share. The
// width and channel count are constants, which makes every address of a plane an immediate offset.
//
// In backward-weights the tile holds dy, a block serves one depth tap, and its threads each sum over many tiles.
#pragma once

#include "conv/depthwise_common.cuh"

namespace convfind {

template <class Config>
struct DepthwiseVolume {
  using T = typename Config::T;
  static constexpr bool BACKWARD = Config::DIRECTION == BWD_DATA, WEIGHTS = Config::DIRECTION == BWD_WEIGHTS,
                        CHANNELS_LAST = Config::CHANNELS_LAST;
  static constexpr int R = Config::R, S = Config::S, TAPS = Config::DEPTH_TAPS * R * S;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, MULTIPLIER = Config::MULTIPLIER;
  // A block is OWNERS runs of VECTOR channels by MEMBERS tiles.
  static constexpr int VECTOR = Config::VECTOR, OWNERS = Config::OWNERS, MEMBERS = Config::MEMBERS;

  // The source is the image that the filter slides over, dy in backward-data and else x. Tiles lie in the target.
  struct Params {
    const T *source, *other;
    void* out;
    int source_depth, source_height, target_depth, target_height, depth_stride, depth_padding, depth_dilation;
    int tiles, tiles_per_part, parts;
    EpilogueParams epilogue;
  };

  template <int Channels, int Width, int RunColumns>
  struct Image {
    static constexpr int CHANNELS = Channels, WIDTH = Width, RUN = RunColumns;
    static constexpr i64 PIXEL = CHANNELS_LAST ? Channels : 1, ROW = PIXEL * Width;
    using Values = depthwise::Run<T, RUN * VECTOR>;

    static DEVICE i64 index(int depth, int height, int n, int c, int d, int h, int w) {
      const i64 plane = (CHANNELS_LAST ? n : i64(n) * Channels + c) * depth + d;
      return (plane * height + h) * ROW + w * PIXEL + (CHANNELS_LAST ? c : 0);
    }
    static DEVICE Values read(const T* corner, int row, int column, bool real) {
      return real ? Values::at(corner + (row * ROW + column * PIXEL)) : Values{};
    }
  };
  using Source = Image<Config::SOURCE_CHANNELS, Config::SOURCE_WIDTH, Config::SOURCE_RUN>;
  using Target = Image<Config::TARGET_CHANNELS, Config::TARGET_WIDTH, Config::TARGET_RUN>;
  static_assert(!CHANNELS_LAST || Source::RUN * Target::RUN == 1, "runs lie along channels or columns, not both");

  template <int Size, int Taps, int Stride, int Padding, int Dilation>
  struct Axis {
    static_assert(!BACKWARD || Size % Stride == 0, "every tile must start on the same phase of the stride");
    // How far the source moves from tile to tile, and the places in it that a tile reads.
    static constexpr int STEP = BACKWARD ? Size / Stride : Size * Stride, REACH = (Taps - 1) * Dilation;
    static constexpr int FIRST = BACKWARD ? depthwise::floor_div(Padding - REACH, Stride) : -Padding,
                         LAST = BACKWARD ? (Size - 1 + Padding) / Stride : (Size - 1) * Stride + REACH - Padding;

    // The place in the tile that a tap joins to a place in the source, or -1.
    static DEVICE constexpr int target(int source, int tap) {
      const int shift = tap * Dilation - Padding;
      const int at = BACKWARD ? source * Stride + shift : (source - shift) % Stride ? -1 : (source - shift) / Stride;
      return at < Size ? at : -1;
    }
  };
  using Down = Axis<ROWS, R, Config::STRIDE_H, Config::PADDING_H, Config::DILATION_H>;
  using Across = Axis<COLUMNS, S, Config::STRIDE_W, Config::PADDING_W, Config::DILATION_W>;

  struct Tile {
    int n, d, down, across;

    DEVICE Tile(const Params& p, u32 number) {
      const auto take = [&](u32 count) {
        const u32 digit = number % count;
        number /= count;
        return digit;
      };
      constexpr int TILES_ACROSS = ceil_div(Target::WIDTH, COLUMNS);
      if constexpr (CHANNELS_LAST)
        d = take(p.target_depth), across = take(TILES_ACROSS);
      else
        across = take(TILES_ACROSS), d = take(p.target_depth);
      down = take(ceil_div(p.target_height, ROWS));
      n = number;
    }

    DEVICE i64 index(const Params& p, int channel) const {
      return Target::index(p.target_depth, p.target_height, n, channel, d, down * ROWS, across * COLUMNS);
    }
    DEVICE bool holds(const Params& p, int row, int column) const {
      return down * ROWS + row < p.target_height &&
             (Target::WIDTH % COLUMNS == 0 || across * COLUMNS + column < Target::WIDTH);
    }
  };

  // Calls visit(value, row, column, tap, lane of the vector) for every product of one source plane with the tile.
  template <class Visit>
  static DEVICE void slide(const Params& p, const Tile& tile, int channel, int plane, const Visit& visit) {
    constexpr int RUN = Source::RUN, FIRST = depthwise::floor_div(Across::FIRST, RUN) * RUN;
    const int top = tile.down * Down::STEP, left = tile.across * Across::STEP;
    const u32 height = u32(plane) < p.source_depth ? p.source_height : 0;
    const T* corner = p.source + Source::index(p.source_depth, p.source_height, tile.n, channel, plane, top, left);
    UNROLLED (int h = Down::FIRST; h <= Down::LAST; ++h) {
      UNROLLED (int w = FIRST; w <= Across::LAST; w += RUN) {
        const auto values = Source::read(corner, h, w, (u32(top + h) < height) & (u32(left + w) < Source::WIDTH));
        UNROLLED (int i = 0; i < RUN * VECTOR; ++i) {
          const float value = values[i];
          UNROLLED (int r = 0; r < R; ++r) {
            if (Down::target(h, r) < 0) continue;
            UNROLLED (int s = 0; s < S; ++s) {
              const int column = Across::target(w + i / VECTOR, s);
              if (column >= 0) visit(value, Down::target(h, r), column, r * S + s, i % VECTOR);
            }
          }
        }
      }
    }
  }

  static DEVICE void filter(const Params& p, int first_channel, int part) {
    // The block's filters, as [copy][tap][channel]. Backward-data sums over a channel's copies.
    constexpr int COPIES = BACKWARD ? MULTIPLIER : 1, TERMS = COPIES * TAPS, PITCH = OWNERS * VECTOR + 2;
    T* filters = reinterpret_cast<T*>(shared_memory());
    const T* w = p.other + i64(first_channel) * TERMS;
    const u32 count = min(OWNERS * VECTOR, Target::CHANNELS - first_channel) * TERMS;
    constexpr int THREADS = OWNERS * MEMBERS,
                  IN_FLIGHT = VECTOR * TERMS < 16 * MEMBERS ? ceil_div(VECTOR * TERMS, MEMBERS) : 16;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
      T held[IN_FLIGHT];
      UNROLLED (int k = 0; k < IN_FLIGHT; ++k) held[k] = w[min(first + k * THREADS, count - 1)];
      UNROLLED (int k = 0; k < IN_FLIGHT; ++k)
        if (const u32 i = first + k * THREADS; i < count) filters[i % TERMS * PITCH + i / TERMS] = held[k];
    }
    __syncthreads();

    const int owned = threadIdx.x % OWNERS * VECTOR, channel = first_channel + owned;
    const int number = part * MEMBERS + threadIdx.x / OWNERS;
    if (channel >= Target::CHANNELS || number >= p.tiles) return;
    const Tile tile(p, number);
    float sums[ROWS][COLUMNS * VECTOR] = {};
#pragma unroll 1
    for (u32 slice = 0; slice < COPIES * Config::DEPTH_TAPS; ++slice) {
      const int shift = int(slice % Config::DEPTH_TAPS) * p.depth_dilation - p.depth_padding;
      int plane = BACKWARD ? tile.d - shift : tile.d * p.depth_stride + shift;
      if (BACKWARD && p.depth_stride > 1) {
        if (plane % p.depth_stride) continue;
        plane /= p.depth_stride;
      }
      float taps[R * S][VECTOR];
      UNROLLED (int tap = 0; tap < R * S; ++tap) {
        const auto values = depthwise::Run<T, VECTOR>::at(filters + (slice * R * S + tap) * PITCH + owned);
        UNROLLED (int v = 0; v < VECTOR; ++v) taps[tap][v] = values[v];
      }
      const int from = BACKWARD ? channel * MULTIPLIER + slice / Config::DEPTH_TAPS : channel / MULTIPLIER;
      slide(p, tile, from, plane, [&](float value, int row, int column, int tap, int v) {
        sums[row][column * VECTOR + v] += value * taps[tap][v];
      });
    }
    store(p, tile, channel, sums);
  }

  static DEVICE void store(const Params& p, const Tile& tile, int channel, float (&sums)[ROWS][COLUMNS * VECTOR]) {
    using Finish = Epilogue<Config>;
    typename Finish::Channel affine[VECTOR];
    UNROLLED (int v = 0; v < VECTOR; ++v) affine[v] = Finish::channel(p.epilogue, channel + v);
    const i64 corner = tile.index(p, channel);
    UNROLLED (int row = 0; row < ROWS; ++row) {
      UNROLLED (int column = 0; column < COLUMNS; column += Target::RUN) {
        if (!tile.holds(p, row, column)) continue;
        const T* residual = static_cast<const T*>(p.epilogue.residual) + corner;
        const auto added = Target::read(residual, row, column, Finish::HAS_RESIDUAL);
        float* values = sums[row] + column * VECTOR;
        UNROLLED (int i = 0; i < Target::RUN * VECTOR; ++i)
          values[i] = Finish::apply(p.epilogue, values[i], affine[i % VECTOR], added[i]);
        T* out = static_cast<T*>(p.out) + corner;
        Target::Values::rounding(values).store(out + (row * Target::ROW + column * Target::PIXEL));
      }
    }
  }

  static DEVICE void correlate(const Params& p, int first_channel, int part, int depth_tap) {
    const int channel = first_channel + threadIdx.x % OWNERS * VECTOR;
    const int end = channel < Target::CHANNELS ? min(p.tiles, (part + 1) * p.tiles_per_part) : 0;
    float sums[R * S * VECTOR] = {};
#pragma unroll 1
    for (int number = part * p.tiles_per_part + threadIdx.x / OWNERS; number < end; number += MEMBERS) {
      const Tile tile(p, number);
      const T* corner = p.other + tile.index(p, channel);
      float dy[ROWS][COLUMNS * VECTOR];
      UNROLLED (int row = 0; row < ROWS; ++row) {
        UNROLLED (int column = 0; column < COLUMNS; column += Target::RUN) {
          const auto values = Target::read(corner, row, column, tile.holds(p, row, column));
          UNROLLED (int i = 0; i < Target::RUN * VECTOR; ++i) dy[row][column * VECTOR + i] = values[i];
        }
      }
      const int plane = tile.d * p.depth_stride + depth_tap * p.depth_dilation - p.depth_padding;
      slide(p, tile, channel / MULTIPLIER, plane, [&](float value, int row, int column, int tap, int v) {
        sums[tap * VECTOR + v] += value * dy[row][column * VECTOR + v];
      });
    }
    float* partials = static_cast<float*>(p.out) + i64(part) * Target::CHANNELS * TAPS + depth_tap * R * S;
    depthwise::sum_over_members<OWNERS * MEMBERS, OWNERS, MEMBERS, 1, OWNERS>(
        sums, [&](int owner, int index, float total) {
          const int k = first_channel + owner * VECTOR + index % VECTOR;
          if (k < Target::CHANNELS) partials[i64(k) * TAPS + index / VECTOR] = total;
        });
  }

  static DEVICE void run(const Params& p) {
    constexpr u32 SLICES = WEIGHTS ? Config::DEPTH_TAPS : 1,
                  CHANNEL_BLOCKS = ceil_div(Target::CHANNELS, OWNERS * VECTOR);
    const u32 block = blockIdx.x / SLICES;
    const int first_channel = (CHANNELS_LAST ? block % CHANNEL_BLOCKS : block / p.parts) * OWNERS * VECTOR,
              part = CHANNELS_LAST ? block / CHANNEL_BLOCKS : block % p.parts;
    release_next_kernel();
    await_previous_kernel();
    if constexpr (WEIGHTS)
      correlate(p, first_channel, part, blockIdx.x % SLICES);
    else
      filter(p, first_channel, part);
  }
};

}  // namespace convfind

// Backward-weights on contiguous tensors: filters x channels x pixels, for one tap and one share of the pixels a block.
// Both operands already run along the sum, so a step is 128 bytes of each row, and ldmatrix serves TF32 and 16 bits
// alike. passes/reduce.cuh adds up the shares.
#pragma once

#include "conv/igemm_planar_ring.cuh"

namespace convfind {

template <class Config>
struct IgemmPlanarWeights {
  using T = typename Config::T;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, DEPTH = 128 / sizeof(T), PITCH = 128 + 16;
  static constexpr int WARPS_N = Config::WARPS_N, THREADS = 32 * Config::WARPS_M * WARPS_N;
  static constexpr int M_TILES = ROWS / Config::WARPS_M / 16, N_TILES = COLUMNS / WARPS_N / 8,
                       STAGE_BYTES = (ROWS + COLUMNS) * PITCH;
  static_assert(Config::SHARED_BYTES >= Config::STAGES * STAGE_BYTES, "the plan gives too little shared memory");

  struct Axis {
    int x, y, filter, stride, padding, dilation;
  };
  struct Params {
    const T *x, *y;
    float* partials;  // [share][group][filter][tap][padded channel]
    u32 pixels, filters, channels, padded_channels, row_tiles, column_tiles,
        taps;  // filters and channels are of one group
    u32 x_plane, y_plane, steps;
    Axis axes[3];
  };

  // Starts the copies of `Count` rows, of which `left` exist. The others repeat the last: their sums are dropped.
  template <int Count, int Vector>
  static DEVICE void fetch_rows(u32 to, const T* first, u32 plane, u32 left, bool real) {
    constexpr int PER_ROW = DEPTH / Vector, ROW_STEP = THREADS / PER_ROW;
    UNROLLED (int i = 0; i < Count; i += ROW_STEP) {
      const u32 row = i + threadIdx.x / PER_ROW;
      if (Count % ROW_STEP != 0 && row >= Count) continue;
      copy_async<Vector * sizeof(T)>(to + row * PITCH + threadIdx.x % PER_ROW * Vector * sizeof(T),
                                     first + (Config::CHANNEL_TAIL ? min(row, left - 1) : row) * plane, real);
    }
  }

  static DEVICE void run(const Params& p) {
    const u32 tap = blockIdx.x % p.taps, tile = blockIdx.x / p.taps, group = blockIdx.y;
    const u32 channel = tile % p.column_tiles * COLUMNS, filter = tile / p.column_tiles % p.row_tiles * ROWS,
              share = tile / p.column_tiles / p.row_tiles;
    int shifts[3];
    for (int a = 2, rest = tap; a >= 0; rest /= p.axes[a--].filter)
      shifts[a] = rest % p.axes[a].filter * p.axes[a].dilation - p.axes[a].padding;

    u32 first_pixel = share * p.steps * DEPTH;
    const int steps = min(p.steps, ceil_div<u32>(p.pixels - first_pixel, DEPTH));
    const auto fetch = [&](u32 stage) {
      const u32 of_y = first_pixel + threadIdx.x * Config::Y_VECTOR % DEPTH;
      const T* y = p.y + (((of_y / p.y_plane * gridDim.y + group) * p.filters + filter) * p.y_plane + of_y % p.y_plane);
      fetch_rows<ROWS, Config::Y_VECTOR>(stage, y, p.y_plane, p.filters - filter, of_y < p.pixels);

      u32 rest = first_pixel + threadIdx.x * Config::X_VECTOR % DEPTH, offset = 0, stride = 1;
      bool inside = rest < p.pixels;
      UNROLLED (int a = 2; a >= Config::FIRST_AXIS; --a) {
        const Axis& axis = p.axes[a];
        const u32 position = rest % axis.y * axis.stride + shifts[a];
        inside &= position < u32(axis.x);
        offset += position * stride;
        stride *= axis.x, rest /= axis.y;
      }
      const T* x = p.x + (((rest * gridDim.y + group) * p.channels + channel) * p.x_plane + offset);
      fetch_rows<COLUMNS, Config::X_VECTOR>(stage + ROWS * PITCH, x, p.x_plane, p.channels - channel, inside);
      first_pixel += DEPTH;
    };

    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 own_row = warp / WARPS_N * M_TILES * 16, own_column = warp % WARPS_N * N_TILES * 8;
    float sums[M_TILES][N_TILES][4] = {};
    await_previous_kernel();
    run_ring<Config::STAGES, STAGE_BYTES>(steps, fetch, [&](const u8* stage) {
      const u32 y = shared_address(stage) + (own_row + lane % 16) * PITCH + lane / 16 * 16;
      const u32 x = shared_address(stage) + (ROWS + own_column + lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
      UNROLLED (int slice = 0; slice < 4; ++slice) {
        u32 a[4], b[N_TILES / 2][4];
        UNROLLED (int n = 0; n < N_TILES / 2; ++n) load_operands(b[n], x + 16 * n * PITCH + 32 * slice);
        UNROLLED (int m = 0; m < M_TILES; ++m) {
          load_operands(a, y + 16 * m * PITCH + 32 * slice);
          UNROLLED (int n = 0; n < N_TILES; ++n)
            mma<T>(sums[m][n], a[0], a[1], a[2], a[3], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    });
    release_next_kernel();

    UNROLLED (int i = 0; i < 2 * M_TILES; ++i) {
      const u32 k = filter + own_row + 8 * i + lane / 4, c = channel + own_column + lane % 4 * 2;
      float* line =
          p.partials + ((u64(share * gridDim.y + group) * p.filters + k) * p.taps + tap) * p.padded_channels + c;
      UNROLLED (int n = 0; n < N_TILES; ++n)
        if (k < p.filters && c + 8 * n < p.channels)
          *reinterpret_cast<float2*>(line + 8 * n) = {sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]};
    }
  }

  static DEVICE void load_operands(u32 (&words)[4], u32 row) {
    load_matrices(words, row);
    UNROLLED (int i = 0; i < 4; ++i) words[i] = as_operand<T>(words[i]);
  }
};

}  // namespace convfind

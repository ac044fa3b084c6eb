// Forward and backward-data on contiguous (NCHW, NCDHW) tensors with no layout copy, on mma.sync in TF32 or 16 bits:
// output channels x pixels x (source channels x taps), with pixels counted through the whole batch.
//
// A step is one tap of DEPTH source channels. Each thread gathers the same few pixels from every channel, so it tests
// for padding once a step; taps are the inner loop, so that L1 serves all but the first. `PackPlanarFilter` has put the
// filter into fragment order, a step after another. The result passes through shared memory, to leave along pixels.
// A block has one phase of strided backward-data.
#pragma once

#include "common/epilogue.cuh"
#include "conv/igemm_planar_ring.cuh"

namespace convfind {

template <class Config>
struct PlanarShape {
  using T = typename Config::T;
  static constexpr int PER_WORD = 4 / sizeof(T), SLICE = 8 * PER_WORD;  // a slice is the depth of one mma
  static constexpr int ROWS = Config::ROWS, SLICES = Config::SLICES, DEPTH = SLICES * SLICE;
  static constexpr int FRAGMENTS = SLICES * ROWS / 16 * 32;  // of 16 bytes, in a step: [slice][16 rows][lane]
};

template <class Config>
struct PackPlanarFilter : PlanarShape<Config> {
  using Shape = PlanarShape<Config>;
  using T = typename Config::T;

  struct Params {
    const T* w;
    uint4* packed;  // [group][row tile][chunk][tap][fragment]
    u32 count, rows, channels, taps, row_tiles, chunks;
    u32 group_stride, row_stride, channel_stride, tap_stride;
  };

  static DEVICE void run(const Params& p) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, fragment = index % Shape::FRAGMENTS,
              step = index / Shape::FRAGMENTS;
    const u32 row =
        step / p.chunks % p.row_tiles * Shape::ROWS + fragment / 32 % (Shape::ROWS / 16) * 16 + fragment % 32 / 4;
    const u32 channel =
        step % p.chunks * Shape::DEPTH + fragment / (2 * Shape::ROWS) * Shape::SLICE + fragment % 4 * Shape::PER_WORD;
    const T* w = p.w + step / p.chunks / p.row_tiles * p.group_stride;
    release_next_kernel();
    await_previous_kernel();
    if (index >= p.count) return;
    for (u32 tap = 0; tap < p.taps; ++tap) {
      u32 words[4];
      UNROLLED (int i = 0; i < 4; ++i) {
        const auto at = [&](int next) {
          const u32 r = row + i % 2 * 8, c = channel + i / 2 * 4 * Shape::PER_WORD + next;
          return r < p.rows && c < p.channels ? widen(w[r * p.row_stride + c * p.channel_stride + tap * p.tap_stride])
                                              : 0.f;
        };
        if constexpr (sizeof(T) == 4)
          words[i] = round_to_tf32(__float_as_uint(at(0)));
        else
          words[i] = pack<T>(at(0), at(1));
      }
      p.packed[(u64(step) * p.taps + tap) * Shape::FRAGMENTS + fragment] = {words[0], words[1], words[2], words[3]};
    }
  }
};

template <class Config>
struct IgemmPlanar {
  using Shape = PlanarShape<Config>;
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  static constexpr bool TF32 = sizeof(T) == 4;
  static constexpr int ROWS = Shape::ROWS, PIXELS = Config::COLUMNS, DEPTH = Shape::DEPTH;
  static constexpr int WARPS_N = Config::WARPS_N, THREADS = 32 * Config::WARPS_M * WARPS_N;
  static constexpr int M_TILES = ROWS / Config::WARPS_M / 16, N_TILES = PIXELS / WARPS_N / 8;
  static_assert(N_TILES % 4 == 0 && PIXELS <= THREADS,
                "a warp takes 32 pixels at a time, and a thread keeps its pixels");

  // Shared memory. The paddings keep fragment accesses off each other's banks.
  static constexpr int PITCH = PIXELS * sizeof(T) + 16, FILTER_BYTES = 16 * Shape::FRAGMENTS,
                       STAGE_BYTES = FILTER_BYTES + DEPTH * PITCH;
  static constexpr int OUT_PITCH = PIXELS + (TF32 ? 16 : 8), AFFINE_AT = 4 * ROWS * OUT_PITCH;
  static_assert(Config::SHARED_BYTES >= Config::STAGES * STAGE_BYTES && Config::SHARED_BYTES >= AFFINE_AT + 8 * ROWS,
                "the plan gives too little shared memory");

  // The taps of one phase along one axis are `first_tap + i * tap_step`, at `first_offset + i * offset_step`.
  struct Phase {
    int first_tap, taps, first_offset;
  };
  struct Axis {
    int grid, source, output, filter;  // extents; the grid's is that of one phase
    int source_step, phases, tap_step, offset_step;
    Phase phase[8];
  };
  struct Params {
    const T* source;
    const uint4* packed;
    T* out;
    u32 pixels, rows, channels, row_tiles, chunks;  // rows and channels are of one group
    u32 source_plane, output_plane;
    Axis axes[3];
    EpilogueParams epilogue;
  };

  struct Pixel {
    u32 image;
    int at[3];
    DEVICE Pixel(const Params& p, u32 pixel) {
      UNROLLED (int a = 2; a >= 0; --a) at[a] = pixel % p.axes[a].grid, pixel /= p.axes[a].grid;
      image = pixel;
    }
  };

  static DEVICE void run(const Params& p) {
    const u32 row_tile = blockIdx.x % p.row_tiles, group = blockIdx.y;
    u32 rest = blockIdx.x / p.row_tiles;
    int phases[3];
    UNROLLED (int a = 2; a >= 0; --a) phases[a] = rest % p.axes[a].phases, rest /= p.axes[a].phases;
    float sums[M_TILES][N_TILES][4] = {};
    await_previous_kernel();
    accumulate(p, sums, group, row_tile, phases, rest * PIXELS);
    release_next_kernel();
    __syncthreads();
    stage(sums);
    const u32 first_channel = group * p.rows + row_tile * ROWS, rows = min(u32(ROWS), p.rows - row_tile * ROWS);
    if constexpr (Fused::HAS_AFFINE) {
      for (u32 row = threadIdx.x; row < rows; row += THREADS)
        affines()[row] = Fused::channel(p.epilogue, first_channel + row);
    }
    __syncthreads();
    store(p, first_channel, rows, phases, rest * PIXELS);
  }

  static DEVICE Affine<float>* affines() { return reinterpret_cast<Affine<float>*>(shared_memory() + AFFINE_AT); }

  static DEVICE void accumulate(const Params& p, float (&sums)[M_TILES][N_TILES][4], u32 group, u32 row_tile,
                                const int (&phases)[3], u32 first_pixel) {
    constexpr int VECTOR = Config::SOURCE_VECTOR, PER_ROW = PIXELS / VECTOR, ROW_STEP = THREADS / PER_ROW;
    const u32 column = threadIdx.x % PER_ROW * VECTOR, first_row = threadIdx.x / PER_ROW;
    const Pixel pixel(p, first_pixel + column);
    const u32 taps = p.axes[0].filter * p.axes[1].filter * p.axes[2].filter;
    const T* planes = p.source + ((pixel.image * gridDim.y + group) * p.channels + first_row) * p.source_plane;
    const uint4* packed =
        p.packed + u64(group * p.row_tiles + row_tile) * p.chunks * taps * Shape::FRAGMENTS + threadIdx.x;
    int steps = p.chunks, origin[3], counters[3] = {};
    UNROLLED (int a = 0; a < 3; ++a) {
      steps *= p.axes[a].phase[phases[a]].taps;
      origin[a] = pixel.at[a] * p.axes[a].source_step + p.axes[a].phase[phases[a]].first_offset;
    }

    u32 chunk = 0;
    const auto fetch = [&](u32 stage) {
      bool inside = first_pixel + column < p.pixels;
      u32 tap = 0, offset = 0;
      UNROLLED (int a = Config::FIRST_AXIS; a < 3; ++a) {
        const Axis& axis = p.axes[a];
        const u32 position = origin[a] + counters[a] * axis.offset_step;
        inside &= position < u32(axis.source);
        offset = offset * axis.source + position;
        tap = tap * axis.filter + axis.phase[phases[a]].first_tap + counters[a] * axis.tap_step;
      }
      const uint4* filter = packed + (chunk * taps + tap) * Shape::FRAGMENTS;
      UNROLLED (int i = 0; i < Shape::FRAGMENTS; i += THREADS)
        if (Shape::FRAGMENTS % THREADS == 0 || i + threadIdx.x < Shape::FRAGMENTS)
          copy_async<16>(stage + 16 * (i + threadIdx.x), filter + i);
      const T* source = planes + (chunk * DEPTH * p.source_plane + offset);
      UNROLLED (int row = 0; row < DEPTH; row += ROW_STEP) {
        if (DEPTH % ROW_STEP != 0 && row + first_row >= DEPTH) continue;
        const bool real = inside && (!Config::CHANNEL_TAIL || chunk * DEPTH + first_row + row < p.channels);
        copy_async<VECTOR * sizeof(T)>(stage + FILTER_BYTES + (first_row + row) * PITCH + column * sizeof(T),
                                       source + row * p.source_plane, real);
      }

      bool carry = true;
      UNROLLED (int a = 2; a >= Config::FIRST_AXIS; --a) {
        counters[a] += carry;
        carry = counters[a] == p.axes[a].phase[phases[a]].taps;
        if (carry) counters[a] = 0;
      }
      chunk += carry;
    };
    run_ring<Config::STAGES, STAGE_BYTES>(steps, fetch, [&](const u8* stage) { multiply(sums, stage); });
  }

  // In TF32, column g of the j-th of four mma tiles is pixel 16 (g % 2) + 4 (g / 2) + j, so that one load serves all
  // four.
  static DEVICE void multiply(float (&sums)[M_TILES][N_TILES][4], const u8* stage) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint4* filter = reinterpret_cast<const uint4*>(stage) + warp / WARPS_N * M_TILES * 32 + lane;
    const u8* source = stage + FILTER_BYTES + warp % WARPS_N * N_TILES * 8 * sizeof(T);
    UNROLLED (int slice = 0; slice < Shape::SLICES; ++slice) {
      u32 b[N_TILES][2];
      const u8* rows = source + slice * Shape::SLICE * PITCH;
      UNROLLED (int n = 0; n < N_TILES; n += 4)
        UNROLLED (int half = 0; half < 2; ++half) {
          u32 words[4];
          if constexpr (TF32) {
            const uint4 v = *reinterpret_cast<const uint4*>(rows + (4 * half + lane % 4) * PITCH + 32 * n +
                                                            lane / 4 % 2 * 64 + lane / 8 * 16);
            words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
          } else {
            load_matrices<true>(words, shared_address(rows) + (8 * half + lane % 8) * PITCH + 16 * (n + lane / 8));
          }
          UNROLLED (int j = 0; j < 4; ++j) b[n + j][half] = as_operand<T>(words[j]);
        }
      UNROLLED (int m = 0; m < M_TILES; ++m) {
        const uint4 a = filter[(slice * (ROWS / 16) + m) * 32];
        UNROLLED (int n = 0; n < N_TILES; ++n) mma<T>(sums[m][n], a.x, a.y, a.z, a.w, b[n][0], b[n][1]);
      }
    }
  }

  static DEVICE void stage(const float (&sums)[M_TILES][N_TILES][4]) {
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float* corner = reinterpret_cast<float*>(shared_memory()) + (warp / WARPS_N * M_TILES * 16 + g) * OUT_PITCH +
                    warp % WARPS_N * N_TILES * 8;
    UNROLLED (int m = 0; m < M_TILES; ++m)
      UNROLLED (int n = 0; n < N_TILES; n += 4)
        UNROLLED (int i = 0; i < 4; ++i) {
          const auto& s = sums[m];
          float* line = corner + (16 * m + i / 2 * 8) * OUT_PITCH + 8 * n;
          if constexpr (TF32) {
            *reinterpret_cast<float4*>(line + i % 2 * 16 + 4 * t) = {s[n][i], s[n + 1][i], s[n + 2][i], s[n + 3][i]};
          } else {
            UNROLLED (int j = i % 2; j < 4; j += 2)
              *reinterpret_cast<float2*>(line + 8 * j + 2 * t) = {s[n + j][i / 2 * 2], s[n + j][i / 2 * 2 + 1]};
          }
        }
  }

  static DEVICE void store(const Params& p, u32 first_channel, u32 rows, const int (&phases)[3], u32 first_pixel) {
    constexpr int VECTOR = Config::OUTPUT_VECTOR, PER_ROW = PIXELS / VECTOR;
    using Vector = Packet<T, VECTOR>;
    const u32 column = threadIdx.x % PER_ROW * VECTOR;
    const Pixel pixel(p, first_pixel + column);
    u32 offset = 0;
    UNROLLED (int a = 0; a < 3; ++a) {
      const int position = pixel.at[a] * p.axes[a].phases + phases[a];
      if (position >= p.axes[a].output) return;
      offset = offset * p.axes[a].output + position;
    }
    if (first_pixel + column >= p.pixels) return;
    offset += (pixel.image * gridDim.y * p.rows + first_channel) * p.output_plane;
#pragma unroll 8
    for (u32 row = threadIdx.x / PER_ROW; row < rows; row += THREADS / PER_ROW) {
      const auto sums =
          *reinterpret_cast<const Packet<float, VECTOR>*>(shared_memory() + 4 * (row * OUT_PITCH + column));
      const u32 at = offset + row * p.output_plane;
      const Affine<float> affine = Fused::HAS_AFFINE ? affines()[row] : Affine<float>{};
      Vector values = {};
      if constexpr (Fused::HAS_RESIDUAL)
        values = *reinterpret_cast<const Vector*>(static_cast<const T*>(p.epilogue.residual) + at);
      UNROLLED (int i = 0; i < VECTOR; ++i)
        values.values[i] = narrow<T>(Fused::apply(p.epilogue, sums.values[i], affine, widen(values.values[i])));
      *reinterpret_cast<Vector*>(p.out + at) = values;
    }
  }
};

}  // namespace convfind

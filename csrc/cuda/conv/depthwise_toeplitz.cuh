// Depthwise convolution with a large filter and stride 1, on tensor cores (mma.sync), in either layout.
//
// A warp owns a channel or two of one tile and loops over the batch, IMAGES at a time, with the next ones on their
// way. Along a row, a filter row is a banded Toeplitz matrix: the A operand, which turns 16 input columns into
// 16 output columns. The B operand holds 8 lines, rows that lie DEPTH apart or in different images. So the fragment at
// row i serves output row j with filter row i - j for every j below DEPTH, and is loaded once. Fragments that hold
// only padding are skipped.
#pragma once

#include "conv/depthwise_lines.cuh"

namespace convfind::depthwise {

// Staged input column u meets output column q at tap u - q + SHIFT, and staged row i meets row j at tap i - j + TOP.
template <class Config>
struct Band {
  // How many units to the right of an output unit its inputs lie.
  static constexpr int NEAREST = floor_div(-Config::SHIFT, 8), FARTHEST = floor_div(Config::S + 6 - Config::SHIFT, 8);
  static constexpr int UNITS = FARTHEST - NEAREST + 1;
};

// Forward, and backward-data, which mirrors the filter.
template <class Config>
struct Toeplitz {
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  using In = InputLines<Config>;
  using Out = OutputLines<Config>;
  using Next = Prefetch<Config, In, Out::END>;
  static constexpr int R = Config::R, S = Config::S, DEPTH = Config::DEPTH, PLANES = Config::WARP_CHANNELS;
  static constexpr int NEAREST = Band<Config>::NEAREST, FARTHEST = Band<Config>::FARTHEST;
  // A row of the table holds taps (s, s + 1) for s from -1 to S - 1, then zeros.
  static constexpr int TABLE_PITCH = S + 2;
  // A small band stays in registers, which needs the loops over columns unrolled.
  // The counts are exact, because the compiler for sm_100 and later makes every copy that a count allows.
  static constexpr int UNROLL = Config::RESIDENT ? ceil_div(Config::OUT_UNITS, 2) : 1,
                       UNROLL_BAND = Config::RESIDENT ? ceil_div(Band<Config>::UNITS + 1, 2) : 1;

  struct Params {
    const T *in, *w;
    T* out;
    int images;
    EpilogueParams epilogue;
  };

  static DEVICE void build_table(u32* table, const T* filter) {
    const auto tap = [&](int r, int s) -> u32 {
      return u32(s) < S ? filter[Config::DIRECTION == FWD ? r * S + s : R * S - 1 - r * S - s].bits : 0;
    };
    float zero = 0;
#pragma unroll 16
    for (int i = threadIdx.x % 32; i < R * TABLE_PITCH; i += 32) {
      table[i] = tap(i / TABLE_PITCH, i % TABLE_PITCH - 1) | tap(i / TABLE_PITCH, i % TABLE_PITCH) << 16;
      zero += 0 * unpack<T>(table[i]).x;
    }
    // A tap that is not finite must reach even the outputs for which it falls on skipped padding.
    if (sum_over_warp(zero) != 0)
      for (int i = threadIdx.x % 32; i < R * TABLE_PITCH; i += 32) table[i] = ~0u;
    __syncwarp();
  }

  // One channel's filter, as the 8 x 8 blocks that join an output unit to the input `apart` units right of it.
  struct Filter {
    const u32* table;
    u32 resident[R][Band<Config>::UNITS];

    DEVICE u32 look_up(int r, int apart) const {
      const u32 column = 8 * apart + threadIdx.x % 4 * 2 - threadIdx.x % 32 / 4 + Config::SHIFT + 1;
      return table[r * TABLE_PITCH + min(column, u32(S + 1))];
    }
    DEVICE void load(const u32* built) {
      table = built;
      if constexpr (Config::RESIDENT) {
        UNROLLED (int r = 0; r < R; ++r)
          UNROLLED (int d = NEAREST; d <= FARTHEST; ++d) resident[r][d - NEAREST] = look_up(r, d);
      }
    }
    DEVICE u32 block(int r, int apart) const {
      if constexpr (Config::RESIDENT) return apart < NEAREST || apart > FARTHEST ? 0 : resident[r][apart - NEAREST];
      return look_up(r, apart);
    }
  };

  // The sums for output units `unit` and `unit + 1`.
  static DEVICE void accumulate(float (&sums)[DEPTH][4], const Filter& filter, const In& in, int plane, int unit) {
    const int last = min(min(unit + 1, Config::OUT_UNITS - 1) + FARTHEST, Config::IN_UNITS - 1);
#pragma unroll UNROLL_BAND
    for (int source = max(0, unit + NEAREST); source <= last; source += 2) {
      const int apart = source - unit;
      u32 fragments[DEPTH + R - 1][2];
      UNROLLED (int r = 0; r < R; ++r) {
        const u32 left = filter.block(r, apart - 1), middle = filter.block(r, apart),
                  right = filter.block(r, apart + 1);
        UNROLLED (int j = 0; j < DEPTH; ++j) {
          if (!In::any_line_holds(j + r - Config::TOP)) continue;
          if (r == 0 || j == DEPTH - 1) load_matrices(fragments[j + r], in.source(plane, j + r - Config::TOP, source));
          mma<T>(sums[j], middle, left, right, middle, fragments[j + r][0], fragments[j + r][1]);
        }
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Place<Config> place;
    const In in(place, p.images, place.row + Config::TILE_TOP, place.column + Config::IN_LEFT);
    const Out out(place, p.images, place.row, place.column + Config::OUT_LEFT);
    Next next = {in, p.in};
    next.request(blockIdx.y * Config::IMAGES);

    Filter filters[PLANES];
    typename Fused::Channel affine[PLANES];
    UNROLLED (int plane = 0; plane < PLANES; ++plane) {
      const int channel = min(place.channel + place.plane + plane, Config::C - 1);
      u32* table = reinterpret_cast<u32*>(shared_memory() + Next::END) + (place.plane + plane) * R * TABLE_PITCH;
      build_table(table, p.w + channel * R * S);
      filters[plane].load(table);
      affine[plane] = Fused::channel(p.epilogue, channel);
    }
    Welford<float> moments[PLANES] = {};
    clear_spare();

#pragma unroll 1
    for (int image = blockIdx.y * Config::IMAGES; image < p.images; image += gridDim.y * Config::IMAGES) {
      next.deliver(image);
      if constexpr (Fused::HAS_RESIDUAL) out.fetch_and_stage(static_cast<const T*>(p.epilogue.residual), image);
      sync_lines<Config>();
      next.request(image + gridDim.y * Config::IMAGES);
      UNROLLED (int plane = 0; plane < PLANES; ++plane) {
#pragma unroll UNROLL
        for (int unit = 0; unit < Config::OUT_UNITS; unit += 2) {
          float sums[DEPTH][4] = {};
          accumulate(sums, filters[plane], in, plane, unit);
          UNROLLED (int j = 0; j < DEPTH; ++j) finish(p, out, sums[j], affine[plane], plane, j, unit);
          if constexpr (Fused::HAS_STATISTICS) {
            const u32 line = threadIdx.x % 4 * 2, column = 8 * unit + threadIdx.x % 32 / 4;
            moments[plane].template add<4 * DEPTH>(
                [&](int i, int) { return sums[i / 4][i % 4]; },
                [&](int i) { return out.is_real(image, line + i % 2, i / 4, column + i % 4 / 2 * 8); });
          }
        }
      }
      sync_lines<Config>();
      out.flush(p.out, image);
    }

    release_next_kernel();
    await_copies<0>();
    if constexpr (Fused::HAS_STATISTICS) {
      auto* const part =
          static_cast<Welford<float>*>(p.epilogue.statistics) + i64(place.tile * gridDim.y + blockIdx.y) * Config::C;
      UNROLLED (int plane = 0; plane < PLANES; ++plane) {
        merge_lanes<1, 32>(moments[plane]);
        const int channel = place.channel + place.plane + plane;
        if (threadIdx.x % 32 == 0 && channel < Config::C) part[channel] = moments[plane];
      }
    }
  }

  // sums[2 i + k] belongs to column lane / 4 of unit `unit + i`, in line 2 (lane % 4) + k.
  // The results are also left there.
  static DEVICE void finish(const Params& p, const Out& out, float (&sums)[4], typename Fused::Channel affine,
                            int plane, int row, int unit) {
    u32 pairs[2] = {};
    if constexpr (Fused::HAS_RESIDUAL) load_matrices<true>(pairs, out.source(plane, row, unit));
    UNROLLED (int i = 0; i < 2; ++i) {
      const float2 residual = unpack<T>(pairs[i]);
      pairs[i] = pack<T>(Fused::apply(p.epilogue, sums[2 * i], affine, residual.x),
                         Fused::apply(p.epilogue, sums[2 * i + 1], affine, residual.y));
      sums[2 * i] = unpack<T>(pairs[i]).x, sums[2 * i + 1] = unpack<T>(pairs[i]).y;
    }
    store_matrices<true>(out.target(plane, row, unit), pairs);
  }
};

// Backward-weights. Lines are the reduction: a unit of dy, at two neighbouring rows, times a unit of x gives the
// products of all their columns for two filter rows. All units and images add into the same accumulators, whose
// diagonals are the taps. A block takes PAIRS such pairs of filter rows.
template <class Config>
struct ToeplitzWeights {
  using T = typename Config::T;
  using In = InputLines<Config>;
  using Out = OutputLines<Config>;
  static constexpr int R = Config::R, S = Config::S, DEPTH = Config::DEPTH, PAIRS = Config::PAIRS;
  static constexpr int NEAREST = Band<Config>::NEAREST, UNITS = Band<Config>::UNITS, PASSES = ceil_div(R, 2 * PAIRS);
  using Sums = float[PAIRS][UNITS][4];
  using NextX = Prefetch<Config, In, Out::END>;
  using NextDy = Prefetch<Config, Out, NextX::END>;

  struct Params {
    const T *x, *dy;
    float* partials;
    int images;
  };

  static DEVICE void accumulate(Sums& sums, const In& in, const Out& out, int plane, int first_row) {
#pragma unroll 1
    for (int unit = 0; unit < Config::OUT_UNITS; unit += 2) {
      u32 gradient[DEPTH + 1][4];  // rows j and j - 1 of this unit, then of the next
      UNROLLED (int j = 0; j <= DEPTH; ++j) {
        const u32 zeros = Out::address(ZEROS_AT);
        const u32 lower = j < DEPTH ? out.source(plane, j, unit) : zeros,
                  upper = j ? out.source(plane, j - 1, unit) : zeros;
        load_matrices<true>(gradient[j], threadIdx.x / 8 % 2 ? upper : lower);
      }
      UNROLLED (int d = 0; d < UNITS; ++d) {
        const int source = unit + NEAREST + d;
        if (source < -1 || source >= Config::IN_UNITS) continue;
        UNROLLED (int i = 0; i < DEPTH + min(R, 2 * PAIRS) - 1; ++i) {
          if (PASSES == 1 && !In::any_line_holds(i - Config::TOP)) continue;
          u32 x[2];
          load_matrices<true>(x, in.source(plane, first_row + i - Config::TOP, source));
          UNROLLED (int pair = 0; pair < PAIRS; ++pair) {
            const int j = i - 2 * pair;
            if (j < 0 || j > DEPTH || (j == DEPTH && 2 * pair + 1 == R)) continue;
            mma<T>(sums[pair][d], gradient[j][0], gradient[j][1], gradient[j][2], gradient[j][3], x[0], x[1]);
          }
        }
      }
    }
  }

  static DEVICE void run(const Params& p) {
    const Place<Config> place;
    const In in(place, p.images, place.row + Config::TILE_TOP, place.column + Config::IN_LEFT);
    const Out out(place, p.images, place.row, place.column + Config::OUT_LEFT);
    const int first_row = blockIdx.y % PASSES * 2 * PAIRS, slice = blockIdx.y / PASSES, slices = gridDim.y / PASSES;
    NextX x = {in, p.x};
    NextDy dy = {out, p.dy};
    const auto request = [&](int image) { x.request(image), dy.request(image); };
    request(slice * Config::IMAGES);
    release_next_kernel();
    clear_spare();

    Sums sums[Config::WARP_CHANNELS] = {};
#pragma unroll 1
    for (int image = slice * Config::IMAGES; image < p.images; image += slices * Config::IMAGES) {
      x.deliver(image), dy.deliver(image);
      sync_lines<Config>();
      request(image + slices * Config::IMAGES);
      UNROLLED (int plane = 0; plane < Config::WARP_CHANNELS; ++plane)
        accumulate(sums[plane], in, out, plane, first_row);
      sync_lines<Config>();
    }

    await_copies<0>();
    __syncthreads();
    float* part = p.partials + i64(place.tile * slices + slice) * Config::C * R * S;
    UNROLLED (int plane = 0; plane < Config::WARP_CHANNELS; ++plane) {
      const int channel = place.channel + place.plane + plane;
      if (channel < Config::C) write_taps(sums[plane], part + channel * R * S, first_row);
    }
  }

  // Lane s adds the diagonal of tap s, from a table [column of dy][column of x] in shared memory.
  static DEVICE void write_taps(const Sums& sums, float* filter, int first_row) {
    const int lane = threadIdx.x % 32;
    float* products = reinterpret_cast<float*>(shared_memory()) + threadIdx.x / 32 * 64 * UNITS;
    float zero = 0;
    UNROLLED (int i = 0; i < PAIRS * UNITS; ++i) zero += zero_times<4>(sums[i / UNITS][i % UNITS]);
    zero = sum_over_warp(zero);
    UNROLLED (int r = 0; r < min(R, 2 * PAIRS); ++r) {
      UNROLLED (int d = 0; d < UNITS; ++d) {
        const float* pair = sums[r / 2][d] + r % 2 * 2;
        reinterpret_cast<float2*>(products)[(lane / 4 * UNITS + d) * 4 + lane % 4] = {pair[0], pair[1]};
      }
      __syncwarp();
      if (lane < S && first_row + r < R) {
        float total = zero;
        UNROLLED (int q = 0; q < 8; ++q) total += products[q * 8 * UNITS + q + lane - Config::SHIFT - 8 * NEAREST];
        filter[(first_row + r) * S + lane] = total;
      }
      __syncwarp();
    }
  }
};

}  // namespace convfind::depthwise

namespace convfind {

template <class Config>
using DepthwiseToeplitz =
    select<Config::DIRECTION == BWD_WEIGHTS, depthwise::ToeplitzWeights<Config>, depthwise::Toeplitz<Config>>;

}  // namespace convfind

// Training BatchNorm after a 1x1 convolution that widens C channels to K, without ever storing the wide y = x W^T.
//
// y is linear in x, so all that BatchNorm needs from it follows from small matrices. With m rows, x's mean u and
// covariance V, and g the gradient behind the activation:
//   forward   mean = W u,  P = W V,  variance_k = P_k . W_k.  The convolution's epilogue then normalises.
//   backward  S = g^T (x - u),  sum g (y - mean) = S_k . W_k,  which gives each channel's slope as in channel.cuh;
//             dW = scale S + m slope P,  dx = g (scale W) + x M + offset,  with M = W^T slope W.
// A ResNet block's last convolution thus moves about 30 bytes for each 50 that the plain passes move.
//
//   Moments          one streaming pass on tensor cores: x^T x, or g^T x while it masks and writes g
//   Project          mean, variance and P, and the running statistics
//   WeightGradient   dW, dgamma, dbeta, the slopes and scale W
//   Mixing           M and the offset
#pragma once

#include "common/prologue.cuh"
#include "passes/channel.cuh"
#include "passes/walk.cuh"

namespace convfind {

// Writes partial[part][K][C + 2]: left^T x over the part's rows, then left's column sums, then zero.
// With GRAM, left is x less its first row, which stands in for x too: a large mean then costs no accuracy.
// It may then have a prologue, in which case `x` and `left` are raw.
// A block owns SLICE channels of left, a warp 16 at a time, and streams tiles of ROWS rows through a ring.
template <class Config>
struct Moments {
  using T = typename Config::T;
  using V = Vector<T, 8>;
  static constexpr int C = Config::C, K = Config::K, SLICE = Config::SLICE, ROWS = Config::ROWS,
                       STAGES = Config::STAGES;
  static constexpr bool GRAM = Config::GRAM, MASKS = Config::ACTIVATION != IDENTITY;
  static constexpr int WIDE = ceil_div(C, 16) * 16, WARPS = PASS_THREADS / 32, STRIPS = ceil_div(SLICE / 16, WARPS);
  // Sixteen spare bytes a row keep ldmatrix free of bank conflicts.
  static constexpr int LEFT_PITCH = 2 * SLICE + 16, X_PITCH = 2 * WIDE + 16;
  static constexpr int OUT_AT = ROWS * LEFT_PITCH, X_AT = GRAM ? 0 : (1 + MASKS) * OUT_AT,
                       STAGE = X_AT + ROWS * X_PITCH;
  static_assert(is_same<T, bf16> && SLICE % 16 == 0 && ROWS % 16 == 0 && (!GRAM || SLICE == WIDE), "unsupported shape");

  struct Params {
    const T *x, *left, *out;
    T* g;
    float* partial;
    float a, b;
    int rows, parts;
    PrologueParams prologue;
  };

  // Calls body(i, row, channel) for this thread's vectors in a tile that is `Width` channels wide.
  template <int Width, class Body>
  static DEVICE void for_vectors(const Body& body) {
    constexpr int PER_ROW = Width / 8, COUNT = ROWS * PER_ROW;
    UNROLLED (int i = 0; i < ceil_div(COUNT, PASS_THREADS); ++i) {
      const u32 index = threadIdx.x + i * PASS_THREADS;
      if (COUNT % PASS_THREADS == 0 || index < COUNT) body(i, int(index / PER_ROW), int(index % PER_ROW * 8));
    }
  }

  static DEVICE void run(const Params& p) {
    constexpr int SLICES = ceil_div(K, SLICE);
    const int part = blockIdx.x / SLICES, first_channel = blockIdx.x % SLICES * SLICE;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tiles = ceil_div(p.rows, ROWS);
    u8* const ring = shared_memory();
    await_previous_kernel();

    // Tiles go from last to first, to meet what the previous kernel left in L2.
    const auto first_row = [&](int step) { return (tiles - 1 - part - step * p.parts) * ROWS; };
    const auto load = [&](int step) {
      const u32 stage = shared_address(ring) + step % STAGES * STAGE;
      const int top = first_row(step);
      if (top >= 0) {
        for_vectors<SLICE>([&](int, int row, int k) {
          const bool real = top + row < p.rows && first_channel + k < K;
          const i64 at = real ? i64(top + row) * K + first_channel + k : 0;
          copy_async<16>(stage + row * LEFT_PITCH + 2 * k, p.left + at, real);
          if constexpr (MASKS) copy_async<16>(stage + OUT_AT + row * LEFT_PITCH + 2 * k, p.out + at, real);
        });
        if constexpr (!GRAM)
          for_vectors<WIDE>([&](int, int row, int c) {
            const bool real = top + row < p.rows && c < C;
            copy_async<16>(stage + X_AT + row * X_PITCH + 2 * c, p.x + (real ? i64(top + row) * C + c : 0), real);
          });
      }
      commit_copies();
    };
    for (int step = 0; step < STAGES - 1; ++step) load(step);

    constexpr bool KEEPS_CHANNELS = Config::HAS_PROLOGUE && SLICE == C && PASS_THREADS % (C / 8) == 0;
    Prologue<Config> kept;
    if constexpr (KEEPS_CHANNELS) kept = {p.prologue, threadIdx.x % (C / 8) * 8};
    const auto input = [&](V loaded, int c, bool writes, int row) {
      if constexpr (!Config::HAS_PROLOGUE) return loaded;
      const auto prologue = KEEPS_CHANNELS ? kept : Prologue<Config>(p.prologue, c);
      return prologue.apply(p.prologue, loaded, writes, i64(row) * C + c);
    };

    V pivots[GRAM ? ceil_div(ROWS * SLICE / 8, PASS_THREADS) : 1];
    if constexpr (GRAM)
      for_vectors<SLICE>([&](int i, int, int c) {
        pivots[i] = c < C ? input(*reinterpret_cast<const V*>(p.x + c), c, false, 0) : V{};
      });

    float products[STRIPS][WIDE / 8][4] = {}, sums[STRIPS][4] = {};
#pragma unroll 1
    for (int step = 0, top; (top = first_row(step)) >= 0; ++step) {
      u8* const stage = ring + step % STAGES * STAGE;

      // Each thread finishes the vectors that it copied itself, so one barrier a tile is enough.
      await_copies<STAGES - 2>();
      if constexpr (GRAM || MASKS)
        for_vectors<SLICE>([&](int i, int row, int k) {
          if (top + row >= p.rows || first_channel + k >= K) return;
          V* const mine = reinterpret_cast<V*>(stage + row * LEFT_PITCH + 2 * k);
          const V left = input(*mine, k, true, top + row),
                  other = GRAM ? pivots[GRAM ? i : 0] : mine[OUT_AT / sizeof(V)];
          float values[8];
          UNROLLED (int j = 0; j < 8; ++j)
            values[j] = GRAM ? left[j] - other[j] : passes(Config::ACTIVATION, other[j], p.a, p.b) ? left[j] : 0.f;
          const V result = V::rounded(values);
          *mine = result;
          if constexpr (MASKS) *reinterpret_cast<V*>(p.g + i64(top + row) * K + first_channel + k) = result;
        });
      __syncthreads();
      load(step + STAGES - 1);

      const u32 left_rows = shared_address(stage) + (lane / 16 * 8 + lane % 8) * LEFT_PITCH + lane / 8 % 2 * 16;
      const u32 x_rows = shared_address(stage) + X_AT + lane % 16 * X_PITCH + lane / 16 * 16;
      UNROLLED (int strip = 0; strip < STRIPS; ++strip) {
        const int k = (strip * WARPS + warp) * 16;
        if (k >= SLICE) continue;
        UNROLLED (int row = 0; row < ROWS; row += 16) {
          constexpr u32 ONES = 0x3f803f80;
          u32 l[4], r[4];
          load_matrices<true>(l, left_rows + row * LEFT_PITCH + 2 * k);
          mma<T>(sums[strip], l[0], l[1], l[2], l[3], ONES, ONES);
          UNROLLED (int c = 0; c < WIDE; c += 16) {
            load_matrices<true>(r, x_rows + row * X_PITCH + 2 * c);
            mma<T>(products[strip][c / 8], l[0], l[1], l[2], l[3], r[0], r[1]);
            mma<T>(products[strip][c / 8 + 1], l[0], l[1], l[2], l[3], r[2], r[3]);
          }
        }
      }
    }
    release_next_kernel();

    UNROLLED (int strip = 0; strip < STRIPS; ++strip)
      UNROLLED (int half = 0; half < 2; ++half) {
        const int k = (strip * WARPS + warp) * 16 + half * 8 + lane / 4;
        if (k >= SLICE || first_channel + k >= K) continue;
        float2* const to = reinterpret_cast<float2*>(p.partial + (i64(part) * K + first_channel + k) * (C + 2));
        UNROLLED (int c = 0; c < C; c += 8)
          to[c / 2 + lane % 4] = {products[strip][c / 8][2 * half], products[strip][c / 8][2 * half + 1]};
        if (lane % 4 == 0) to[C / 2] = {sums[strip][2 * half], 0.f};
      }
  }
};

DEVICE float warp_sum(float value) {
  UNROLLED (int apart = 16; apart > 0; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

// Calls body(j, c) for the channels of x that this lane holds.
template <int C, class Body>
DEVICE void for_lane_channels(const Body& body) {
  UNROLLED (int j = 0; j < ceil_div(C, 32); ++j)
    if (const int c = j * 32 + threadIdx.x % 32; C % 32 == 0 || c < C) body(j, c);
}

// One warp for each output channel.
template <class Config>
struct Project {
  using T = typename Config::T;
  static constexpr int C = Config::C, K = Config::K;

  struct Params {
    const T *x, *w;
    const float* moments;
    float *mean, *variance;
    float* projection;  // [K + 1][C]: P, then u
    ChannelParams channel;
    float reciprocal_count;
  };

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    const int k = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    float row[ceil_div(C, 32)] = {}, drift[ceil_div(C, 32)];  // drift is u less the pivot
#pragma unroll 16
    for (int other = 0; other < C; ++other) {
      const float weight = widen(p.w[k * C + other]);
      for_lane_channels<C>([&](int j, int c) { row[j] += weight * p.moments[other * (C + 2) + c]; });
    }
    float at_pivot = 0, mean_drift = 0, variance = 0;
    for_lane_channels<C>([&](int j, int c) {
      drift[j] = p.moments[c * (C + 2) + C] * p.reciprocal_count;
      at_pivot += widen(p.w[k * C + c]) * widen(p.x[c]), mean_drift += widen(p.w[k * C + c]) * drift[j];
    });
    at_pivot = warp_sum(at_pivot), mean_drift = warp_sum(mean_drift);
    for_lane_channels<C>([&](int j, int c) {
      const float covariance = row[j] * p.reciprocal_count - mean_drift * drift[j];
      p.projection[k * C + c] = covariance;
      variance += covariance * widen(p.w[k * C + c]);
      if (k == 0) p.projection[K * C + c] = widen(p.x[c]) + drift[j];
    });
    variance = warp_sum(variance);
    if (threadIdx.x % 32) return;
    p.mean[k] = at_pivot + mean_drift, p.variance[k] = max_or_nan(variance, 0.f);
    Channel<T, float, float>(p.channel, k).publish(p.channel, k, K);
  }
};

// One warp for each output channel.
template <class Config>
struct WeightGradient {
  using T = typename Config::T;
  static constexpr int C = Config::C, K = Config::K;

  struct Params {
    const T* w;
    const float *moments, *projection, *coefficients;
    T *grad_w, *scaled_w;
    float *grad_gamma, *grad_beta, *slopes;
    float reciprocal_count;
  };

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    const int k = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const float scale = p.coefficients[SCALE * K + k], inverse = p.coefficients[INVERSE_DEVIATION * K + k];
    const float sum = p.moments[k * (C + 2) + C];
    float centred[ceil_div(C, 32)], correlation = 0;
    for_lane_channels<C>([&](int j, int c) {
      centred[j] = p.moments[k * (C + 2) + c] - sum * p.projection[K * C + c];
      correlation += centred[j] * widen(p.w[k * C + c]);
    });
    correlation = warp_sum(correlation);
    const float total_slope = -scale * inverse * inverse * correlation;
    for_lane_channels<C>([&](int j, int c) {
      p.grad_w[k * C + c] = narrow<T>(scale * centred[j] + total_slope * p.projection[k * C + c]);
      p.scaled_w[k * C + c] = narrow<T>(scale * widen(p.w[k * C + c]));
    });
    if (threadIdx.x % 32) return;
    p.grad_gamma[k] = correlation * inverse, p.grad_beta[k] = sum, p.slopes[k] = total_slope * p.reciprocal_count;
  }
};

// One block for each row of M. The offset is made from the rounded matrices, so that dx still sums to zero.
template <class Config>
struct Mixing {
  using T = typename Config::T;
  static constexpr int C = Config::C, K = Config::K, WARPS = Config::WARPS;

  struct Params {
    const T *w, *scaled_w;
    const float *slopes, *sums, *projection;
    T *mixing, *offset;
    float reciprocal_count;
  };

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    const auto shared = reinterpret_cast<float (*)[C + 1]>(shared_memory());
    const int mine = blockIdx.x, warp = threadIdx.x / 32;
    float row[ceil_div(C, 32)] = {}, offset = 0;
#pragma unroll 8
    for (int k = warp; k < K; k += WARPS) {
      const float factor = p.slopes[k] * widen(p.w[k * C + mine]);
      for_lane_channels<C>([&](int j, int c) { row[j] += factor * widen(p.w[k * C + c]); });
      offset += p.sums[k] * widen(p.scaled_w[k * C + mine]);
    }
    for_lane_channels<C>([&](int j, int c) { shared[warp][c] = row[j]; });
    if (threadIdx.x % 32 == 0) shared[warp][C] = offset;
    __syncthreads();
    if (warp) return;
    offset = threadIdx.x < WARPS ? shared[threadIdx.x][C] * p.reciprocal_count : 0;
    for_lane_channels<C>([&](int, int c) {
      float total = 0;
      UNROLLED (int other = 0; other < WARPS; ++other) total += shared[other][c];
      const T rounded = narrow<T>(total);
      p.mixing[mine * C + c] = rounded;
      offset += widen(rounded) * p.projection[K * C + c];
    });
    offset = warp_sum(offset);
    if (threadIdx.x == 0) p.offset[mine] = narrow<T>(-offset);
  }
};

}  // namespace convfind

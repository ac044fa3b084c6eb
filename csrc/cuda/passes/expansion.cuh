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
//   Covariance       merges the parts of x^T x into V and u
//   Project          mean, variance and P, and the running statistics
//   WeightGradient   dW, dgamma, dbeta, the slopes and scale W
//   Mixing           M and the offset
#pragma once

#include "common/pipeline_sm90.cuh"
#include "common/prologue.cuh"
#include "passes/channel.cuh"
#include "passes/reduce.cuh"
#include "passes/walk.cuh"

namespace convfind {

// Of a row of partial products. It is whole sectors of memory, which L2 can take without reading them first.
template <int C>
constexpr int PITCH = C + 8;

// Writes partial[part][K][PITCH]: left^T x over the part's rows, then left's column sums, then zeros.
// A block owns SLICE channels of left, a warp 16 at a time, and streams tiles of ROWS rows through a ring.
// With WGMMA, for multiples of 64 channels on Hopper, four warps multiply together. Their sums lie as they would
// without.
//
// With GRAM, x and left are one tensor, which is raw if there is a prologue. A part is then [C + 1][PITCH]: the
// products about the part's own mean, and in the last row that mean and the number of rows.
template <class Config>
struct Moments {
  using T = typename Config::T;
  using V = Vector<T, 8>;
  static constexpr int C = Config::C, K = Config::K, SLICE = Config::SLICE, ROWS = Config::ROWS,
                       STAGES = Config::STAGES;
  static constexpr bool WGMMA = Config::WGMMA, GRAM = Config::GRAM, MASKS = Config::ACTIVATION != IDENTITY;
  static constexpr int WIDE = ceil_div(C, 16) * 16, WARPS = PASS_THREADS / 32, STRIPS = ceil_div(SLICE / 16, WARPS);
  // Sixteen spare bytes a row keep ldmatrix free of bank conflicts.
  static constexpr int LEFT_PITCH = 2 * SLICE + 16 * !WGMMA, X_PITCH = 2 * WIDE + 16 * !WGMMA;
  static constexpr int OUT_AT = ROWS * LEFT_PITCH, X_AT = GRAM ? 0 : (1 + MASKS) * OUT_AT,
                       STAGE = X_AT + ROWS * X_PITCH, ONES_AT = STAGES * STAGE;
  static constexpr u32 ONES = 0x3f803f80;
  using Products = float[STRIPS][WIDE / 8][4];
  using Sums = float[STRIPS][WGMMA ? 8 : 4];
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

  // The byte of a tile at which a vector starts. wgmma reads swizzled boxes of 64 channels.
  template <int Pitch>
  static DEVICE u32 byte_of(int row, int channel) {
    return WGMMA ? channel / 64 * ROWS * ROW_BYTES + swizzled(row, channel % 64 / 8) : row * Pitch + 2 * channel;
  }

  // Adds left^T x to `products`, and if `WithSums` left's column sums to `sums`. It also calls `meanwhile()`.
  template <bool WithSums, class Meanwhile>
  static DEVICE void multiply(Products& products, Sums& sums, const u8* left, const u8* x, const Meanwhile& meanwhile) {
    if constexpr (WGMMA) {
      static_assert(STRIPS == 1, "a warpgroup has one box of left");
      auto& all = reinterpret_cast<float (&)[WIDE / 2]>(products);
      // With one box, the second warpgroup repeats the first's work, and nothing reads its sums.
      const u64 a = describe_matrix(shared_address(left) + warp_index() / 4 % (SLICE / 64) * ROWS * ROW_BYTES);
      const u64 b = describe_matrix(shared_address(x), 8 * ROW_BYTES, ROWS * ROW_BYTES);
      const u64 ones = describe_matrix(shared_address(shared_memory()) + ONES_AT);
      begin_wgmma();
      UNROLLED (int row = 0; row < ROWS; row += 16) {
        wgmma<T, true, true>(all, advanced(a, row * ROW_BYTES), advanced(b, row * ROW_BYTES), true);
        if constexpr (WithSums) wgmma<T, true, true>(sums[0], advanced(a, row * ROW_BYTES), ones, true);
      }
      commit_wgmma();
      meanwhile();
      await_wgmma<0>();
      pin_registers(all), pin_registers(sums[0]);
    } else {
      meanwhile();
      multiply_by_warps(products, sums, left, x, WithSums);
    }
  }

  static DEVICE void multiply_by_warps(Products& products, float (&sums)[STRIPS][4], const u8* left, const u8* x,
                                       bool with_sums) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 ones = with_sums ? ONES : 0;
    const u32 left_rows = shared_address(left) + (lane / 16 * 8 + lane % 8) * LEFT_PITCH + lane / 8 % 2 * 16;
    const u32 x_rows = shared_address(x) + lane % 16 * X_PITCH + lane / 16 * 16;
    UNROLLED (int strip = 0; strip < STRIPS; ++strip) {
      const int k = (strip * WARPS + warp) * 16;
      if (k >= SLICE) continue;
      UNROLLED (int row = 0; row < ROWS; row += 16) {
        u32 l[4], r[4];
        load_matrices<true>(l, left_rows + row * LEFT_PITCH + 2 * k);
        mma<T>(sums[strip], l[0], l[1], l[2], l[3], ones, ones);
        UNROLLED (int c = 0; c < WIDE; c += 16) {
          load_matrices<true>(r, x_rows + row * X_PITCH + 2 * c);
          mma<T>(products[strip][c / 8], l[0], l[1], l[2], l[3], r[0], r[1]);
          mma<T>(products[strip][c / 8 + 1], l[0], l[1], l[2], l[3], r[2], r[3]);
        }
      }
    }
  }

  // x less its pivots, as the sum of two bf16 values.
  struct Difference {
    V high, low;

    DEVICE Difference(V x, V pivots) {
      float values[8];
      UNROLLED (int j = 0; j < 8; ++j) values[j] = x[j] - pivots[j];
      high = V::rounded(values);
      UNROLLED (int j = 0; j < 8; ++j) values[j] -= high[j];
      low = V::rounded(values);
    }
    DEVICE bool was_rounded() const { return low.words[0] | low.words[1] | low.words[2] | low.words[3]; }
  };

  // What a block subtracts from channel c, so that a large mean does not cancel the covariance. The difference fits a
  // bf16 only near the pivot, so values that keep close to their mean get that, and all others zero. The sample is
  // scattered, since neighbouring pixels are alike, and each block has its own, so an outlier misleads only one.
  static DEVICE T pivot_of(const Params& p, int part, int c) {
    constexpr int SAMPLE = 32;
    constexpr float LEAST_DEVIATIONS = 6;  // between zero and a mean that is subtracted
    constexpr u32 GOLDEN_RATIO = 0x9e3779b9;
    float sum = 0, squares = 0;
    UNROLLED (int i = 0; i < SAMPLE; ++i) {
      const u64 row = u64(u32(part * SAMPLE + i + 1) * GOLDEN_RATIO) * u32(p.rows) >> 32;
      float value = widen(p.x[row * C + c]);
      if constexpr (Config::HAS_PROLOGUE) value = Prologue<Config>::of(p.prologue, c, value);
      sum += value, squares += value * value;
    }
    const float mean = sum / SAMPLE, variance = squares / SAMPLE - mean * mean;
    return narrow<T>(mean * mean > LEAST_DEVIATIONS * LEAST_DEVIATIONS * variance ? mean : 0.f);
  }

  static DEVICE void run(const Params& p) {
    constexpr int SLICES = ceil_div(K, SLICE);
    const int part = blockIdx.x / SLICES, first_channel = blockIdx.x % SLICES * SLICE;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tiles = ceil_div(p.rows, ROWS);
    u8* const ring = shared_memory();
    if constexpr (WGMMA) reinterpret_cast<uint2*>(ring + ONES_AT)[threadIdx.x] = {ONES, ONES};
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
          copy_async<16>(stage + byte_of<LEFT_PITCH>(row, k), p.left + at, real);
          if constexpr (MASKS) copy_async<16>(stage + OUT_AT + byte_of<LEFT_PITCH>(row, k), p.out + at, real);
        });
        if constexpr (!GRAM)
          for_vectors<WIDE>([&](int, int row, int c) {
            const bool real = top + row < p.rows && c < C;
            copy_async<16>(stage + X_AT + byte_of<X_PITCH>(row, c), p.x + (real ? i64(top + row) * C + c : 0), real);
          });
      }
      commit_copies();
    };
    for (int step = 0; step < STAGES - 1; ++step) load(step);

    constexpr bool KEEPS_CHANNELS = Config::HAS_PROLOGUE && SLICE == C && PASS_THREADS % (C / 8) == 0;
    Prologue<Config> kept;
    if constexpr (KEEPS_CHANNELS) kept = {p.prologue, threadIdx.x % (C / 8) * 8};
    const auto input = [&](V loaded, int c, int row) {
      if constexpr (!Config::HAS_PROLOGUE) return loaded;
      const auto prologue = KEEPS_CHANNELS ? kept : Prologue<Config>(p.prologue, c);
      return prologue.apply(p.prologue, loaded, true, i64(row) * C + c);
    };

    // Thread c chooses channel c's pivot, and shares it through the stage that is still empty.
    V pivots[GRAM ? ceil_div(ROWS * SLICE / 8, PASS_THREADS) : 1];
    T own_pivot = {};
    bool has_pivots = false;
    if constexpr (GRAM) {
      T* const table = reinterpret_cast<T*>(ring + (STAGES - 1) * STAGE);
      if (threadIdx.x < C) table[threadIdx.x] = own_pivot = pivot_of(p, part, threadIdx.x);
      has_pivots = __syncthreads_or(widen(own_pivot) != 0);
      for_vectors<SLICE>([&](int i, int, int c) { pivots[i] = *reinterpret_cast<const V*>(table + c); });
    }

    int count = 0;
    Products products = {};
    Sums sums = {};
    const auto publish = [] {
      if constexpr (WGMMA) fence_async_proxy();
    };
#pragma unroll 1
    for (int step = 0, top; (top = first_row(step)) >= 0; ++step) {
      u8 *const stage = ring + step % STAGES * STAGE, *const spare = ring + (step + STAGES - 1) % STAGES * STAGE;
      const auto place = [](u8* tile, int row, int k) {
        return reinterpret_cast<V*>(tile + byte_of<LEFT_PITCH>(row, k));
      };
      const auto is_real = [&](int row, int k) { return top + row < p.rows && first_channel + k < K; };
      count += min(ROWS, p.rows - top);

      // Each thread finishes the vectors that it copied itself, so one barrier a tile is enough.
      await_copies<STAGES - 2>();
      if constexpr (MASKS || Config::HAS_PROLOGUE)
        for_vectors<SLICE>([&](int, int row, int k) {
          if (!is_real(row, k)) return;
          V* const mine = place(stage, row, k);
          V result = input(*mine, k, top + row);
          if constexpr (MASKS) {
            const V out = mine[OUT_AT / sizeof(V)];
            float values[8];
            UNROLLED (int j = 0; j < 8; ++j) values[j] = passes(Config::ACTIVATION, out[j], p.a, p.b) ? result[j] : 0.f;
            *reinterpret_cast<V*>(p.g + i64(top + row) * K + first_channel + k) = result = V::rounded(values);
          }
          *mine = result;
        });
      bool rounded = false;
      if (has_pivots) {
        for_vectors<SLICE>([&](int i, int row, int k) {
          if (!is_real(row, k)) return;
          const Difference difference(*place(stage, row, k), pivots[GRAM ? i : 0]);
          *place(stage, row, k) = difference.high, rounded |= difference.was_rounded();
        });
        publish();
        rounded = __syncthreads_or(rounded);
      } else {
        publish();
        __syncthreads();
      }

      // What rounding took from an outlier goes to the free stage, and all four products of the two are summed.
      if (rounded) {
        for_vectors<SLICE>([&](int i, int row, int k) {
          V low = {};
          if (is_real(row, k)) {
            const V loaded = *reinterpret_cast<const V*>(p.x + i64(top + row) * C + k);
            low = Difference(input(loaded, k, top + row), pivots[GRAM ? i : 0]).low;
          }
          *place(spare, row, k) = low;
        });
        publish();
        __syncthreads();
        multiply<true>(products, sums, spare, stage, [] {});
#pragma unroll 1
        for (int term = 0; term < 2; ++term) multiply<false>(products, sums, term ? spare : stage, spare, [] {});
        __syncthreads();
      }
      multiply<true>(products, sums, stage, stage + X_AT, [&] { load(step + STAGES - 1); });
    }
    release_next_kernel();

    // Calls body(strip, half, k) for this thread's rows of the result.
    const auto for_rows = [&](const auto& body) {
      UNROLLED (int strip = 0; strip < STRIPS; ++strip)
        UNROLLED (int half = 0; half < 2; ++half) {
          const int k = (strip * WARPS + warp) * 16 + half * 8 + lane / 4;
          if (k < SLICE && first_channel + k < K) body(strip, half, first_channel + k);
        }
    };
    float* const partial = p.partial + i64(part) * (K + GRAM) * PITCH<C>;
    float* const drifts = reinterpret_cast<float*>(ring);  // the means less the pivots
    if constexpr (GRAM) {
      __syncthreads();
      for_rows([&](int strip, int half, int k) {
        if (lane % 4 == 0) drifts[k] = sums[strip][2 * half] / count;
      });
      __syncthreads();
      if (threadIdx.x <= C)
        partial[C * PITCH<C> + threadIdx.x] = threadIdx.x < C ? widen(own_pivot) + drifts[threadIdx.x] : float(count);
    }
    for_rows([&](int strip, int half, int k) {
      const float sum = sums[strip][2 * half];
      float2* const to = reinterpret_cast<float2*>(partial + k * PITCH<C>);
      UNROLLED (int c = 0; c < C; c += 8) {
        float2 pair = {products[strip][c / 8][2 * half], products[strip][c / 8][2 * half + 1]};
        if constexpr (GRAM) pair.x -= sum * drifts[c + lane % 4 * 2], pair.y -= sum * drifts[c + lane % 4 * 2 + 1];
        to[c / 2 + lane % 4] = pair;
      }
      to[C / 2 + lane % 4] = {lane % 4 ? 0.f : sum, 0.f};
    });
  }
};

// Writes moments[C + 1][C]: V, then u.
template <class Config>
struct Covariance {
  static constexpr int C = Config::C, LANES = Config::LANES;
  static_assert(C * C % LANES == 0, "every lane needs an element");

  struct Params {
    const float* partial;
    float* moments;
    int parts;
  };

  // As `Welford`, for the products of two channels.
  struct Products {
    float count, left, right, products;

    DEVICE void operator+=(const Products& other) {
      const float weight = count == 0 ? 1.f : other.count * share_of(count + other.count);
      const float step = (other.left - left) * weight, gap = other.right - right;
      products += other.products + step * count * gap;
      count += other.count, left += step, right += gap * weight;
    }
  };

  static DEVICE void run(const Params& p) {
    const u32 element = blockIdx.x * LANES + threadIdx.x % LANES, k = element / C, c = element % C;
    release_next_kernel();
    await_previous_kernel();
    const Products total = sum_over_parts<LANES, Config::SLICES, Products>(p.parts, [&](int part) {
      const float *own = p.partial + part * (C + 1) * PITCH<C>, *means = own + C * PITCH<C>;
      return Products{means[C], means[k], means[c], own[k * PITCH<C> + c]};
    });
    if (threadIdx.x >= LANES) return;
    p.moments[element] = total.products / total.count;
    if (k == 0) p.moments[C * C + c] = total.right;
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
  using V = Vector<T, 8>;
  static constexpr int C = Config::C, K = Config::K, WARPS = Config::WARPS;
  // Of fp32's 24 bits, the sum P_k . W_k may cancel 10. It loses more where W_k is nearly blind to a direction that
  // holds almost all of x's variance, such as that of a huge outlier.
  static constexpr float MOST_CANCELLATION = 1024;
  static_assert(C <= 32 * (1 + 2 * WARPS), "the block's weights must fit where its threads merge their moments");

  struct Params {
    const T *x, *w;
    const float* moments;
    float *mean, *variance;
    float* projection;  // [K + 1][C]: P, then u
    ChannelParams channel;
    int rows;
  };

  // The moments of this warp's channel, from y itself. The whole block must call it, and reads all of x: it is slow.
  static DEVICE Welford<float> measured(const Params& p) {
    constexpr int BATCH = 4, THREADS = 32 * WARPS;
    float* const weights = reinterpret_cast<float*>(shared_memory());
    for (int i = threadIdx.x; i < WARPS * C; i += THREADS) weights[i] = widen(p.w[blockIdx.x * WARPS * C + i]);
    __syncthreads();
    Welford<float, WARPS> moments = {};
#pragma unroll 1
    for (int first = threadIdx.x; first < p.rows; first += BATCH * THREADS) {
      float y[BATCH][WARPS] = {};
#pragma unroll 4
      for (int c = 0; c < C / 8; ++c)
        UNROLLED (int i = 0; i < BATCH; ++i) {
          const V x = reinterpret_cast<const V*>(p.x + i64(min(first + i * THREADS, p.rows - 1)) * C)[c];
          UNROLLED (int k = 0; k < WARPS; ++k)
            UNROLLED (int j = 0; j < 8; ++j) y[i][k] += x[j] * weights[k * C + 8 * c + j];
        }
      moments.template add<BATCH>([&](int i, int k) { return y[i][k]; },
                                  [&](int i) { return first + i * THREADS < p.rows; });
    }
    merge_members(moments, threadIdx.x, THREADS, 1);
    auto* const total = reinterpret_cast<Welford<float, WARPS>*>(shared_memory());
    if (threadIdx.x == 0) *total = moments;
    __syncthreads();
    return total->channel(threadIdx.x / 32);
  }

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    const int k = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const float* const covariance = reinterpret_cast<const float*>(shared_memory());
    for (int i = 4 * threadIdx.x; i < C * C; i += 4 * 32 * WARPS)
      copy_async<16>(shared_address(covariance + i), p.moments + i);
    commit_copies();
    V weights[C / 8];
    UNROLLED (int i = 0; i < C / 8; ++i) weights[i] = reinterpret_cast<const V*>(p.w + k * C)[i];
    await_copies<0>();
    __syncthreads();
    float row[ceil_div(C, 32)] = {};
    UNROLLED (int other = 0; other < C; ++other)
      for_lane_channels<C>([&](int j, int c) { row[j] += weights[other / 8][other % 8] * covariance[other * C + c]; });
    float mean = 0, variance = 0, if_independent = 0;
    for_lane_channels<C>([&](int j, int c) {
      const float weight = widen(p.w[k * C + c]), input_mean = p.moments[C * C + c];
      mean += weight * input_mean, variance += weight * row[j];
      if_independent += weight * weight * p.moments[c * C + c];
      p.projection[k * C + c] = row[j];
      if (k == 0) p.projection[K * C + c] = input_mean;
    });
    mean = warp_sum(mean), variance = warp_sum(variance), if_independent = warp_sum(if_independent);
    if (__syncthreads_or((variance + float(p.channel.eps)) * MOST_CANCELLATION < if_independent)) {
      const Welford<float> own = measured(p);
      mean = own.mean[0], variance = own.squares[0] / own.count;
    }
    if (threadIdx.x % 32) return;
    p.mean[k] = mean, p.variance[k] = max_or_nan(variance, 0.f);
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
    const float sum = p.moments[k * PITCH<C> + C];
    float centred[ceil_div(C, 32)], correlation = 0;
    for_lane_channels<C>([&](int j, int c) {
      centred[j] = p.moments[k * PITCH<C> + c] - sum * p.projection[K * C + c];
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

// The reductions of BatchNorm and of a bias, and the pass that turns them into the input's gradient.
//
//   Statistics     each part's moments of x, for `FinishStatistics` of reduce.cuh
//   GradientSums   g = dout activation'(z), written if it is needed again, with its sums and those of g (x - mean)
//   Totals         adds those sums over the parts in a fixed order, in double precision
//   InputGradient  dx = g scale + x slope + offset, plus any gradient that x already has
//   Unpool         the same behind a max-pool. A thread takes a cell of pixels, which share their windows.
#pragma once

#include "common/welford_block.cuh"
#include "passes/pool.cuh"

namespace convfind {

template <class Config>
struct Statistics {
  using W = Walk<Config>;
  using A = typename W::A;
  using In = Vector<typename Config::T, W::WIDTH>;
  using Params = StatisticsParams;

  static DEVICE void run(const Params& p) {
    const W walk(p.walk);
    await_previous_kernel();
    const In* const all = static_cast<const In*>(p.x);
    constexpr int PER_VECTOR = W::WIDTH / W::CHANNELS;  // values of one channel
    Welford<A, W::CHANNELS> moments = {};
#pragma unroll 1
    for (int tile = walk.part, tiles = walk.tiles(); tile < tiles; tile += p.walk.parts) {
      const auto owns = [&](int u) { return walk.owns(walk.row(tile, tiles, u)); };
      In x[W::UNROLL] = {};
      UNROLLED (int u = 0; u < W::UNROLL; ++u)
        if (owns(u)) x[u] = all[walk.at(walk.row(tile, tiles, u), p.pitches.x)];
      moments.template add<W::UNROLL * PER_VECTOR>([&](int i, int c) { return x[i / PER_VECTOR][i % PER_VECTOR + c]; },
                                                   [&](int i) { return owns(i / PER_VECTOR); });
    }
    release_next_kernel();
    merge_members(moments, walk.level, p.walk.depth, p.walk.lanes);
    if (walk.level > 0 || !walk.active) return;
    Welford<A>* const part = static_cast<Welford<A>*>(p.partial) + i64(walk.part) * p.walk.channels;
    UNROLLED (int c = 0; c < W::CHANNELS; ++c) part[walk.column * W::CHANNELS + c] = moments.channel(c);
  }
};

// What one vector needs to go back through the activation.
template <class Config>
struct ActivationGradient {
  using W = Walk<Config>;
  using A = typename W::A;
  using In = Vector<typename Config::T, W::WIDTH>;
  using Out = Vector<typename Config::OutT, W::WIDTH>;
  static constexpr int SLOPE = Config::SLOPE;
  static constexpr bool ADDS_RESIDUAL = SLOPE == FROM_INPUTS && Config::HAS_RESIDUAL;

  In x = {};
  Out kept;
  u32 bits;
  A factor = 1, other = 1;

  DEVICE void load(const GradientParams& p, const W& walk, int row) {
    if constexpr (Config::READS_X) x = static_cast<const In*>(p.x)[walk.at(row, p.pitches.x)];
    if constexpr (SLOPE == FROM_OUTPUT || ADDS_RESIDUAL)
      kept = static_cast<const Out*>(p.kept)[walk.at(row, p.pitches.kept)];
    if constexpr (SLOPE == FROM_MASK) bits = static_cast<const u8*>(p.kept)[walk.at(row)];
    if constexpr (Config::HAS_FACTORS)
      factor = widen(static_cast<const typename Config::OutT*>(p.factors)[walk.sample(row)]);
    if constexpr (Config::BLENDS) factor *= A(p.blend.own), other = A(p.blend.other);
  }

  DEVICE A operator()(int i, A grad, A scale, A shift, A a, A b) const {
    if constexpr (SLOPE == FROM_MASK) return gradient_from_mask(Config::ACTIVATION, grad, bits >> i & 1, a);
    if constexpr (SLOPE == FROM_OUTPUT) return gradient_from_output(Config::ACTIVATION, grad, A(kept[i]));
    if constexpr (SLOPE == FROM_INPUTS) {
      A z = fma(x[i], scale, shift) * factor;
      if constexpr (ADDS_RESIDUAL) z += kept[i] * other;
      return gradient_from_input(Config::ACTIVATION, grad, z, a, b);
    }
    return grad;
  }
};

template <class Config>
struct GradientSums {
  using W = Walk<Config>;
  using A = typename W::A;
  using Out = Vector<typename Config::OutT, W::WIDTH>;
  using Params = GradientSumsParams;

  static DEVICE void run(const Params& params) {
    const GradientParams& p = params.from;
    const W walk(p.walk);
    await_previous_kernel();
    typename W::PerChannel scale = {}, shift = {}, mean = {};
    if constexpr (Config::READS_X) {
      scale = walk.table(p.coefficients, SCALE), shift = walk.table(p.coefficients, SHIFT);
      mean = walk.table(p.coefficients, MEAN);
    }
    const A a = A(p.a), b = A(p.b);
    A sums[W::CHANNELS][2] = {};
#pragma unroll 1
    for (int tile = walk.part, tiles = walk.tiles(); tile < tiles; tile += p.walk.parts) {
      Out grad[W::UNROLL];
      ActivationGradient<Config> through[W::UNROLL];
      UNROLLED (int u = 0; u < W::UNROLL; ++u) {
        const int row = walk.row(tile, tiles, u);
        if (!walk.owns(row)) continue;
        grad[u] = static_cast<const Out*>(p.grad)[walk.at(row, p.pitches.grad)];
        through[u].load(p, walk, row);
      }
      UNROLLED (int u = 0; u < W::UNROLL; ++u) {
        const int row = walk.row(tile, tiles, u);
        if (!walk.owns(row)) continue;
        A g[W::WIDTH];
        UNROLLED (int i = 0; i < W::WIDTH; ++i) {
          g[i] = through[u](i, grad[u][i], scale[i], shift[i], a, b);
          const A scaled = g[i] * through[u].factor;
          sums[i % W::CHANNELS][0] += scaled;
          if constexpr (Config::READS_X) sums[i % W::CHANNELS][1] += scaled * (through[u].x[i] - mean[i]);
        }
        if constexpr (Config::WRITES_G) static_cast<Out*>(params.g)[walk.at(row)] = Out::rounded(g);
      }
    }
    release_next_kernel();
    walk.write_sums(sums, params.partial);
  }
};

// A block takes TOTALS_CHANNELS channels, and its other threads share their parts.
constexpr int TOTALS_CHANNELS = 4;

template <class Config>
struct Totals {
  using Pair = Vector<Accumulator<typename Config::T>, 2>;
  static constexpr int WARPS = PASS_THREADS / 32;
  using Params = TotalsParams;

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    const int c = blockIdx.x * TOTALS_CHANNELS + threadIdx.x % TOTALS_CHANNELS;
    double total[2] = {};
    if (c < p.channels) {
#pragma unroll 8
      for (int part = threadIdx.x / TOTALS_CHANNELS; part < p.parts; part += PASS_THREADS / TOTALS_CHANNELS) {
        const Pair one = static_cast<const Pair*>(p.partial)[i64(part) * p.channels + c];
        total[0] += one[0], total[1] += one[1];
      }
    }
    const auto shared = reinterpret_cast<double (*)[TOTALS_CHANNELS][2]>(shared_memory());
    UNROLLED (int k = 0; k < 2; ++k) {
      UNROLLED (int apart = TOTALS_CHANNELS; apart < 32; apart *= 2) total[k] += __shfl_xor_sync(~0u, total[k], apart);
      if (threadIdx.x % 32 < TOTALS_CHANNELS) shared[threadIdx.x / 32][threadIdx.x % 32][k] = total[k];
    }
    __syncthreads();
    if (threadIdx.x >= TOTALS_CHANNELS || c >= p.channels) return;
    UNROLLED (int warp = 1; warp < WARPS; ++warp)
      UNROLLED (int k = 0; k < 2; ++k) total[k] += shared[warp][threadIdx.x][k];
    finish_channel<typename Config::T, typename Config::NormT>(p, c, total[0], total[1]);
  }
};

// A thread's coefficients, and the arithmetic that gives dx.
template <class Config>
struct NormBackward {
  using W = Walk<Config>;
  using A = typename W::A;
  using In = Vector<typename Config::T, W::WIDTH>;

  const InputGradientParams& p;
  typename W::PerChannel scale, shift, slope = {}, offset = {};

  DEVICE NormBackward(const InputGradientParams& params, const W& walk)
      : p(params), scale(walk.table(p.from.coefficients, SCALE)), shift(walk.table(p.from.coefficients, SHIFT)) {
    if constexpr (Config::TRAINING) slope = walk.table(p.corrections, 0), offset = walk.table(p.corrections, 1);
  }

  template <class Gradient>
  DEVICE void store(i64 at, const ActivationGradient<Config>& through, const In& addend, const Gradient& grad) const {
    A grad_x[W::WIDTH];
    UNROLLED (int i = 0; i < W::WIDTH; ++i) {
      const A g = through(i, grad(i), scale[i], shift[i], A(p.from.a), A(p.from.b)) * through.factor;
      grad_x[i] = Config::TRAINING ? fma(g, scale[i], fma(through.x[i], slope[i], offset[i])) : g * scale[i];
      if constexpr (Config::HAS_ADDEND) grad_x[i] += addend[i];
    }
    static_cast<In*>(p.grad_x)[at] = In::rounded(grad_x);
  }
};

template <class Config>
struct InputGradient {
  using W = Walk<Config>;
  using In = Vector<typename Config::T, W::WIDTH>;
  using Out = Vector<typename Config::OutT, W::WIDTH>;
  using Params = InputGradientParams;

  static DEVICE void run(const Params& params) {
    const GradientParams& p = params.from;
    const W walk(p.walk);
    release_next_kernel();
    await_previous_kernel();

    Out grad[W::UNROLL];
    In addend[W::UNROLL];
    ActivationGradient<Config> through[W::UNROLL];
    UNROLLED (int u = 0; u < W::UNROLL; ++u) {
      const int row = walk.row(walk.part, p.walk.parts, u);
      if (!walk.owns(row)) continue;
      grad[u] = static_cast<const Out*>(p.grad)[walk.at(row, p.pitches.grad)];
      through[u].load(p, walk, row);
      if constexpr (Config::HAS_ADDEND) addend[u] = static_cast<const In*>(params.addend)[walk.at(row)];
    }
    const NormBackward<Config> norm(params, walk);
    UNROLLED (int u = 0; u < W::UNROLL; ++u) {
      const int row = walk.row(walk.part, p.walk.parts, u);
      if (walk.owns(row)) norm.store(walk.at(row), through[u], addend[u], [&](int i) { return grad[u][i]; });
    }
  }
};

// Its walk's rows are the cells.
template <class Config>
struct Unpool {
  using W = Walk<Config>;
  using In = Vector<typename Config::T, W::WIDTH>;
  using Windows = CellWindows<Config>;
  using Params = InputGradientParams;
  static constexpr int STRIDE = Config::STRIDE;
  static_assert(W::UNROLL == 1, "a cell fills a thread's registers");

  static DEVICE void run(const Params& params) {
    const GradientParams& p = params.from;
    const PoolParams& pool = params.pool;
    const W walk(p.walk);
    const int row = walk.row(walk.part, p.walk.parts, 0), n = walk.sample(row);
    const u32 cell = row - n * p.walk.rows_per_sample, across = ceil_div<u32>(pool.width, STRIDE);
    const int cell_h = cell / across, cell_w = cell % across;
    const auto for_each_pixel = [&](const auto& visit) {
      UNROLLED (int h = 0; h < STRIDE; ++h)
        UNROLLED (int w = 0; w < STRIDE; ++w)
          if (const int y = cell_h * STRIDE + h, x = cell_w * STRIDE + w; y < pool.height && x < pool.width)
            visit(h, w, (n * pool.height + y) * pool.width + x);
    };
    release_next_kernel();
    await_previous_kernel();
    if (!walk.owns(row)) return;

    ActivationGradient<Config> through[STRIDE][STRIDE];
    for_each_pixel([&](int h, int w, int pixel) { through[h][w].load(p, walk, pixel); });
    const Windows windows(walk, pool, n, cell_h, cell_w, static_cast<const typename Windows::Out*>(p.grad),
                          params.places);
    const NormBackward<Config> norm(params, walk);
    for_each_pixel([&](int h, int w, int pixel) {
      const In addend = Config::HAS_ADDEND ? static_cast<const In*>(params.addend)[walk.at(pixel)] : In{};
      norm.store(walk.at(pixel), through[h][w], addend, [&](int i) { return windows.gradient(h, w, i); });
    });
  }
};

}  // namespace convfind

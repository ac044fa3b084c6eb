// The CPU's equivalents of csrc/cuda/passes: the same parameters and arithmetic, in plain loops.
//
// A tensor is cut into runs that are contiguous and belong to one sample: a pixel's channels, or if it is planar one
// channel's image. The number of parts depends on the shape alone, so sums do not change with the thread count.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"
#include "passes/channel.cuh"

namespace convfind {
namespace {

// What the GPU's kernels have as constants.
struct Options {
  int planar, activation, slope, wide_statistics, wide_norm;
};

template <class Shared>
struct CpuParams {
  Shared shared;
  Options options;
};

template <bool Planar>
struct Run {
  i64 start;
  int length, sample, first_channel;
  int channel(int i) const { return Planar ? first_channel : i; }
};

constexpr i64 kLeastForThreads = 1 << 15;

// Calls `body(run)` on each run of one task: a part, or if planar one channel of a part.
template <bool Planar, class Body>
void for_runs(const WalkParams& w, i64 task, const Body& body) {
  const i64 part = task / w.slices, count = Planar ? w.rows / w.rows_per_sample : w.rows;
  const int c = task % w.slices;
  for (i64 i = count * part / w.parts, end = count * (part + 1) / w.parts; i < end; ++i) {
    if constexpr (Planar)
      body(Run<true>{(i * w.channels + c) * w.rows_per_sample, w.rows_per_sample, int(i), c});
    else
      body(Run<false>{i * w.channels, w.channels, int(i) / w.rows_per_sample, 0});
  }
}

// Calls `body(task, planar, activation)` on every task. The common float cases get the last two as constants.
template <class T, class Body>
void for_tasks(const WalkParams& w, const Options& o, int threads, const Body& body) {
  parallel_for(i64(w.parts) * w.slices, i64(w.rows) * w.channels < kLeastForThreads ? 1 : threads, [&](i64 task) {
    const auto with = [&](auto kind) {
      o.planar ? body(task, std::true_type{}, kind) : body(task, std::false_type{}, kind);
    };
    if constexpr (is_same<T, float>) {
      if (o.activation == IDENTITY) return with(std::integral_constant<int, IDENTITY>{});
      if (o.activation == RELU) return with(std::integral_constant<int, RELU>{});
    }
    with(o.activation);
  });
}

// Sums the two terms that `terms(run)(i, first, second)` gives for each value, into partial[part][channel][2].
template <class A, bool Planar, class Terms>
void sum_task(const WalkParams& w, i64 task, void* partial, const Terms& terms) {
  const int width = Planar ? 1 : w.channels;
  std::vector<double> firsts(width), seconds(width);
  for_runs<Planar>(w, task, [&](const Run<Planar> run) {
    const auto term = terms(run);
    double first_sum = 0, second_sum = 0, *all_firsts = firsts.data(), *all_seconds = seconds.data();
#pragma omp simd reduction(+ : first_sum, second_sum)
    for (int i = 0; i < run.length; ++i) {
      A first, second;
      term(i, first, second);
      (Planar ? first_sum : all_firsts[i]) += first, (Planar ? second_sum : all_seconds[i]) += second;
    }
    firsts[0] += first_sum, seconds[0] += second_sum;
  });
  A* to = static_cast<A*>(partial) + task * width * 2;
  for (int c = 0; c < width; ++c) to[2 * c] = A(firsts[c]), to[2 * c + 1] = A(seconds[c]);
}

template <class T>
Accumulator<T> factor_of(const void* factors, int sample) {
  return factors ? widen(static_cast<const T*>(factors)[sample]) : 1;
}

template <class T>
struct Pointwise {
  using A = Accumulator<T>;
  using Params = CpuParams<PointwiseParams>;

  static void run(const Params& params, int threads) {
    const auto& [p, o] = params;
    const int channels = p.walk.channels;
    std::vector<A> scales(channels), shifts(channels);
    for (int c = 0; c < channels; ++c) {
      const auto use = [&, &p = p](const auto& channel) {
        scales[c] = channel.scale, shifts[c] = channel.shift;
        channel.publish(p.channel, c, channels);
      };
      if (o.wide_norm)
        use(Channel<T, A, A>(p.channel, c));
      else if (o.wide_statistics)
        use(Channel<T, A, T>(p.channel, c));
      else
        use(Channel<T, T, T>(p.channel, c));
    }
    for_tasks<T>(p.walk, o, threads, [&, &p = p](i64 task, auto planar, auto kind) {
      const A a = A(p.a), b = A(p.b), *scale = scales.data(), *shift = shifts.data();
      for_runs<decltype(planar)::value>(p.walk, task, [&](const auto run) {
        const T* x = static_cast<const T*>(p.x) + run.start;
        T* out = static_cast<T*>(p.out) + run.start;
        const A factor = factor_of<T>(p.factors, run.sample);
        const auto loop = [=](const auto residual) {
#pragma omp simd
          for (int i = 0; i < run.length; ++i) {
            const A z = (widen(x[i]) * scale[run.channel(i)] + shift[run.channel(i)]) * factor + residual(i);
            out[i] = narrow<T>(activate(kind, z, a, b));
          }
        };
        if (const T* residual = static_cast<const T*>(p.residual))
          loop([=](int i) { return widen(residual[run.start + i]); });
        else
          loop([](int) { return A(0); });
      });
    });
  }
};

template <class T>
struct Statistics {
  using A = Accumulator<T>;
  using Params = CpuParams<StatisticsParams>;

  static void run(const Params& params, int threads) {
    const StatisticsParams& p = params.shared;
    const T* x = static_cast<const T*>(p.x);
    for_tasks<T>(p.walk, params.options, threads, [&](i64 task, auto planar, auto) {
      const i64 pivot_stride = planar ? p.walk.rows_per_sample : 1;
      sum_task<A, decltype(planar)::value>(p.walk, task, p.partial, [&](const auto run) {
        return [=](int i, A& first, A& second) {
          first = widen(x[run.start + i]) - widen(x[run.channel(i) * (decltype(planar)::value ? pivot_stride : 1)]);
          second = first * first;
        };
      });
    });
  }
};

// Goes back through the activation. What is absent reads as `grad`, or as a table of zeros, and is then not used.
template <class T>
struct Backward {
  using A = Accumulator<T>;
  const T *grad, *x, *kept;
  const A *scale, *shift, *mean;
  A a, b;
  bool from_output, adds_residual;

  Backward(const GradientParams& p, const Options& o, const A* zeros)
      : grad(static_cast<const T*>(p.grad)),
        x(p.x ? static_cast<const T*>(p.x) : grad),
        kept(p.kept ? static_cast<const T*>(p.kept) : grad),
        a(A(p.a)),
        b(A(p.b)),
        from_output(o.slope == FROM_OUTPUT),
        adds_residual(o.slope == FROM_INPUTS && p.kept) {
    const auto row = [&](int index) {
      return p.coefficients ? static_cast<const A*>(p.coefficients) + index * p.walk.channels : zeros;
    };
    scale = row(SCALE), shift = row(SHIFT), mean = row(MEAN);
  }

  template <class Kind>
  A operator()(Kind kind, i64 at, int c, A factor) const {
    const A g = widen(grad[at]), other = widen(kept[at]);
    const A z = (widen(x[at]) * scale[c] + shift[c]) * factor + (adds_residual ? other : A(0));
    if (kind == IDENTITY || kind == RELU) return gradient_from_input(kind, g, from_output ? other : z, a, b);
    return from_output ? gradient_from_output(kind, g, other) : gradient_from_input(kind, g, z, a, b);
  }
};

template <class T>
struct GradientSums {
  using A = Accumulator<T>;
  using Params = CpuParams<GradientSumsParams>;

  static void run(const Params& params, int threads) {
    const GradientSumsParams& p = params.shared;
    const std::vector<A> zeros(p.from.walk.channels);
    const Backward<T> back(p.from, params.options, zeros.data());
    for_tasks<T>(p.from.walk, params.options, threads, [&](i64 task, auto planar, auto kind) {
      const auto sum = [&](const auto store) {
        sum_task<A, decltype(planar)::value>(p.from.walk, task, p.partial, [&](const auto run) {
          return [=, factor = factor_of<T>(p.from.factors, run.sample)](int i, A& first, A& second) {
            const A g = back(kind, run.start + i, run.channel(i), factor);
            store(run.start + i, g);
            first = g * factor, second = first * (widen(back.x[run.start + i]) - back.mean[run.channel(i)]);
          };
        });
      };
      if (T* to = static_cast<T*>(p.g))
        sum([to](i64 at, A g) { to[at] = narrow<T>(g); });
      else
        sum([](i64, A) {});
    });
  }
};

template <class T>
struct Totals {
  using A = Accumulator<T>;
  using Params = CpuParams<TotalsParams>;

  static void run(const Params& params, int) {
    const TotalsParams& p = params.shared;
    for (int c = 0; c < p.channels; ++c) {
      double first = 0, second = 0;
      for (i64 part = 0; part < p.parts; ++part) {
        const A* pair = static_cast<const A*>(p.partial) + (part * p.channels + c) * 2;
        first += pair[0], second += pair[1];
      }
      params.options.wide_norm ? finish_channel<T, A>(p, c, first, second) : finish_channel<T, T>(p, c, first, second);
    }
  }
};

template <class T>
struct InputGradient {
  using A = Accumulator<T>;
  using Params = CpuParams<InputGradientParams>;

  static void run(const Params& params, int threads) {
    const InputGradientParams& p = params.shared;
    const WalkParams& w = p.from.walk;
    const Backward<T> back(p.from, params.options, nullptr);
    for_tasks<T>(w, params.options, threads, [&](i64 task, auto planar, auto kind) {
      for_runs<decltype(planar)::value>(w, task, [&](const auto run) {
        const A factor = factor_of<T>(p.from.factors, run.sample);
        const auto loop = [=, to = static_cast<T*>(p.grad_x)](const auto correction) {
#pragma omp simd
          for (int i = 0; i < run.length; ++i) {
            const int c = run.channel(i);
            const i64 at = run.start + i;
            to[at] = narrow<T>(back(kind, at, c, factor) * factor * back.scale[c] + correction(at, c));
          }
        };
        if (const A* slope = static_cast<const A*>(p.corrections))
          loop([=, offset = slope + w.channels](i64 at, int c) { return widen(back.x[at]) * slope[c] + offset[c]; });
        else
          loop([](i64, int) { return A(0); });
      });
    });
  }
};

template <template <class> class Kernel>
bool register_pass(const std::string& name) {
  return register_cpu_kernel<Kernel<bf16>>(name + "_bf16") && register_cpu_kernel<Kernel<fp16>>(name + "_fp16") &&
         register_cpu_kernel<Kernel<float>>(name + "_fp32") && register_cpu_kernel<Kernel<double>>(name + "_fp64");
}

[[maybe_unused]] const bool kRegistered =
    register_pass<Pointwise>("Pointwise") && register_pass<Statistics>("Statistics") &&
    register_pass<GradientSums>("GradientSums") && register_pass<Totals>("Totals") &&
    register_pass<InputGradient>("InputGradient");

}  // namespace
}  // namespace convfind

// The CPU's equivalents of csrc/cuda/passes/groupnorm.cuh: the same parameters and arithmetic.
#include <atomic>
#include <new>

#include "common/welford.cuh"
#include "cpu/dtype.h"
#include "cpu/kernels.h"
#include "cpu/passes.h"
#include "passes/group.cuh"

namespace convfind {
namespace {

// Threads take whole samples if there are enough, and else share each. The sums are the same either way.
template <class Inner, const char* Name>
struct EachSample {
  template <class A>
  struct Pass {
    using Params = PassParams<EachSampleParams<Inner>>;

    static void run(const Params& params, int threads) {
      const auto& p = params.shared;
      const CpuFunction pass = cpu_kernels().at(Name + std::string(is_same<A, float> ? "_fp32" : "_fp64")).function;
      const bool by_sample = p.samples % threads == 0 || p.samples >= 4 * threads;
      std::atomic<bool> lacked_memory = false;  // an exception must not leave a parallel loop
      parallel_for(p.samples, by_sample ? threads : 1, [&](i64 n) {
        PassParams<Inner> own{p.first, params.options};
        to_sample(own.shared, p.strides, n);
        try {
          pass(&own, by_sample ? 1 : threads);
        } catch (const std::bad_alloc&) {
          lacked_memory = true;
        }
      });
      if (lacked_memory) throw std::bad_alloc();
    }
  };
};

// Calls `body` with a zero of the image's type, and one of gamma's.
template <class A, class Body>
void with_types(const PassOptions& o, const Body& body) {
  with_type<A>(o.dtype, [&](auto zero) { o.wide_norm ? body(zero, A{}) : body(zero, zero); });
}

// Calls `body(channel)` for each group, where `channel(i)` gives its i-th.
template <class A, class Body>
void for_groups(const GroupParams& p, const PassOptions& o, const Body& body) {
  with_types<A>(o, [&](auto image, auto norm) {
    for (i64 n = 0; n < p.samples; ++n) {
      for (int first = 0; first < p.channels; first += p.width)
        body([&](int i) { return GroupChannel<decltype(image), decltype(norm)>{p, n, first + i}; });
    }
  });
}

template <class A>
struct GroupCoefficients {
  using Params = PassParams<GroupCoefficientsParams>;

  static void run(const Params& params, int) {
    const GroupParams& p = params.shared.group;
    for_groups<A>(p, params.options, [&](const auto& channel) {
      Welford<double> all = {};
      for (int i = 0; i < p.width; ++i) {
        const A* own = static_cast<const A*>(params.shared.statistics) + channel(i).at() + channel(i).n * p.channels;
        channel(i).coefficient(OWN_MEAN) = own[0];
        all += {p.pixels, {own[0] + channel(i).added()}, {own[p.channels] * p.pixels}};
      }
      for (int i = 0; i < p.width; ++i) channel(i).publish(all.mean[0], all.squares[0] / all.count);
    });
  }
};

template <class A>
struct GroupTotals {
  using Params = PassParams<GroupTotalsParams>;

  static void run(const Params& params, int) {
    const GroupParams& p = params.shared.group;
    for_groups<A>(p, params.options, [&](const auto& channel) {
      double group[2] = {};
      for (int i = 0; i < p.width; ++i) {
        double first = 0, second = 0;
        for (i64 part = channel(i).n * p.parts, end = part + p.parts; part < end; ++part) {
          const A* sums = static_cast<const A*>(params.shared.partial) + 2 * (part * p.channels + channel(i).c);
          first += sums[0], second += sums[1];
        }
        channel(i).begin(params.shared, first, second, group);
      }
      for (int i = 0; i < p.width; ++i) channel(i).finish(params.shared, group);
    });
  }
};

template <class A>
struct SampleTotals {
  using Params = PassParams<SampleTotalsParams>;

  static void run(const Params& params, int) {
    with_types<A>(params.options, [&](auto image, auto norm) {
      for (int c = 0; c < params.shared.channels; ++c) total_samples<decltype(image), decltype(norm)>(params.shared, c);
    });
  }
};

constexpr char kStatistics[] = "Statistics", kPointwise[] = "Pointwise", kGradientSums[] = "GradientSums",
               kInputGradient[] = "InputGradient";

[[maybe_unused]] const bool kRegistered =
    register_pass<EachSample<StatisticsParams, kStatistics>::Pass>("SampleStatistics") &&
    register_pass<EachSample<PointwiseParams, kPointwise>::Pass>("SamplePointwise") &&
    register_pass<EachSample<GradientSumsParams, kGradientSums>::Pass>("SampleGradientSums") &&
    register_pass<EachSample<InputGradientParams, kInputGradient>::Pass>("SampleInputGradient") &&
    register_pass<GroupCoefficients>("GroupCoefficients") && register_pass<GroupTotals>("GroupTotals") &&
    register_pass<SampleTotals>("SampleTotals");

}  // namespace
}  // namespace convfind

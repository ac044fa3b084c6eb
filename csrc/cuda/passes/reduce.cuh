// Adds up the partial results of a split reduction, always in the same order.
#pragma once

#include "common/bits.cuh"
#include "common/epilogue.cuh"
#include "common/fp8.cuh"
#include "common/welford_block.cuh"

namespace convfind {

// The total of `term(part)` over `parts`, for a block of `Slices` rows of `Lanes` threads. Each lane has a sum of its
// own and each slice takes every Slices-th part. The first slice receives the totals. `A` needs `+=`.
template <int Lanes, int Slices, class A, class Term>
DEVICE A sum_over_parts(int parts, const Term& term) {
  A total = {};
#pragma unroll 8
  for (int part = threadIdx.x / Lanes; part < parts; part += Slices) total += term(part);
  if constexpr (Slices > 1) {
    A* totals = reinterpret_cast<A*>(shared_memory());
    totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < Lanes) {
      UNROLLED (int slice = 1; slice < Slices; ++slice) total += totals[slice * Lanes + threadIdx.x];
    }
  }
  return total;
}

// partials[part][element] to `out`. An element's number splits into RANK coordinates; those past a limit are padding.
template <class Config>
struct SumPartials {
  using T = typename Config::T;
  using A = Accumulator<T>;
  static constexpr int RANK = Config::RANK, LANES = Config::LANES;

  struct Params {
    const A* partials;
    T* out;
    i64 count;
    int parts;
    i64 sizes[RANK], limits[RANK], strides[RANK];
  };

  static DEVICE void run(const Params& p) {
    using Index = select<Config::WIDE_INDICES, u64, u32>;
    const Index element = Index(blockIdx.x) * LANES + threadIdx.x % LANES;
    bool real = element < Index(p.count);
    Index rest = element, place = 0;
    UNROLLED (int axis = RANK - 1; axis >= 0; --axis) {
      const Index at = rest % Index(p.sizes[axis]);
      real &= at < Index(p.limits[axis]);
      place += at * Index(p.strides[axis]);
      rest /= Index(p.sizes[axis]);
    }
    release_next_kernel();
    await_previous_kernel();
    const A total = sum_over_parts<LANES, Config::SLICES, A>(
        real ? p.parts : 0, [&](int part) { return p.partials[part * p.count + element]; });
    if (real && threadIdx.x < LANES) p.out[place] = narrow<T>(total);
  }
};

// partials[part][pixel][channel] through the epilogue to a channels-last image, two channels a thread.
template <class Config>
struct FinishImage {
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  using Pair = Packet<T, 2>;

  struct Params {
    const float2* partials;
    Pair* out;
    u32 pairs, channels, pitch, parts;
    EpilogueParams epilogue;
    OperandScales scales;
  };

  static DEVICE void run(const Params& p) {
    const u32 pair = blockIdx.x * blockDim.x + threadIdx.x, channel = 2 * pair % p.channels;
    release_next_kernel();
    await_previous_kernel();
    if (pair >= p.pairs) return;
    const u64 at = (u64(2 * pair / p.channels) * p.pitch + channel) / 2;
    const auto low = Fused::channel(p.epilogue, channel), high = Fused::channel(p.epilogue, channel + 1);
    const Pair residual = Fused::HAS_RESIDUAL ? static_cast<const Pair*>(p.epilogue.residual)[at] : Pair{};
    float2 total = {};
#pragma unroll 8
    for (u32 part = 0; part < p.parts; ++part) {
      const float2 one = p.partials[part * p.pairs + pair];
      total = {total.x + one.x, total.y + one.y};
    }
    if constexpr (Config::FP8) total = {total.x * p.scales.of(channel), total.y * p.scales.of(channel + 1)};
    p.out[at] = {narrow<T>(Fused::apply(p.epilogue, total.x, low, widen(residual.values[0]))),
                 narrow<T>(Fused::apply(p.epilogue, total.y, high, widen(residual.values[1])))};
  }
};

// partials[part][channel] to the mean and the biased variance, for each of gridDim.y samples.
template <class Config>
struct FinishStatistics {
  using A = typename Config::T;
  static constexpr int LANES = Config::LANES, SLICES = Config::SLICES;
  static constexpr int LOADS = 9;  // in flight, so that one round covers two parts for each processor of an H100

  struct Params {
    const Welford<A>* partials;
    A* statistics;
    int parts, channels;
  };

  static DEVICE void run(const Params& p) {
    const int channel = blockIdx.x * LANES + threadIdx.x % LANES, slice = threadIdx.x / LANES;
    const int parts = channel < p.channels ? p.parts : 0;
    release_next_kernel();
    await_previous_kernel();
    Welford<A> total = {};
#pragma unroll 1
    for (int first = slice; first < parts; first += LOADS * SLICES) {
      Welford<A> loaded[LOADS] = {};
      UNROLLED (int i = 0; i < LOADS; ++i)
        if (const int part = first + i * SLICES; part < parts)
          loaded[i] = p.partials[(i64(blockIdx.y) * p.parts + part) * p.channels + channel];
      UNROLLED (int i = 0; i < LOADS; ++i) total += loaded[i];
    }
    merge_members(total, slice, SLICES, LANES);
    if (slice > 0 || channel >= p.channels) return;
    A* const own = p.statistics + 2 * i64(blockIdx.y) * p.channels;
    own[channel] = total.mean[0];
    own[p.channels + channel] = max_or_nan(total.squares[0] / total.count, A(0));
  }
};

// partials[sample][part][count] to sums[sample][count], in double precision. blockIdx.y is the sample.
template <class Config>
struct FinishSums {
  static constexpr int LANES = Config::LANES, SLICES = Config::SLICES;

  struct Params {
    const float* partials;
    float* sums;
    int parts, count;
  };

  static DEVICE void run(const Params& p) {
    const int at = blockIdx.x * LANES + threadIdx.x % LANES, slice = threadIdx.x / LANES;
    release_next_kernel();
    await_previous_kernel();
    double total = 0;
#pragma unroll 8
    for (int part = slice; at < p.count && part < p.parts; part += SLICES)
      total += p.partials[(i64(blockIdx.y) * p.parts + part) * p.count + at];
    merge_members(total, slice, SLICES, LANES);
    if (slice == 0 && at < p.count) p.sums[i64(blockIdx.y) * p.count + at] = float(total);
  }
};

}  // namespace convfind

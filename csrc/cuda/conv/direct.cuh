// The general fallback: a thread an output element, for any geometry, layout and float type.
// Backward-weights has few outputs, so blockIdx.y splits its rows into partial sums for passes/reduce.cuh.
#pragma once

#include "conv/direct_sum.cuh"

namespace convfind {

template <class Config>
struct Direct {
  using T = typename Config::T;
  using Index = select<Config::WIDE_INDICES, i64, int>;

  struct Params {
    const T *first, *second;  // the two inputs, in the order x, w, y
    void* out;
    DirectGeometry<Index> geometry;
    Index rows, rows_per_part;
    EpilogueParams epilogue;
  };

  static DEVICE void run(const Params& p) {
    const Index element = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (element >= p.geometry.count) return;
    const DirectSum<T, Index, Config::DIRECTION> sum(p.geometry, element);
    if constexpr (Config::DIRECTION == BWD_WEIGHTS) {
      const Index first = blockIdx.y * p.rows_per_part, end = min(first + p.rows_per_part, p.rows);
      static_cast<Accumulator<T>*>(p.out)[blockIdx.y * p.geometry.count + element] =
          sum.over_rows(p.first, p.second, first, end);
    } else {
      using Fused = Epilogue<Config>;
      const auto value =
          Config::DIRECTION == FWD ? sum.over_filter(p.first, p.second) : sum.over_filter(p.second, p.first);
      const auto residual = Fused::HAS_RESIDUAL ? widen(static_cast<const T*>(p.epilogue.residual)[element]) : 0;
      static_cast<T*>(p.out)[element] =
          narrow<T>(Fused::apply(p.epilogue, value, Fused::channel(p.epilogue, sum.at[1]), residual));
    }
  }
};

}  // namespace convfind

// Im2col and col2im on the GPU: a few neighbouring threads take each row of column_rows.cuh.
#pragma once

#include "conv/column_rows.cuh"

namespace convfind {

template <class Rows>
struct RowsOnThreads : Rows {
  static DEVICE void run(const typename Rows::Params& p) {
    const int lanes = p.geometry.lanes, row = blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes;
    if (row < p.geometry.rows) Rows::row(p, row, threadIdx.x % lanes, lanes);
  }
};

template <class Config>
using Im2col = RowsOnThreads<Im2colRows<typename Config::T, typename Config::T>>;
template <class Config>
using Col2im = RowsOnThreads<Col2imRows<typename Config::T, 4>>;

}  // namespace convfind

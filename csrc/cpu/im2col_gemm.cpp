// Im2col and col2im on the CPU. Columns are fp32 or fp64, because torch's CPU GEMM has no wider output for 16-bit
// types.
#include <algorithm>

#include "conv/column_rows.cuh"
#include "cpu/kernels.h"

namespace convfind {
namespace {

template <class Rows>
struct RowsOnTasks : Rows {
  static constexpr int kRowsPerTask = 64;

  static void run(const typename Rows::Params& p, int threads) {
    parallel_for(ceil_div(p.geometry.rows, kRowsPerTask), threads, [&p](int task) {
      const int first = task * kRowsPerTask, end = std::min(first + kRowsPerTask, p.geometry.rows);
      for (int row = first; row < end; ++row) Rows::row(p, row, 0, 1);
    });
  }
};

template <class T>
bool register_type(const std::string& type) {
  return register_cpu_kernel<RowsOnTasks<Im2colRows<T, Accumulator<T>>>>("im2col_" + type) &&
         register_cpu_kernel<RowsOnTasks<Col2imRows<T, 64>>>("col2im_" + type);
}

const bool kRegistered = register_type<bf16>("bf16") && register_type<fp16>("fp16") && register_type<float>("fp32") &&
                         register_type<double>("fp64");

}  // namespace
}  // namespace convfind

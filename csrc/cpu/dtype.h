// A tensor's type as a run-time value, so that one kernel serves all the types that it sums in the same precision.
#pragma once

#include "common/scalar.cuh"

namespace convfind {

// In the order of DTYPE_NAMES in core/problem.py.
enum Dtype { BF16, FP16, FP32, FP64 };

inline int bytes_of(int dtype) { return dtype == FP64 ? 8 : dtype == FP32 ? 4 : 2; }

// Calls `body` with a zero of the type, which must be one that is summed in A.
template <class A, class Body>
void with_type(int dtype, const Body& body) {
  if constexpr (is_same<A, float>) {
    if (dtype == BF16) return body(bf16{});
    if (dtype == FP16) return body(fp16{});
  }
  body(A{});
}

}  // namespace convfind

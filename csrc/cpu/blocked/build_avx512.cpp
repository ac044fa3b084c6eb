// The fp32 kernels for processors with AVX-512. Only the code between the pragmas may use those instructions.
#include "cpu/blocked/params.h"

#ifdef __x86_64__

#define BUILD avx512
namespace convfind::BUILD {
using Real = float;
constexpr int kVectorBytes = 64;
}  // namespace convfind::BUILD

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma"))), apply_to = function)
#include "cpu/blocked/build.h"
#pragma clang attribute pop
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512vl,avx512bw,avx512dq,fma")
#include "cpu/blocked/build.h"
#pragma GCC pop_options
#endif

namespace convfind {
const bool kRegistered = has_avx512() && register_build(BUILD::kKernels, "_fp32_avx512");
}

#endif

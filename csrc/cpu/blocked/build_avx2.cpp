// The fp32 kernels for processors with AVX2 and FMA. Only the code between the pragmas may use those instructions.
#include "cpu/blocked/params.h"

#ifdef __x86_64__

#define BUILD avx2
namespace convfind::BUILD {
using Real = float;
constexpr int kVectorBytes = 32;
}  // namespace convfind::BUILD

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#include "cpu/blocked/build.h"
#pragma clang attribute pop
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#include "cpu/blocked/build.h"
#pragma GCC pop_options
#endif

namespace convfind {
const bool kRegistered = has_avx2() && register_build(BUILD::kKernels, "_fp32") && (pass_loops<float> = &BUILD::kLoops);
}

#endif

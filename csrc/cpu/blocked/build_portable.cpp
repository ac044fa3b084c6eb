// The fp32 kernels for any processor, on 16-byte vectors. They also go by names of their own, so that tests reach them.
#include "cpu/blocked/params.h"

#define BUILD portable
namespace convfind::BUILD {
using Real = float;
constexpr int kVectorBytes = 16;
}  // namespace convfind::BUILD

#include "cpu/blocked/build.h"

namespace convfind {
const bool kRegistered = register_build(BUILD::kKernels, "_fp32_portable") && !has_avx2() &&
                         register_build(BUILD::kKernels, "_fp32") && (pass_loops<float> = &BUILD::kLoops);
}

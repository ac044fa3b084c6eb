// The fp64 kernels for any processor, on 16-byte vectors.
#include "cpu/blocked/params.h"

#define BUILD fp64
namespace convfind::BUILD {
using Real = double;
constexpr int kVectorBytes = 16;
}  // namespace convfind::BUILD

#include "cpu/blocked/build.h"

namespace convfind {
const bool kRegistered = register_build(BUILD::kKernels, "_fp64") && (pass_loops<double> = &BUILD::kLoops);
}

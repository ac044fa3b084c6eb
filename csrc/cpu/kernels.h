// The table of CPU kernels that plans call by name, and the thread pool that they share with torch.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace convfind {

using CpuFunction = void (*)(const void* params, int threads);

struct CpuKernel {
  CpuFunction function;
  size_t param_bytes;
};

std::map<std::string, CpuKernel>& cpu_kernels();

// `Kernel` has a `Params` struct and a static `run(const Params&, int threads)`.
template <class Kernel>
bool register_cpu_kernel(const std::string& name) {
  using Params = typename Kernel::Params;
  const auto function = [](const void* params, int threads) {
    Kernel::run(*static_cast<const Params*>(params), threads);
  };
  return cpu_kernels().emplace(name, CpuKernel{function, sizeof(Params)}).second;
}

// OpenMP's pool does not survive fork, so a forked child must run serially.
bool in_forked_child();

// Calls `body(i)` for each i below `count`.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  if (threads == 1 || count == 1 || in_forked_child()) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace convfind

#include "cpu/kernels.h"

#include <unistd.h>

namespace convfind {
namespace {
const pid_t kLoadingProcess = getpid();
}

std::map<std::string, CpuKernel>& cpu_kernels() {
  static std::map<std::string, CpuKernel> kernels;
  return kernels;
}

bool in_forked_child() { return getpid() != kLoadingProcess; }

}  // namespace convfind

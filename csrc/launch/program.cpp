#include "launch/program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace convfind {
namespace {

constexpr size_t kTensorMapBytes = 128;

// Puts back another GPU's context when a run ends. A thread that had none keeps ours.
struct ContextGuard {
  const Driver& driver;
  void* previous = nullptr;
  ~ContextGuard() {
    if (previous) driver.set_context(previous);
  }
};

}  // namespace

Program::Program(std::string label, const std::vector<uintptr_t>& entry_points, uintptr_t context)
    : label_(std::move(label)), context_(reinterpret_cast<void*>(context)) {
  if (entry_points.empty()) return;
  if (entry_points.size() * sizeof(uintptr_t) != sizeof(Driver)) throw std::invalid_argument("wrong entry point count");
  std::memcpy(&driver_, entry_points.data(), sizeof(Driver));
}

void Program::add_launch(std::string name, uintptr_t function, std::array<unsigned, 3> grid, unsigned threads,
                         unsigned shared_bytes, bool dependent, std::string params, std::vector<Patch> patches) {
  if (!driver_.launch) throw std::invalid_argument(label_ + ": a launch needs the CUDA driver");
  const LaunchConfig config{{grid[0], grid[1], grid[2]}, {threads, 1, 1}, shared_bytes, nullptr, nullptr, 0};
  add({label_, std::move(name), std::move(params), std::move(patches), nullptr, reinterpret_cast<void*>(function),
       config, dependent});
}

void Program::add_call(std::string kernel, std::string params, std::vector<Patch> patches) {
  const auto found = cpu_kernels().find(kernel);
  if (found == cpu_kernels().end()) throw std::invalid_argument(label_ + ": no CPU kernel is named " + kernel);
  if (found->second.param_bytes != params.size())
    throw std::invalid_argument(label_ + ": the plan and the Params of " + kernel + " differ in size");
  add({label_, std::move(kernel), std::move(params), std::move(patches), found->second.function, nullptr, {}, false});
}

void Program::add(Step step) {
  if (step.params.size() > kMaxParamBytes) throw std::invalid_argument(label_ + ": parameters exceed 4096 bytes");
  for (const auto& [place, buffer, offset, is_map] : step.patches) {
    if (place + (is_map ? kTensorMapBytes : sizeof(void*)) > step.params.size() || (is_map && step.call))
      throw std::invalid_argument(label_ + ": an address does not fit the parameters of " + step.name);
    buffers_needed_ = std::max(buffers_needed_, buffer + 1);
  }
  steps_.push_back(std::move(step));
}

void Program::check(int status, const std::string& label, const char* what) const {
  if (status == 0) return;
  const char* name = nullptr;
  driver_.error_name(status, &name);
  throw std::runtime_error(label + ": " + what + " failed with " + (name ? name : std::to_string(status)));
}

void Program::run(uintptr_t queue, const uintptr_t* buffers, size_t count) const {
  if (count < buffers_needed_) throw std::invalid_argument(label_ + ": too few buffers");
  ContextGuard guard{driver_};
  if (context_) {
    void* current = nullptr;
    check(driver_.get_context(&current), label_, "cuCtxGetCurrent");
    if (current != context_) {
      check(driver_.set_context(context_), label_, "cuCtxSetCurrent");
      guard.previous = current;
    }
  }

  alignas(64) char params[kMaxParamBytes];
  for (const Step& step : steps_) {
    std::memcpy(params, step.params.data(), step.params.size());
    for (const auto& [place, buffer, offset, is_map] : step.patches) {
      void* address = reinterpret_cast<void*>(buffers[buffer] + offset);
      if (is_map)
        check(driver_.replace_address(params + place, address), step.label, step.name.c_str());
      else
        std::memcpy(params + place, &address, sizeof(address));
    }
    if (step.call) {
      step.call(params, static_cast<int>(queue));
      continue;
    }
    LaunchAttribute dependent{kProgrammaticStreamSerialization, {1}};
    LaunchConfig config = step.config;
    config.stream = reinterpret_cast<void*>(queue);
    config.attributes = &dependent;
    config.attribute_count = step.dependent;
    void* arguments[] = {params};
    check(driver_.launch(&config, step.function, arguments, nullptr), step.label, step.name.c_str());
  }
}

}  // namespace convfind

// The few declarations of the CUDA driver's ABI that the launcher needs, so that it builds with no toolkit.
#pragma once

namespace convfind {

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Entry points, looked up by runtime/driver.py. Each returns a CUresult.
struct Driver {
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*replace_address)(void* tensor_map, void* address);
  int (*launch)(const LaunchConfig* config, void* function, void** params, void** extra);
  int (*error_name)(int error, const char** name);
};

}  // namespace convfind

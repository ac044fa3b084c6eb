// Memory for the CPU kernels: a few cache-sized buffers for each thread, and advice on pages for large outputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace convfind {

// Lays buffers out in one allocation, then runs tasks on threads that have such an allocation each.
class Arena {
 public:
  template <class T>
  struct Buffer {
    size_t offset;
    T* operator()(char* memory) const { return reinterpret_cast<T*>(memory + offset); }
  };

  template <class T>
  Buffer<T> add(size_t count) {
    const size_t offset = bytes_;
    bytes_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment + kGapBytes;
    gaps_.push_back(bytes_ - kGapBytes);
    return {offset};
  }

  // Calls `body(task, memory)` for each task below `count`. Idle threads take the next few tasks.
  void run(int64_t count, int threads, const std::function<void(int64_t, char*)>& body) const;

 private:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kGapBytes = 64;  // after each buffer, for AddressSanitizer to watch
  size_t bytes_ = 0;
  std::vector<size_t> gaps_;
};

// To be called before filling a large output. A fresh one would otherwise take a page fault every 4 KiB, which costs
// more than a memory-bound kernel.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace convfind

#include "cpu/blocked/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/kernels.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start))
#endif

namespace convfind {

void Arena::run(int64_t count, int threads, const std::function<void(int64_t, char*)>& body) const {
  const int64_t batch = std::max<int64_t>(1, count / (16 * threads));
  std::atomic<int64_t> next = 0;
  parallel_for(std::min<int64_t>(count, threads), threads, [&](int64_t) {
    const std::unique_ptr<char, decltype(&std::free)> memory(static_cast<char*>(std::aligned_alloc(kAlignment, bytes_)),
                                                             std::free);
    if (!memory) return;  // the other threads take its share
    for (const size_t gap : gaps_) ASAN_POISON_MEMORY_REGION(memory.get() + gap, kGapBytes);
    for (int64_t first; (first = next.fetch_add(batch)) < count;) {
      for (int64_t task = first; task < std::min(first + batch, count); ++task) body(task, memory.get());
    }
  });
  if (next < count) throw std::bad_alloc();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage,
                  end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace convfind

// A mock libcuda whose launches run on the CPU: blocks one after another, their threads as fibers.
// A warp runs until it blocks, so warps drift apart as far as their barriers let them.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <vector>

#include "launch/driver.h"

emulator::Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kMostSharedBytes = 227 << 10;

struct Thread {
  jmp_buf resume;
  bool started = false, done = false;
  unsigned exchanges = 0;
  std::vector<Deferred> open[3];
  std::deque<std::vector<Deferred>> committed[3];
};
struct Barrier {
  int arrived = 0;
  unsigned generation = 0;
};
struct Warp {
  Barrier barrier;
  WarpWords words[2];
};

std::vector<Thread> threads;
std::vector<Warp> warps;
Barrier barriers[16];
alignas(1024) unsigned char shared_bytes[kMostSharedBytes + 4096];
unsigned shared_size;
jmp_buf scheduler;
bool progress;
const char* error;
void (*kernel)(const void*);
const void* params;
void *context, *last_stream;

void meet(Barrier& barrier, int count, bool wait) {
  const unsigned generation = barrier.generation;
  progress = true;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (wait && barrier.generation == generation) yield(false);
}

void thread_main() {
  kernel(params);
  Thread& self = threads[threadIdx.x];
  if (!self.open[STORES].empty() || !self.committed[STORES].empty()) fail("a thread ended with a TMA store unfinished");
  self.done = progress = true;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void step(unsigned index) {
  static std::unique_ptr<char[]> stacks(new char[1024 * kStackBytes]);
  threadIdx = {index, 0, 0};
  if (_setjmp(scheduler)) return;
  if (threads[index].started) _longjmp(threads[index].resume, 1);
  threads[index].started = true;
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {stacks.get() + index * kStackBytes, 0, kStackBytes};
  makecontext(&fiber, thread_main, 0);
  setcontext(&fiber);
}

// Odd blocks take their warps in reverse, so that a race shows whichever side must come first.
void run_block(bool reversed) {
  threads.assign(blockDim.x, {});
  warps.assign((blockDim.x + 31) / 32, {});
  std::fill_n(barriers, 16, Barrier{});
  std::fill_n(shared_bytes, shared_size + 4096, 0xff);
  for (bool moved = true; moved && !error;) {
    moved = false;
    for (unsigned turn = 0; turn < warps.size(); ++turn) {
      const unsigned first = 32 * (reversed ? warps.size() - 1 - turn : turn);
      do {
        progress = false;
        for (unsigned i = first; i < std::min(first + 32, blockDim.x) && !error; ++i)
          if (!threads[i].done) step(i);
        moved |= progress;
      } while (progress);
    }
  }
  if (!error && std::any_of(threads.begin(), threads.end(), [](const Thread& t) { return !t.done; }))
    error = "a deadlock";
  if (std::count(shared_bytes + shared_size, shared_bytes + shared_size + 4096, 0xff) < 4096)
    error = "a write past shared memory";
}

}  // namespace

void fail(const char* why) {
  error = why;
  _longjmp(scheduler, 1);
}

void yield(bool made_progress) {
  progress |= made_progress;
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void barrier(int id, int count, bool wait) { meet(barriers[id], count, wait); }

const WarpWords& exchange(const unsigned (&mine)[8]) {
  Warp& warp = warps[threadIdx.x / 32];
  WarpWords& words = warp.words[threads[threadIdx.x].exchanges++ % 2];
  std::copy_n(mine, 8, words[threadIdx.x % 32]);
  meet(warp.barrier, std::min(32u, blockDim.x - threadIdx.x / 32 * 32), true);
  return words;
}

unsigned char* shared(unsigned address, unsigned bytes, unsigned alignment) {
  if (address % alignment) fail("a misaligned shared address");
  if (address > shared_size || bytes > shared_size - address) fail("an access past shared memory");
  return shared_bytes + address;
}

void defer(Queue queue, const Deferred& work) { threads[threadIdx.x].open[queue].push_back(work); }

void commit(Queue queue) {
  Thread& self = threads[threadIdx.x];
  self.committed[queue].emplace_back().swap(self.open[queue]);
}

void await(Queue queue, int pending) {
  for (auto& groups = threads[threadIdx.x].committed[queue]; int(groups.size()) > pending; groups.pop_front())
    for (const Deferred& work : groups.front()) work.function(work);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Kernels are built with -fsanitize=alignment, which calls this.
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }

void* last_launch_stream() { return last_stream; }

int cuCtxGetCurrent(void** current) { return *current = context, 0; }
int cuCtxSetCurrent(void* current) { return context = current, 0; }
int cuGetErrorName(int, const char** name) { return *name = error, 0; }

int cuTensorMapReplaceAddress(void* map, void* address) {
  if (size_t(map) % 64 || size_t(address) % 16) return error = "a misaligned tensor map", 1;
  return *static_cast<void**>(map) = address, 0;
}

int cuLaunchKernelEx(const convfind::LaunchConfig* config, void* function, void** arguments, void**) {
  gridDim = {config->grid[0], config->grid[1], config->grid[2]};
  blockDim = {config->block[0], 1, 1};
  shared_size = config->shared_bytes, last_stream = config->stream;
  kernel = reinterpret_cast<void (*)(const void*)>(function), params = arguments[0];
  const bool valid = gridDim.x && gridDim.y - 1 < 65535 && gridDim.z - 1 < 65535 && blockDim.x <= 1024 &&
                     shared_size <= kMostSharedBytes;
  error = !context ? "CUDA_ERROR_INVALID_CONTEXT" : !valid ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  for (unsigned z = 0; z < gridDim.z; ++z)
    for (unsigned y = 0; y < gridDim.y; ++y)
      for (unsigned x = 0; x < gridDim.x && !error; ++x) blockIdx = {x, y, z}, run_block((x + y + z) % 2);
  return error != nullptr;
}
}

// A mock libcuda whose launches run on the CPU: clusters one after another, their threads as fibers.
// A warp runs until it blocks, so warps drift apart as far as their barriers let them.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "launch/driver.h"

emulator::Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kMostSharedBytes = 227 << 10, kMostBlocks = 8;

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
struct Block {
  alignas(1024) unsigned char shared[kMostSharedBytes + 4096];
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[16];
  int alive;
  std::unique_ptr<char[]> stacks;
};

Block blocks[kMostBlocks], *block;
std::map<void*, unsigned> cluster_sizes;
Barrier cluster_barrier;
unsigned shared_size, cluster_size;
int alive;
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
  Thread& self = block->threads[threadIdx.x];
  if (!self.open[STORES].empty() || !self.committed[STORES].empty()) fail("a thread ended with a TMA store unfinished");
  self.done = progress = true;
  --block->alive, --alive;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void step(unsigned index) {
  threadIdx = {index, 0, 0};
  if (_setjmp(scheduler)) return;
  if (block->threads[index].started) _longjmp(block->threads[index].resume, 1);
  block->threads[index].started = true;
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {block->stacks.get() + index * kStackBytes, 0, kStackBytes};
  makecontext(&fiber, thread_main, 0);
  setcontext(&fiber);
}

void start(Block& one) {
  if (!one.stacks) one.stacks.reset(new char[1024 * kStackBytes]);
  one.threads.assign(blockDim.x, {});
  one.warps.assign((blockDim.x + 31) / 32, {});
  one.alive = blockDim.x;
  std::fill_n(one.barriers, 16, Barrier{});
  std::fill_n(one.shared, shared_size + 4096, 0xff);
}

// Gives each warp of the current block a turn. Odd blocks take them in reverse, so that a race shows whichever side
// must come first.
bool sweep() {
  const bool reversed = (blockIdx.x + blockIdx.y + blockIdx.z) % 2;
  bool moved = false;
  for (unsigned turn = 0, warps = block->warps.size(); turn < warps; ++turn) {
    const unsigned first = 32 * (reversed ? warps - 1 - turn : turn);
    do {
      progress = false;
      for (unsigned i = first; i < std::min(first + 32, blockDim.x) && !error; ++i)
        if (!block->threads[i].done) step(i);
      moved |= progress;
    } while (progress);
  }
  return moved;
}

// A block gets as far ahead of the others as it can.
void run_cluster(Index3 first) {
  std::for_each_n(blocks, cluster_size, start);
  alive = cluster_size * blockDim.x, cluster_barrier = {};
  for (bool moved = true; moved && alive && !error;) {
    moved = false;
    for (unsigned rank = 0; rank < cluster_size; ++rank) {
      block = blocks + rank, blockIdx = {first.x + rank, first.y, first.z};
      while (sweep()) moved = true;
    }
  }
  if (!error && alive) error = "a deadlock";
  for (unsigned rank = 0; rank < cluster_size; ++rank)
    if (std::count(blocks[rank].shared + shared_size, blocks[rank].shared + shared_size + 4096, 0xff) < 4096)
      error = "a write past shared memory";
}

}  // namespace

void fail(const char* why) {
  error = why;
  _longjmp(scheduler, 1);
}

void yield(bool made_progress) {
  progress |= made_progress;
  if (!_setjmp(block->threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void barrier(int id, int count, bool wait) { meet(block->barriers[id], count, wait); }

void meet_cluster() { meet(cluster_barrier, cluster_size * blockDim.x, true); }

InBlock::InBlock(unsigned rank) : own_(block - blocks) {
  if (rank >= cluster_size) fail("a block outside the cluster");
  if (!blocks[rank].alive) fail("an access to the shared memory of a block that has ended");
  block = blocks + rank;
}
InBlock::~InBlock() { block = blocks + own_; }

const WarpWords& exchange(const unsigned (&mine)[8]) {
  Warp& warp = block->warps[threadIdx.x / 32];
  WarpWords& words = warp.words[block->threads[threadIdx.x].exchanges++ % 2];
  std::copy_n(mine, 8, words[threadIdx.x % 32]);
  meet(warp.barrier, std::min(32u, blockDim.x - threadIdx.x / 32 * 32), true);
  return words;
}

unsigned char* shared(unsigned address, unsigned bytes, unsigned alignment) {
  if (address % alignment) fail("a misaligned shared address");
  if (address > shared_size || bytes > shared_size - address) fail("an access past shared memory");
  return block->shared + address;
}

void defer(Queue queue, const Deferred& work) { block->threads[threadIdx.x].open[queue].push_back(work); }

void commit(Queue queue) {
  Thread& self = block->threads[threadIdx.x];
  self.committed[queue].emplace_back().swap(self.open[queue]);
}

void await(Queue queue, int pending) {
  for (auto& groups = block->threads[threadIdx.x].committed[queue]; int(groups.size()) > pending; groups.pop_front())
    for (const Deferred& work : groups.front()) work.function(work);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Kernels are built with -fsanitize=alignment, which calls this.
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }

void* last_launch_stream() { return last_stream; }
void set_cluster_size(void* function, unsigned size) { cluster_sizes[function] = size; }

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
  cluster_size = std::max(1u, cluster_sizes[function]);
  const bool valid = gridDim.x && gridDim.y - 1 < 65535 && gridDim.z - 1 < 65535 && blockDim.x <= 1024 &&
                     shared_size <= kMostSharedBytes && cluster_size <= kMostBlocks && gridDim.x % cluster_size == 0;
  error = !context ? "CUDA_ERROR_INVALID_CONTEXT" : !valid ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  for (unsigned z = 0; z < gridDim.z; ++z)
    for (unsigned y = 0; y < gridDim.y; ++y)
      for (unsigned x = 0; x < gridDim.x && !error; x += cluster_size) run_cluster({x, y, z});
  return error != nullptr;
}
}

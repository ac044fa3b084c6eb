// What the warp-specialised Hopper kernels share: a ring of stages that TMA fills and wgmma drains.
// Consumers are the block's first warpgroups and the producer is its last.
#pragma once

#include "common/hopper.cuh"

namespace convfind {

// An operand in shared memory is rows of 128 bytes, or of `Row` = 64 or 32, under the swizzle of that width.
constexpr int ROW_BYTES = 128, BOX_BYTES = 64 * ROW_BYTES;

// A wgmma matrix descriptor. `group` is the distance between groups of 8 rows, and `block`, for an MN-major operand,
// that between runs of one row along M or N. The swizzle follows the address, so all three may be any whole number of
// rows.
template <int Row = ROW_BYTES>
DEVICE u64 describe_matrix(u32 address, u32 group = 8 * Row, u32 block = 64 * Row) {
  constexpr u32 SWIZZLE = Row == 128 ? 1 : Row == 64 ? 2 : 3;
  return u64((address & 0x3ffff) >> 4 | block >> 4 << 16) | u64(group >> 4 | SWIZZLE << 30) << 32;
}

// The descriptor of the matrix `bytes` further on.
DEVICE u64 advanced(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000ull) | u32(u32(descriptor) + (bytes >> 4));
}

// Where the 16-byte `unit` of a row lies in a swizzled buffer.
template <int Row = ROW_BYTES>
DEVICE u32 swizzled(int row, int unit) {
  return row * Row + (unit ^ row % 8 / (ROW_BYTES / Row)) * 16;
}

// The same value in every lane, in a way that lets the compiler keep it in a uniform register.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Whether this thread of the producer's warpgroup is the one that issues its loads.
DEVICE bool is_loader() { return warp_index() % 4 == 0 && elect_one(); }

// One thread's position in the ring. Each stage has a barrier that says it is full and one that says it is free.
// A cluster of two `Blocks` that need the same operand keeps in step: a stage is free once both have used it, and they
// take turns to load that operand for both.
template <int Stages, int Blocks = 1>
struct Ring {
  static constexpr int BYTES = 16 * Stages;
  u32 barriers;
  u32 stage = 0, lap = 0;

  DEVICE void initialise(int consumer_warps) const {
    UNROLLED (int s = 0; s < Stages; ++s)
      init_barrier(barriers + 16 * s, 1), init_barrier(barriers + 16 * s + 8, Blocks * consumer_warps);
  }
  static DEVICE void await_initialised() {
    if constexpr (Blocks > 1)
      sync_cluster();
    else
      __syncthreads();
  }

  // The producer waits for the stage to be free, and gets the barrier on which `bytes` of loads must land.
  DEVICE u32 fill(int bytes) const {
    await_barrier(barriers + 16 * stage + 8, lap ^ 1);
    arrive_expecting(barriers + 16 * stage, bytes);
    return barriers + 16 * stage;
  }

  // Whether this block loads the stage's operand that `Sharers` blocks need.
  template <int Sharers>
  DEVICE bool loads() const {
    return Sharers == 1 || (stage + lap * Stages + blockIdx.x) % 2 == 0;
  }

  // The producer's last call. It outlasts the other block's arrivals at these barriers.
  DEVICE void close() {
    if constexpr (Blocks > 1)
      for (int s = 0; s < Stages; ++s, advance()) await_barrier(barriers + 16 * stage + 8, lap ^ 1);
  }

  DEVICE void await_full() const { await_barrier(barriers + 16 * stage, lap); }
  DEVICE void release(u32 used) const {
    if constexpr (Blocks > 1) {
      if (threadIdx.x % 32 < Blocks) arrive_in_block(threadIdx.x % 32, barriers + 16 * used + 8);
    } else if (threadIdx.x % 32 == 0) {
      arrive(barriers + 16 * used + 8);
    }
  }

  DEVICE void advance() {
    if (++stage == Stages) stage = 0, lap ^= 1;
  }
  DEVICE void skip(u32 steps) {
    lap ^= (stage + steps) / Stages & 1;
    stage = (stage + steps) % Stages;
  }

  // Issues `multiply(stage, step)` for one or more steps, freeing each stage once the step after it is under way.
  // Calls `issued()` when the tensor cores have been given the last, and returns when they have finished.
  template <class Multiply, class Issued>
  DEVICE void drain(int steps, const Multiply& multiply, const Issued& issued) {
    drain(steps, [](u32, int) {}, multiply, issued);
  }

  // `prepare(stage, step)` may rewrite a stage first, while the step before it is being multiplied.
  template <class Prepare, class Multiply, class Issued>
  DEVICE void drain(int steps, const Prepare& prepare, const Multiply& multiply, const Issued& issued) {
    u32 previous = 0;
    for (int step = 0; step < steps; ++step) {
      await_full();
      prepare(stage, step);
      begin_wgmma();
      multiply(stage, step);
      commit_wgmma();
      await_wgmma<1>();
      if (step > 0) release(previous);
      previous = stage;
      advance();
    }
    issued();
    await_wgmma<0>();
    release(previous);
  }
};

// Ping-pong: two consumers take turns on the tensor cores, so that each one's epilogue hides behind the other's MMAs.
// It uses named barriers 1 and 2.
struct Turns {
  int consumer;
  DEVICE void begin() const {
    if (consumer == 1) pass();
  }
  DEVICE void await() const { sync_threads(1 + consumer, 256); }
  DEVICE void pass() const { arrive_threads(2 - consumer, 256); }
};

// Moves registers from the producer to the consumers, if an even share cannot hold their accumulators.
template <int Consumers, int Accumulators>
struct RegisterSplit {
  static constexpr bool NEEDED = Consumers > 1 && Accumulators > (Consumers == 2 ? 96 : 64);
  static constexpr int CONSUMER = Consumers == 3 ? 160 : Accumulators > 160 ? 232 : 224;
  static DEVICE void as_producer() {
    if constexpr (NEEDED) shrink_registers<Consumers == 2 ? 504 - 2 * CONSUMER : 32>();
  }
  static DEVICE void as_consumer() {
    if constexpr (NEEDED) grow_registers<CONSUMER>();
  }
};

}  // namespace convfind

// Forward and backward-data at stride 1 with few channels, in one to three dimensions.
//
// A block keeps all taps of TILE output channels in shared memory. A consumer sweeps a patch, wgmma's M side, through
// a run of planes, and each plane is loaded once with its halo. That plane adds to SLOTS output planes, one for each
// tap along the sweep, so those taps lie side by side along N. Three taps of 32 channels make N = 96, which shared
// memory can feed at the tensor cores' rate, as it cannot N = 32. After each step the oldest slot is complete and
// leaves, and the others move down. Consumers take turns step by step, so one stores while another multiplies.
#pragma once

#include "conv/sweep_sm90_output.cuh"

namespace convfind {

template <class Config>
struct SweepSm90 {
  using T = typename Config::T;
  using Stages = Ring<Config::STAGES>;
  using Output = SweepOutput<Config>;
  static constexpr bool FORWARD = Config::DIRECTION == FWD;
  static constexpr int TILE = Config::TILE, SLOTS = Config::SLOTS, CONSUMERS = Config::CONSUMERS;
  // A stage holds a chunk of the source's channels, of which a product takes a slice of 16.
  static constexpr int CHUNK = Config::CHUNK, CHUNKS = (16 * Config::SLICES + CHUNK - 1) / CHUNK;
  using Source = Patch<Config, 2 * CHUNK>;
  using Registers = RegisterSplit<CONSUMERS, (SLOTS + 2) * TILE / 2>;
  static_assert(CONSUMERS < 4 || !Registers::NEEDED, "four consumers must make do with an even share");
  using Sums = float[SLOTS * TILE / 2];

  // Shared memory. The filter is [chunk][tap within a plane][slot] boxes, which backward-data reads transposed.
  static constexpr int FILTER_ROW = 2 * (FORWARD ? CHUNK : TILE), BOX = 2 * TILE * CHUNK;
  static constexpr int CHUNK_BYTES = Source::TAPS * SLOTS * BOX,
                       STAGES_AT = (CHUNKS * CHUNK_BYTES + 1023) / 1024 * 1024;
  static constexpr int STAGE_BYTES = (Source::BYTES + 16 * CHUNK - 1) / (16 * CHUNK) * (16 * CHUNK);
  static constexpr int RING_AT = STAGES_AT + Config::STAGES * STAGE_BYTES;
  static_assert(RING_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Params {
    TensorMap source, filter;
    typename Output::Params output;
    Axes<u32> runs;
    Axes<int> origin;     // where a halo starts, from its patch
    Axes<int> tap_steps;  // from one tap to the next in the filter
    int first_tap;
    u32 span, channel_blocks, total_runs;
  };

  // A block's consumers take consecutive runs. A run past the last loads zeros and stores nothing.
  struct Share {
    u32 channel, team, stride;
    DEVICE Share(const Params& p)
        : channel(blockIdx.x % p.channel_blocks * TILE),
          team(blockIdx.x / p.channel_blocks),
          stride(gridDim.x / p.channel_blocks * CONSUMERS) {}
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = __shfl_sync(~0u, shared_address(shared_memory()), 0);  // or it is derived anew for each stage
    const int consumer = warp_index() / 4;
    Stages ring{shared + RING_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.source), prefetch_map(p.filter);
      ring.initialise(4);
      fence_async_proxy();
    }
    __syncthreads();
    if (consumer == CONSUMERS) {
      Registers::as_producer();
      if (is_loader()) produce(p, shared, ring);
    } else {
      Registers::as_consumer();
      consume(p, shared, ring, consumer);
    }
  }

  // Stages are filled in the order of the consumers' turns. Each part of the filter comes with the first that needs it.
  static DEVICE void produce(const Params& p, u32 shared, Stages ring) {
    const Share share(p);
    for (u32 first = share.team * CONSUMERS; first < p.total_runs; first += share.stride) {
      Axes<int> corners[CONSUMERS];
      UNROLLED (int i = 0; i < CONSUMERS; ++i) corners[i] = Source::corner_of(first + i, p.runs, p.span);
      if (first < share.stride) await_previous_kernel();
      for (int step = 0; step < p.span + SLOTS - 1; ++step) {
        UNROLLED (int i = 0; i < CONSUMERS; ++i) {
          const Axes<int>& at = corners[i];
          const bool with_filter = i == 0 && step < SLOTS && first < share.stride;
#pragma unroll 1
          for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
            const u32 full = ring.fill(Source::BYTES + (with_filter ? Source::TAPS * BOX : 0));
            load_box(shared + STAGES_AT + ring.stage * STAGE_BYTES, p.source, full, chunk * CHUNK,
                     at.column + p.origin.column, at.row + p.origin.row, at.plane + p.origin.plane + step, at.batch);
            if (with_filter) load_filter(p, shared, full, share.channel, chunk, step);
          }
        }
      }
    }
    release_next_kernel();
  }

  // The taps of one chunk that a run first needs at `step`.
  static DEVICE void load_filter(const Params& p, u32 shared, u32 full, int channel, int chunk, int step) {
    const u32 to = shared + chunk * CHUNK_BYTES + (SLOTS - 1 - step) * BOX;
#pragma unroll 1
    for (int i = 0; i < Source::TAPS; ++i) {
      const int tap =
          p.first_tap + step * p.tap_steps.plane + i / Config::S * p.tap_steps.row + i % Config::S * p.tap_steps.column;
      load_box(to + i * SLOTS * BOX, p.filter, full, FORWARD ? chunk * CHUNK : channel, tap,
               FORWARD ? channel : chunk * CHUNK);
    }
  }

  static DEVICE void consume(const Params& p, u32 shared, Stages ring, int consumer) {
    const Share share(p);
    await_previous_kernel();
    Output output(p.output, share.channel);
    if (consumer == CONSUMERS - 1) pass_turn(consumer);
    ring.skip(consumer * CHUNKS);

    Sums sums = {};
    for (u32 first = share.team * CONSUMERS; first < p.total_runs; first += share.stride) {
      output.begin_run(Source::corner_of(first + consumer, p.runs, p.span));
      for (int step = 0; step < p.span + SLOTS - 1; ++step, ring.skip((CONSUMERS - 1) * CHUNKS)) {
        if (step >= SLOTS - 1) output.begin_plane();
        multiply_live(sums, SLOTS - 1 - step, p.span + SLOTS - 2 - step, shared, ring, consumer);
        if (step >= SLOTS - 1) output.store_plane(sums);
        UNROLLED (int i = 0; i < SLOTS * TILE / 2; ++i)
          sums[i] = i < (SLOTS - 1) * TILE / 2 ? moved(sums[i + TILE / 2]) : 0;
      }
      if (Output::PER_SAMPLE && first + consumer < p.total_runs) output.end_part(first + consumer);
    }
    if (!Output::PER_SAMPLE) output.end_part(share.team * CONSUMERS + consumer);
  }

  static DEVICE void pass_turn(int consumer) { arrive_threads(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 256); }

  // Only slots `low` to `high` hold planes of this run. The rest may get anything, but leaving them out makes short
  // runs cheap.
  static DEVICE void multiply_live(Sums& sums, int low, int high, u32 shared, Stages& ring, int consumer) {
    if constexpr (SLOTS == 3) {
      if (low == 2) return multiply_some<2, 1>(sums, shared, ring, consumer);
      if (high == 0) return multiply_some<0, 1>(sums, shared, ring, consumer);
      if (low == 1) return multiply_some<1, 2>(sums, shared, ring, consumer);
      if (high == 1) return multiply_some<0, 2>(sums, shared, ring, consumer);
    }
    multiply<0>(sums, shared, ring, consumer);
  }

  // A copy that ptxas cannot merge with its source. It serialises products whose accumulators overlap in part.
  static DEVICE float moved(float sum) { return sum + 0.f; }

  template <int Low, int Slots>
  static DEVICE void multiply_some(Sums& sums, u32 shared, Stages& ring, int consumer) {
    constexpr int FIRST = Low * TILE / 2, COUNT = Slots * TILE / 2;
    float live[COUNT];
    UNROLLED (int i = 0; i < COUNT; ++i) live[i] = moved(sums[FIRST + i]);
    multiply<Low>(live, shared, ring, consumer);
    UNROLLED (int i = 0; i < SLOTS * TILE / 2; ++i)
      sums[i] = i >= FIRST && i < FIRST + COUNT ? moved(live[i - FIRST]) : 0;
  }

  // One turn, into the slots from `Low`.
  template <int Low, int Count>
  static DEVICE void multiply(float (&live)[Count], u32 shared, Stages& ring, int consumer) {
    constexpr int WHOLE_CHUNKS = Config::SLICES / (CHUNK / 16), SLICES_LEFT = Config::SLICES % (CHUNK / 16);
    const u64 halos = describe_matrix<2 * CHUNK>(shared + STAGES_AT, Source::GROUP),
              filters = describe_matrix<FILTER_ROW>(shared + Low * BOX, 8 * FILTER_ROW, BOX);
    u32 previous = 0;
    const auto take = [&](int chunk, int slices) {
      const u64 halo = advanced(halos, ring.stage * STAGE_BYTES), filter = advanced(filters, chunk * CHUNK_BYTES);
      ring.await_full();
      begin_wgmma();
      UNROLLED (int tap = 0; tap < Source::TAPS; ++tap)
        UNROLLED (int k = 0; k < slices; ++k)
          wgmma<T, false, !FORWARD>(live, advanced(halo, Source::start_of(tap) + 32 * k),
                                    advanced(filter, tap * SLOTS * BOX + (FORWARD ? 32 : 16 * FILTER_ROW) * k), true);
      commit_wgmma();
      if (chunk == CHUNKS - 1) pass_turn(consumer);
      if constexpr (CHUNKS > 1) await_wgmma<1>();
      if (chunk > 0) ring.release(previous);
      previous = ring.stage;
      ring.advance();
    };
    pin_registers(live);
    sync_threads(1 + consumer, 256);
#pragma unroll 1
    for (int chunk = 0; chunk < WHOLE_CHUNKS; ++chunk) take(chunk, CHUNK / 16);
    if constexpr (SLICES_LEFT > 0) take(WHOLE_CHUNKS, SLICES_LEFT);
    await_wgmma<0>();
    pin_registers(live);
    ring.release(previous);
  }
};

}  // namespace convfind

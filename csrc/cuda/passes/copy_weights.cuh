// Converts the type of several weights in one launch, and turns each between [channel][tap] and [tap][channel] order.
#pragma once

#include "common/ptx.cuh"
#include "common/scalar.cuh"

namespace convfind {

// A block takes `chunk` channels of one filter. If it turns them, that is through shared memory, so that both sides are
// walked in order. A weight that keeps its order is one filter with one tap.
template <class Config>
struct CopyWeights {
  using In = typename Config::InT;
  using Out = typename Config::OutT;
  static constexpr int THREADS = Config::THREADS, VECTOR = Config::VECTOR;
  static constexpr int LOADS = Config::TILE_ELEMENTS / VECTOR / THREADS;

  struct Weight {
    const In* source;
    Out* result;
    u32 first_block, channels, taps, chunk, chunks, to_channels_last;
  };
  struct Params {
    Weight weights[Config::WEIGHTS];
    int count;
  };

  template <class T, int Width>
  struct alignas(Width == 1 ? sizeof(T) : 16) Run {
    T values[Width];
  };

  // `Width` elements at a time, which are neighbours in the tensor that they are read from or written to.
  template <int Width>
  static DEVICE void copy(const Weight& w, u32 block) {
    using Loaded = Run<In, Width>;
    const u32 first = block % w.chunks * w.chunk, filter = block / w.chunks * w.channels * w.taps;
    const u32 width = min(w.chunk, w.channels - first), count = width * w.taps;
    const u32 reciprocal = ceil_div(1u << 31, width);  // exact for every i, at a fraction of a division's cost
    const bool turns = w.taps > 1, from_last = turns && !w.to_channels_last, to_last = turns && w.to_channels_last;
    In* const tile = reinterpret_cast<In*>(shared_memory());
    // Of the block's element number `i` in the order of one side: its place in the tile, and in the tensor.
    const auto places = [&](u32 i, bool channels_last) {
      if (!channels_last) return uint2{i, filter + first * w.taps + i};
      const u32 tap = u64(i) * reciprocal >> 31, c = i - tap * width;
      return uint2{c * w.taps + tap, filter + tap * w.channels + first + c};
    };
    const auto store = [&](u32 at, const Loaded& loaded) {
      Run<Out, Width> converted;
      UNROLLED (int e = 0; e < Width; ++e) converted.values[e] = narrow<Out>(widen(loaded.values[e]));
      *reinterpret_cast<Run<Out, Width>*>(w.result + at) = converted;
    };

    for (u32 start = threadIdx.x * Width; start < count; start += LOADS * THREADS * Width) {
      Loaded loaded[LOADS];
      const auto each = [&](const auto& visit) {
        UNROLLED (int j = 0; j < LOADS; ++j)
          if (const u32 i = start + j * THREADS * Width; i < count) visit(loaded[j], places(i, from_last));
      };
      each([&](Loaded& run, uint2 at) { run = *reinterpret_cast<const Loaded*>(w.source + at.y); });
      each([&](const Loaded& run, uint2 at) {
        if (!turns) return store(at.y, run);
        if (to_last) return void(*reinterpret_cast<Loaded*>(tile + at.x) = run);
        UNROLLED (int e = 0; e < Width; ++e) tile[at.x + e * w.taps] = run.values[e];
      });
    }
    if (!turns) return;
    __syncthreads();
    for (u32 i = threadIdx.x * Width; i < count; i += THREADS * Width) {
      const uint2 at = places(i, to_last);
      Loaded run;
      if (to_last) {
        UNROLLED (int e = 0; e < Width; ++e) run.values[e] = tile[at.x + e * w.taps];
      } else {
        run = *reinterpret_cast<const Loaded*>(tile + at.x);
      }
      store(at.y, run);
    }
  }

  static DEVICE void run(const Params& p) {
    int index = 0;
    while (index + 1 < p.count && p.weights[index + 1].first_block <= blockIdx.x) ++index;
    const Weight w = p.weights[index];
    release_next_kernel();
    await_previous_kernel();
    const u32 block = blockIdx.x - w.first_block;
    (w.channels | w.chunk) % VECTOR ? copy<1>(w, block) : copy<VECTOR>(w, block);
  }
};

}  // namespace convfind

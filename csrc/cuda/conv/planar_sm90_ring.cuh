// The ring of the planar Hopper kernels. A whole warpgroup fills it by cp.async, beside TMA, and consumers take the
// left operand through registers, where it can be turned or rounded.
#pragma once

#include "common/hopper_gather.cuh"
#include "common/pipeline_sm90.cuh"

namespace convfind {

// A contiguous tensor, whose pixels are numbered through the whole batch.
template <class T>
struct Planes {
  T* values;
  u32 channels, plane;

  DEVICE u32 offset_of(u32 pixel) const { return pixel / plane * channels * plane + pixel % plane; }
};

template <int Stages>
struct GatherRing : Ring<Stages> {
  using Base = Ring<Stages>;
  using Base::barriers, Base::stage, Base::lap;

  DEVICE void initialise(int consumer_warps) const {
    UNROLLED (int s = 0; s < Stages; ++s)
      init_barrier(barriers + 16 * s, 1 + 128), init_barrier(barriers + 16 * s + 8, consumer_warps);
  }

  // Every producer thread calls `copy()`, and the first also `load(barrier)`, which must bring `bytes` by TMA.
  template <class Load, class Copy>
  DEVICE void produce(int bytes, const Load& load, const Copy& copy) {
    await_barrier(barriers + 16 * stage + 8, lap ^ 1);
    if (threadIdx.x % 128 == 0) {
      arrive_expecting(barriers + 16 * stage, bytes);
      load(barriers + 16 * stage);
    }
    __syncwarp();
    copy();
    arrive_after_copies(barriers + 16 * stage);
    Base::advance();
  }

  static DEVICE void stop_producing() {
    release_next_kernel();
    commit_copies();
    await_copies<0>();
  }

  // Multiplies one or more steps of four slices. `fetch(a, stage, slice)` gives each row block's left operand, and
  // `right(stage, slice)` the other's descriptor. Half a step is fetched while the half before it is multiplied.
  // `CopiedRight` says that cp.async wrote the right operand.
  template <class T, bool TransposeB, bool CopiedRight, int Blocks, int Count, class Fetch, class Right>
  DEVICE void consume(float (&sums)[Blocks][Count], int steps, const Fetch& fetch, const Right& right) {
    u32 previous = 0;
    for (int step = 0; step < steps; ++step) {
      Base::await_full();
      if constexpr (CopiedRight) fence_async_proxy();
      UNROLLED (int first = 0; first < 4; first += 2) {
        u32 a[2][Blocks][4];
        UNROLLED (int k = 0; k < 2; ++k) {
          fetch(a[k], stage, first + k);
          if constexpr (sizeof(T) == 4) {
            UNROLLED (int i = 0; i < 4 * Blocks; ++i) a[k][i / 4][i % 4] = round_to_tf32(a[k][i / 4][i % 4]);
          }
        }
        begin_wgmma();
        UNROLLED (int k = 0; k < 2; ++k)
          UNROLLED (int m = 0; m < Blocks; ++m)
            wgmma_held<T, TransposeB>(sums[m], a[k][m], right(stage, first + k), step > 0 || first + k > 0);
        commit_wgmma();
        await_wgmma<1>();
        if (first == 0 && step > 0) Base::release(previous);
      }
      previous = stage;
      Base::advance();
    }
    await_wgmma<0>();
    Base::release(previous);
    UNROLLED (int m = 0; m < Blocks; ++m) pin_registers(sums[m]);
  }
};

}  // namespace convfind

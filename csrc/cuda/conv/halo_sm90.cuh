// Forward and backward-data at stride 1 from at most 64 source channels, where im2col would be bound by L2.
//
// A block keeps all taps of 64 output channels in shared memory, as wgmma's M side. A tile, the N side, is a strip of
// 8 x ROWS pixels. It is loaded once with its halo, and each tap is the same buffer seen from another first pixel.
// Two consumers take alternate tiles, and transpose their results on the way to a TMA store.
// With a prologue, which needs an output of the input's size, each rewrites its strip while the other multiplies.
#pragma once

#include "common/bits.cuh"
#include "common/epilogue.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/prologue.cuh"
#include "common/relay.cuh"
#include "common/welford_block.cuh"

namespace convfind {

template <class Config>
struct HaloSm90 {
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  using Stages = Ring<Config::STAGES>;
  static constexpr bool FORWARD = Config::DIRECTION == FWD;
  static constexpr int ROWS = Config::ROWS, R = Config::R, S = Config::S, TAPS = R * S;
  using Registers = RegisterSplit<2, 4 * ROWS>;
  // The residual, or `raw`, is loaded into the buffer where the tile will be staged.
  static constexpr bool RELAYS = Config::HAS_NORM_GRADIENT, LOADS_BESIDE = Fused::HAS_RESIDUAL || RELAYS;
  static_assert(!(Fused::HAS_RESIDUAL && RELAYS) && !Config::HAS_GATE && !Config::WRITES_MASK, "it has one buffer");
  using Channel = select<RELAYS, NormGradient<Config>, Affine<float>>;
  using Totals = select<RELAYS, Packet<float2, 2>, Welford<float, 2>>;  // of a thread's two channels
  static_assert(ROWS % 4 == 0, "statistics are taken four rows at a time");

  // Shared memory
  static constexpr int PITCH = (8 + (S - 1) * Config::DILATION_W) * ROW_BYTES;
  static constexpr int HALO_BYTES = (ROWS + (R - 1) * Config::DILATION_H) * PITCH,
                       STAGE_BYTES = (HALO_BYTES + 1023) / 1024 * 1024;
  static constexpr int TILE_BYTES = 8 * ROWS * ROW_BYTES;
  static constexpr int STAGES_AT = TAPS * BOX_BYTES, OUTPUT_AT = STAGES_AT + Config::STAGES * STAGE_BYTES;
  static constexpr int RING_AT = OUTPUT_AT + 2 * TILE_BYTES, BESIDE_BARRIERS_AT = RING_AT + Stages::BYTES;
  static_assert(BESIDE_BARRIERS_AT + 16 == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  struct Params {
    TensorMap source, filter, out, beside;
    u32 channels, height, width;  // of the output
    u32 channel_blocks, bands, strips, tiles;
    int origin_h, origin_w;  // where the halo starts, from its tile
    EpilogueParams epilogue;
    RelayParams relay;
    PrologueParams prologue;
  };

  struct Tile {
    int w, h, n;
    DEVICE Tile(const Params& p, u32 index)
        : w(index % p.strips * 8), h(index / p.strips % p.bands * ROWS), n(index / p.strips / p.bands) {}
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const u32 channel = blockIdx.x % p.channel_blocks * 64, first = blockIdx.x / p.channel_blocks,
              stride = gridDim.x / p.channel_blocks;
    const int warp = warp_index();
    Stages ring{shared + RING_AT};
    if (threadIdx.x == 0) {
      prefetch_map(p.source), prefetch_map(p.filter);
      ring.initialise(4);
      init_barrier(shared + BESIDE_BARRIERS_AT, 1), init_barrier(shared + BESIDE_BARRIERS_AT + 8, 1);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 8) {
      Registers::as_producer();
      if (!is_loader()) return;
      for (u32 index = first; index < p.tiles; index += stride, ring.advance()) {
        const Tile tile(p, index);
        const u32 full = ring.fill(HALO_BYTES + (index == first ? TAPS * BOX_BYTES : 0));
        load_box(shared + STAGES_AT + ring.stage * STAGE_BYTES, p.source, full, 0, tile.w + p.origin_w,
                 tile.h + p.origin_h, tile.n);
        for (int tap = 0; index == first && tap < TAPS; ++tap)
          load_box(shared + tap * BOX_BYTES, p.filter, full, FORWARD ? 0 : channel, FORWARD ? tap : TAPS - 1 - tap,
                   FORWARD ? channel : 0);
      }
      release_next_kernel();
    } else {
      Registers::as_consumer();
      consume(p, shared, ring, warp, channel, first, stride);
    }
  }

  static DEVICE void consume(const Params& p, u32 shared, Stages ring, int warp, u32 channel, u32 first, u32 stride) {
    const int consumer = warp / 4, lane = threadIdx.x % 32;
    const bool leader = threadIdx.x % 128 == 0;
    const u32 staged = shared + OUTPUT_AT + consumer * TILE_BYTES,
              beside_barrier = shared + BESIDE_BARRIERS_AT + 8 * consumer;
    const u32 own_channel = channel + warp % 4 * 16 + lane / 4;  // and the one 8 after it
    Channel own[2];
    UNROLLED (int half = 0; half < 2; ++half) {
      const u32 c = min(own_channel + 8 * half, p.channels - 1);
      if constexpr (RELAYS)
        own[half] = Channel::of(p.relay, c, p.channels);
      else
        own[half] = Fused::channel(p.epilogue, c);
    }
    Totals totals = {};
    const Turns turns{consumer};
    turns.begin();
    ring.skip(consumer);

    float sums[4 * ROWS];
    for (u32 index = first + consumer * stride, lap = 0; index < p.tiles; index += 2 * stride, lap ^= 1, ring.skip(2)) {
      const Tile tile(p, index);
      if (LOADS_BESIDE && leader) {
        await_stores<0>();
        arrive_expecting(beside_barrier, TILE_BYTES);
        load_box(staged, p.beside, beside_barrier, channel, tile.w, tile.h, tile.n);
      }
      if constexpr (Config::HAS_PROLOGUE) {
        ring.await_full();
        normalise(p, tile, shared_memory() + STAGES_AT + ring.stage * STAGE_BYTES, channel == 0);
        fence_async_proxy();
        sync_threads(3 + consumer, 128);
      }
      turns.await();
      ring.await_full();
      multiply(sums, shared, ring.stage);
      turns.pass();
      await_wgmma<0>();
      pin_registers(sums);
      ring.release(ring.stage);

      if constexpr (LOADS_BESIDE) {
        await_barrier(beside_barrier, lap);
      } else {
        if (leader) await_stores<0>();
        sync_threads(3 + consumer, 128);
      }
      stage(p, tile, sums, staged + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2), own, totals);
      fence_async_proxy();
      sync_threads(3 + consumer, 128);
      if (leader) {
        store_box(p.out, staged, channel, tile.w, tile.h, tile.n);
        commit_stores();
      }
    }
    if (leader) await_stores<0>();

    if constexpr (Fused::HAS_STATISTICS) merge_lanes<1, 4>(totals);
    UNROLLED (int half = 0; half < 2; ++half) {
      const bool writes = lane % 4 == 0 && own_channel + 8 * half < p.channels;
      const u32 at = (2 * first + consumer) * p.channels + own_channel + 8 * half;
      if constexpr (RELAYS) {
        float2 total = totals.values[half];
        UNROLLED (int apart = 1; apart < 4; apart *= 2)
          total = {total.x + __shfl_xor_sync(~0u, total.x, apart), total.y + __shfl_xor_sync(~0u, total.y, apart)};
        if (writes) static_cast<float2*>(p.epilogue.statistics)[at] = total;
      } else if constexpr (Fused::HAS_STATISTICS) {
        if (writes) static_cast<Welford<float>*>(p.epilogue.statistics)[at] = totals.channel(half);
      }
    }
  }

  // The padding stays zero.
  static DEVICE void normalise(const Params& p, const Tile& tile, u8* halo, bool writes) {
    using V = typename Prologue<Config>::V;
    constexpr u32 COLUMNS = PITCH / ROW_BYTES, PIXELS = HALO_BYTES / ROW_BYTES;
    const u32 unit = threadIdx.x % 8;
    if (8 * unit >= p.prologue.channels) return;
    const Prologue<Config> prologue(p.prologue, 8 * unit);
#pragma unroll 4
    for (u32 pixel = threadIdx.x % 128 / 8; pixel < PIXELS; pixel += 16) {
      const u32 row = pixel / COLUMNS + p.origin_h, column = pixel % COLUMNS + p.origin_w;
      const u32 h = tile.h + row, w = tile.w + column;
      if (h >= p.height || w >= p.width) continue;
      const u32 at = ((tile.n * p.height + h) * p.width + w) * p.prologue.channels + 8 * unit;
      V& place = *reinterpret_cast<V*>(halo + swizzled(pixel, unit));
      place = prologue.apply(p.prologue, place, writes && row < ROWS && column < 8, at);
    }
  }

  static DEVICE void multiply(float (&sums)[4 * ROWS], u32 shared, u32 stage) {
    const u64 filter = describe_matrix(shared), halo = describe_matrix(shared + STAGES_AT + stage * STAGE_BYTES, PITCH);
    begin_wgmma();
    UNROLLED (int tap = 0; tap < TAPS; ++tap)
      UNROLLED (int k = 0; k < Config::SLICES; ++k) {  // of 16 source channels
        const u32 shift = tap / S * Config::DILATION_H * PITCH + tap % S * Config::DILATION_W * ROW_BYTES;
        wgmma<T, !FORWARD, false>(sums, advanced(filter, tap * BOX_BYTES + (FORWARD ? 32 : 16 * ROW_BYTES) * k),
                                  advanced(halo, shift + 32 * k), tap > 0 || k > 0);
      }
    commit_wgmma();
  }

  // A thread has two channels of two adjacent columns in each row. `address` is its row for stmatrix.
  static DEVICE void stage(const Params& p, const Tile& tile, const float (&sums)[4 * ROWS], u32 address,
                           const Channel (&channels)[2], Totals& totals) {
    const u32 column = tile.w + threadIdx.x % 4 * 2;
    const u32 inside = (column < p.width ? 0xffffu : 0) | (column + 1 < p.width ? 0xffff0000u : 0);
    float2 own[2] = {};
    u32 recent[4][2];  // [row][channel]
    UNROLLED (int row = 0; row < ROWS; row += 2) {
      u32 pairs[4] = {};
      if constexpr (LOADS_BESIDE) load_matrices<true>(pairs, address + row * 8 * ROW_BYTES);
      UNROLLED (int i = 0; i < 4; ++i) {
        const float2 beside = unpack<T>(pairs[i]), sum = {sums[4 * row + 2 * i], sums[4 * row + 2 * i + 1]};
        const Channel channel = channels[i % 2];
        if constexpr (RELAYS) {
          pairs[i] = pack<T>(sum.x, sum.y);
          const float2 v = unpack<T>(pairs[i] & (tile.h + row + i / 2 < p.height ? inside : 0));
          channel.add(p.relay, own[i % 2], v.x, beside.x), channel.add(p.relay, own[i % 2], v.y, beside.y);
        } else {
          pairs[i] = recent[row % 4 + i / 2][i % 2] = pack<T>(Fused::apply(p.epilogue, sum.x, channel, beside.x),
                                                              Fused::apply(p.epilogue, sum.y, channel, beside.y));
        }
      }
      store_matrices<true>(address + row * 8 * ROW_BYTES, pairs);
      if constexpr (Fused::HAS_STATISTICS) {
        if (row % 4 == 2)
          totals.template add<8>(
              [&](int i, int c) { return i % 2 ? unpack<T>(recent[i / 2][c]).y : unpack<T>(recent[i / 2][c]).x; },
              [&](int i) { return (tile.h + row - 2 + i / 2 < p.height) & (column + i % 2 < p.width); });
      }
    }
    if constexpr (RELAYS) {
      UNROLLED (int half = 0; half < 2; ++half)
        totals.values[half].x += own[half].x, totals.values[half].y += own[half].y;
    }
  }
};

}  // namespace convfind

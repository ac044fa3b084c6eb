// Forward and backward-data on contiguous (NCHW) tensors by wgmma: pixels x output channels x (source channels x taps).
//
// Blocks are persistent. The source lies in shared memory as [channel][pixel], and the filter as in igemm_sm90.cuh.
// wgmma's rows may be any pixels, so each thread takes HELD consecutive ones: it reads them as one vector a channel,
// and stores them as one, straight from its accumulators.
// A pointwise source is copied in vectors. Any other is gathered pixel by pixel, which needs four-byte elements.
#pragma once

#include "common/bits.cuh"
#include "common/epilogue.cuh"
#include "conv/planar_sm90_ring.cuh"

namespace convfind {

template <class Config>
struct PlanarSm90 {
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  using Stages = GatherRing<Config::STAGES>;
  static constexpr bool POINTWISE = Config::POINTWISE, K_MAJOR = Config::K_MAJOR;
  static constexpr int RUN = ROW_BYTES / sizeof(T), VECTOR = Config::SOURCE_VECTOR;
  static constexpr int CONSUMERS = Config::CONSUMERS, ROW_BLOCKS = Config::ROW_BLOCKS, HELD = 2 * ROW_BLOCKS;
  static constexpr int TILE_M = 64 * ROW_BLOCKS * CONSUMERS, TILE_N = Config::TILE_N;
  using Registers = RegisterSplit<CONSUMERS, ROW_BLOCKS * TILE_N / 2>;
  using Sums = float[ROW_BLOCKS][TILE_N / 2];

  // Shared memory. The padding of both pitches spreads a warp's accesses over the banks.
  static constexpr int PITCH = (TILE_M + 8) * sizeof(T), FILTER_AT = RUN * PITCH;
  static constexpr int STAGE_BYTES = FILTER_AT + TILE_N * ROW_BYTES, TURNING_AT = Config::STAGES * STAGE_BYTES;
  static constexpr int TURNING_PITCH = 8 * HELD + 4, TURNING_BYTES = Config::OUTPUT_VECTORS ? 0 : 32 * TURNING_PITCH;
  static constexpr int BARRIERS_AT = TURNING_AT + 4 * CONSUMERS * TURNING_BYTES;
  static_assert(BARRIERS_AT + Stages::BYTES == Config::SHARED_BYTES, "the plan sizes shared memory differently");

  // Tap t of output position i reads the source at i * step + lower + t * spread.
  struct Axis {
    int outputs, size, taps, step, lower, spread;
  };
  struct Params {
    TensorMap filter;
    Planes<const T> source;
    Planes<T> output;
    u32 pixels, column_tiles, tiles, steps;
    Axis h, w;
    EpilogueParams epilogue;
  };

  static DEVICE void run(const Params& p) {
    const u32 shared = shared_address(shared_memory());
    const int warp = warp_index();
    const Stages ring{{shared + BARRIERS_AT}};
    if (threadIdx.x == 0) {
      prefetch_map(p.filter);
      ring.initialise(4 * CONSUMERS);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4 * CONSUMERS) {
      Registers::as_producer();
      produce(p, shared, ring, warp % 4);
    } else {
      Registers::as_consumer();
      consume(p, shared, ring, warp);
    }
  }

  static DEVICE u32 lane() { return threadIdx.x % 32; }

  // A warp copies a quarter of a step's channels, and a lane the same vectors of each.
  static DEVICE void produce(const Params& p, u32 shared, Stages ring, int warp) {
    constexpr int VECTORS = TILE_M / VECTOR, SLOTS = ceil_div(VECTORS, 32), ROWS = RUN / 4, ABSENT = 0x4000;
    const u32 own = shared + warp * ROWS * PITCH + lane() * VECTOR * sizeof(T);
    for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      const u32 column = tile % p.column_tiles * TILE_N;
      u32 offsets[SLOTS], places[SLOTS];  // without the tap's shift: the element, and its row and column
      UNROLLED (int s = 0; s < SLOTS; ++s) {
        const u32 pixel = tile / p.column_tiles * TILE_M + (32 * s + lane()) * VECTOR;
        if constexpr (POINTWISE) {
          offsets[s] = p.source.offset_of(pixel), places[s] = pixel < p.pixels ? 0 : ABSENT;
        } else {
          const u32 line = pixel / p.w.outputs, h = line % p.h.outputs * p.h.step, w = pixel % p.w.outputs * p.w.step;
          offsets[s] = line / p.h.outputs * p.source.channels * p.source.plane + h * p.w.size + w;
          places[s] = pixel < p.pixels ? h << 16 | w : ABSENT << 16;
        }
      }

      int c = 0, r = 0, s = 0;
      for (u32 step = 0; step < p.steps; ++step) {
        const u32 stage = ring.stage * STAGE_BYTES;
        const int dh = p.h.lower + r * p.h.spread, dw = p.w.lower + s * p.w.spread;
        const auto load = [&](u32 full) {
          const u32 to = shared + stage + FILTER_AT;
          if constexpr (K_MAJOR) {
            load_box(to, p.filter, full, c, r * p.w.taps + s, column);
          } else {
            UNROLLED (int i = 0; i < TILE_N / 64; ++i)
              load_box(to + i * BOX_BYTES, p.filter, full, column + 64 * i, 0, c);
          }
        };
        ring.produce(TILE_N * ROW_BYTES, load, [&] {
          UNROLLED (int slot = 0; slot < SLOTS; ++slot) {
            if (VECTORS % 32 && 32 * slot + lane() >= VECTORS) continue;
            const bool inside = POINTWISE
                                    ? places[slot] == 0
                                    : (places[slot] >> 16) + dh < p.h.size && (places[slot] & 0xffff) + dw < p.w.size;
            UNROLLED (int first = 0; first < ROWS; first += 8) {
              const u32 channel = c + warp * ROWS + first, shift = POINTWISE ? 0 : dh * p.w.size + dw;
              const bool real = inside && channel < p.source.channels;
              const T* from = p.source.values + (real ? offsets[slot] + shift + channel * p.source.plane : 0);
              UNROLLED (int row = first; row < first + 8; ++row, from += p.source.plane)
                copy_async<VECTOR * sizeof(T)>(own + stage + row * PITCH + 32 * slot * VECTOR * sizeof(T), from, real);
            }
          }
        });
        if (!POINTWISE && ++s < p.w.taps) continue;
        s = 0;
        if (POINTWISE || ++r == p.h.taps) r = 0, c += RUN;
      }
    }
    Stages::stop_producing();
  }

  static DEVICE void consume(const Params& p, u32 shared, Stages ring, int warp) {
    constexpr int PER_WORD = 4 / sizeof(T);
    using Words = Packet<u32, HELD / PER_WORD>;
    const u8* own = shared_memory() + lane() % 4 * PER_WORD * PITCH + (8 * warp + lane() / 4) * sizeof(Words);
    const u64 filters = describe_matrix(shared + FILTER_AT);
    const auto fetch = [&](u32(&a)[ROW_BLOCKS][4], u32 stage, int slice) {
      UNROLLED (int half = 0; half < 2; ++half) {
        const u8* row = own + stage * STAGE_BYTES + (8 * slice + 4 * half) * PER_WORD * PITCH;
        const Words low = *reinterpret_cast<const Words*>(row);
        if constexpr (PER_WORD == 1) {
          UNROLLED (int i = 0; i < HELD; ++i) a[i / 2][2 * half + i % 2] = low.values[i];
        } else {
          const Words high = *reinterpret_cast<const Words*>(row + PITCH);
          UNROLLED (int i = 0; i < HELD; ++i)
            a[i / 2][2 * half + i % 2] = __byte_perm(low.values[i / 2], high.values[i / 2], i % 2 ? 0x7632 : 0x5410);
        }
      }
    };
    const auto right = [&](u32 stage, int slice) {
      return advanced(filters, stage * STAGE_BYTES + (K_MAJOR ? 32 : 16 * ROW_BYTES) * slice);
    };

    Sums sums = {};  // see `wgmma`
    for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      ring.template consume<T, !K_MAJOR, false>(sums, p.steps, fetch, right);
      const u32 pixel = tile / p.column_tiles * TILE_M + 8 * HELD * warp, column = tile % p.column_tiles * TILE_N;
      if constexpr (Config::OUTPUT_VECTORS)
        store_vectors(p, sums, pixel + lane() / 4 * HELD, column + lane() % 4 * 2);
      else
        store_singly(p, sums, pixel, column,
                     reinterpret_cast<float*>(shared_memory() + TURNING_AT + warp * TURNING_BYTES));
    }
  }

  // This thread's pixels of channel `8 (i / 2) + 2 (lane % 4) + i % 2`.
  static DEVICE Packet<float, HELD> held(const Sums& sums, int i) {
    Packet<float, HELD> values;
    UNROLLED (int j = 0; j < HELD; ++j) values.values[j] = sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
    return values;
  }

  template <int Count>
  static DEVICE void finish(const Params& p, Packet<float, Count> sums, u32 offset, u32 channel) {
    using Vector = Packet<T, Count>;
    const auto affine = Fused::channel(p.epilogue, channel);
    offset += channel * p.output.plane;
    Vector vector = {};
    if constexpr (Fused::HAS_RESIDUAL)
      vector = *reinterpret_cast<const Vector*>(static_cast<const T*>(p.epilogue.residual) + offset);
    UNROLLED (int j = 0; j < Count; ++j)
      sums.values[j] = Fused::apply(p.epilogue, sums.values[j], affine, widen(vector.values[j]));
    if constexpr (sizeof(T) == 2 && Count > 1) {
      Packet<u32, Count / 2> pairs;
      UNROLLED (int j = 0; j < Count / 2; ++j) pairs.values[j] = pack<T>(sums.values[2 * j], sums.values[2 * j + 1]);
      *reinterpret_cast<decltype(pairs)*>(p.output.values + offset) = pairs;
    } else {
      UNROLLED (int j = 0; j < Count; ++j) vector.values[j] = narrow<T>(sums.values[j]);
      *reinterpret_cast<Vector*>(p.output.values + offset) = vector;
    }
  }

  static DEVICE void store_vectors(const Params& p, const Sums& sums, u32 pixel, u32 column) {
    const u32 offset = p.output.offset_of(pixel);
    UNROLLED (int i = 0; i < TILE_N / 4; ++i) {
      const u32 channel = column + i / 2 * 8 + i % 2;
      if (pixel < p.pixels && channel < p.output.channels) finish(p, held(sums, i), offset, channel);
    }
  }

  // For planes that vectors do not divide. Eight channels at a time go through the warp's own buffer, so that its lanes
  // then run along the pixels.
  static DEVICE void store_singly(const Params& p, const Sums& sums, u32 first_pixel, u32 column, float* buffer) {
    constexpr int PIXELS = 8 * HELD;
    const u32 pixel = first_pixel + lane() % PIXELS, offset = p.output.offset_of(pixel);
    UNROLLED (int group = 0; group < TILE_N / 8; ++group) {
      __syncwarp();
      UNROLLED (int i = 0; i < 2; ++i)
        reinterpret_cast<Packet<float, HELD>*>(buffer + (lane() % 4 * 2 + i) * TURNING_PITCH)[lane() / 4] =
            held(sums, 2 * group + i);
      __syncwarp();
      UNROLLED (int first = 0; first < 8; first += 32 / PIXELS) {
        const u32 row = first + lane() / PIXELS;
        const float sum = buffer[row * TURNING_PITCH + lane() % PIXELS];
        if (pixel < p.pixels && column + 8 * group < p.output.channels)
          finish<1>(p, {sum}, offset, column + 8 * group + row);
      }
    }
  }
};

}  // namespace convfind

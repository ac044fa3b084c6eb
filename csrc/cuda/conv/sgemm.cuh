// A batched matrix product in true fp32, whatever torch's matmul flags say: out[m][n] = sum over depth of a[m] * b[n].
//
// A block computes ROWS x COLUMNS outputs, a warp 32 x 64 and a thread 8 x 8, so that four 16-byte loads from shared
// memory feed 64 multiply-adds. A ring of stages is filled by cp.async, which also turns an operand whose depth is its
// inner axis. blockIdx.y is the matrix, and blockIdx.z a part of the depth with an output of its own.
#pragma once

#include "common/ptx.cuh"

namespace convfind {

// `pitch` is a multiple of 4, and the buffer covers it. What lies beyond `size` only reaches outputs that nobody reads.
struct GemmOperand {
  const float* data;
  i64 batch_stride;
  int pitch, size;
};

template <class Config>
struct Sgemm {
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, THREADS = ROWS * COLUMNS / 64;
  static constexpr int DEPTH = 16, STAGES = 3;
  static constexpr int SKEW = 4;  // spreads a turning copy over all banks
  static constexpr int A_FLOATS = DEPTH * (ROWS + SKEW), STAGE_FLOATS = A_FLOATS + DEPTH * (COLUMNS + SKEW);

  struct Params {
    GemmOperand a, b;
    float* out;
    i64 out_stride;
    int out_pitch, depth, depth_per_part, accumulate;
  };

  // Copies one operand's share of each stage into shared[depth][Width + SKEW].
  template <int Width, bool DepthInner>
  struct Loader {
    static constexpr int LINE = DepthInner ? 8 : Width / 4, LINES = THREADS / LINE;
    const float* from;
    int pitch, room;  // `room` counts the rows or columns that exist from this thread's first on
    u32 to;

    DEVICE Loader(const GemmOperand& operand, int first, int depth, u32 shared) : pitch(operand.pitch) {
      const int outer = threadIdx.x / LINE, inner = threadIdx.x % LINE;
      const int along = DepthInner ? outer : 4 * inner, down = DepthInner ? inner : outer;
      from = operand.data + blockIdx.y * operand.batch_stride +
             (DepthInner ? i64(first + along) * pitch + depth + down : i64(depth + down) * pitch + first + along);
      room = operand.size - first - along;
      to = shared + 4 * (down * (Width + SKEW) + along);
    }

    DEVICE void copy(int stage, int depth_left) {
      const u32 base = to + 4 * STAGE_FLOATS * stage;
      if constexpr (DepthInner) {
        UNROLLED (int along = 0; along < Width; along += LINES) {
          UNROLLED (int down = 0; down < DEPTH; down += LINE) {
            const bool real = along < room && int(threadIdx.x % LINE) + down < depth_left;
            copy_async<4>(base + 4 * (down * (Width + SKEW) + along), from + along * pitch + down, real);
          }
        }
        from += DEPTH;
      } else {
        UNROLLED (int down = 0; down < DEPTH; down += LINES) {
          const bool real = room > 0 && int(threadIdx.x / LINE) + down < depth_left;
          copy_async<16>(base + 4 * down * (Width + SKEW), from + down * pitch, real);
        }
        from += DEPTH * pitch;
      }
    }
  };

  // Two runs of four values, `Gap` apart, so that a warp's loads are contiguous.
  template <int Gap>
  static DEVICE void load_eight(float (&values)[8], const float* from) {
    UNROLLED (int half = 0; half < 2; ++half) {
      const float4 v = *reinterpret_cast<const float4*>(from + half * Gap);
      values[4 * half] = v.x, values[4 * half + 1] = v.y, values[4 * half + 2] = v.z, values[4 * half + 3] = v.w;
    }
  }

  static DEVICE void run(const Params& p) {
    const int across = ceil_div(p.b.size, COLUMNS);
    const int first_row = blockIdx.x / across * ROWS, first_column = blockIdx.x % across * COLUMNS;
    const int start = blockIdx.z * p.depth_per_part, depth = min(p.depth - start, p.depth_per_part);
    const float* shared = reinterpret_cast<const float*>(shared_memory());
    Loader<ROWS, Config::A_DEPTH_INNER> a(p.a, first_row, start, shared_address(shared));
    Loader<COLUMNS, Config::B_DEPTH_INNER> b(p.b, first_column, start, shared_address(shared + A_FLOATS));
    const auto fill = [&](int stage, int depth_left) {
      if (depth_left > 0) a.copy(stage, depth_left), b.copy(stage, depth_left);
      commit_copies();
    };
    UNROLLED (int stage = 0; stage < STAGES - 1; ++stage) fill(stage, depth - stage * DEPTH);

    // Multiply.
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / (COLUMNS / 64) * 32 + lane % 2 * 4 + lane / 16 * 8;
    const int column = warp % (COLUMNS / 64) * 64 + lane / 2 % 8 * 4;
    float sums[8][8] = {};
    for (int left = depth, stage = 0; left > 0; left -= DEPTH, stage = stage == STAGES - 1 ? 0 : stage + 1) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fill(stage == 0 ? STAGES - 1 : stage - 1, left - (STAGES - 1) * DEPTH);
      const float* tile = shared + stage * STAGE_FLOATS;
      UNROLLED (int step = 0; step < DEPTH; ++step) {
        float left_values[8], right_values[8];
        load_eight<16>(left_values, tile + step * (ROWS + SKEW) + row);
        load_eight<32>(right_values, tile + A_FLOATS + step * (COLUMNS + SKEW) + column);
        UNROLLED (int i = 0; i < 8; ++i) {
          UNROLLED (int j = 0; j < 8; ++j) sums[i][j] += left_values[i] * right_values[j];
        }
      }
    }

    // Store.
    float* out = p.out + (blockIdx.z * gridDim.y + blockIdx.y) * p.out_stride;
    UNROLLED (int i = 0; i < 8; ++i) {
      UNROLLED (int j = 0; j < 8; j += 4) {
        const int m = first_row + row + i % 4 + i / 4 * 16, n = first_column + column + j * 8;
        if (m >= p.a.size || n >= p.b.size) continue;
        float4& to = *reinterpret_cast<float4*>(out + i64(m) * p.out_pitch + n);
        const float4 old = p.accumulate ? to : float4{};
        to = {old.x + sums[i][j], old.y + sums[i][j + 1], old.z + sums[i][j + 2], old.w + sums[i][j + 3]};
      }
    }
  }
};

}  // namespace convfind

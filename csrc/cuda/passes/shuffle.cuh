// Depth to space: deals each run of a channels-last pixel's channels out to the pixels of a block.
//
// A thread reads as many vectors as a block has pixels, turns them in its registers, and writes one to each pixel.
#pragma once

#include "common/bits.cuh"
#include "passes/walk.cuh"

namespace convfind {

template <class Config>
struct Shuffle {
  static constexpr int LANES = 16 / Config::ELEMENT_BYTES;
  using V = Packet<Bits<Config::ELEMENT_BYTES>, LANES>;

  struct Params {
    const V* deep;
    V* wide;
    i64 count;                   // of threads
    u32 vectors, height, width;  // those of a pixel of `wide`, and the sides of `deep`
  };

  static DEVICE void run(const Params& p) {
    constexpr int D = Config::DEPTH, H = Config::HEIGHT, W = Config::WIDTH, BLOCK = D * H * W;
    const i64 index = i64(blockIdx.x) * PASS_THREADS + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (index >= p.count) return;
    const u32 pixel = index / p.vectors, column = index - i64(pixel) * p.vectors;
    const u32 line = pixel / p.width, plane = line / p.height;
    V held[BLOCK];
    UNROLLED (int i = 0; i < BLOCK; ++i) held[i] = p.deep[index * BLOCK + i];
    UNROLLED (int at = 0; at < BLOCK; ++at) {
      V dealt;
      UNROLLED (int c = 0; c < LANES; ++c)
        dealt.values[c] = held[(c * BLOCK + at) / LANES].values[(c * BLOCK + at) % LANES];
      const i64 row = (i64(plane) * D + at / (H * W)) * p.height * H + line % p.height * H + at / W % H;
      p.wide[(row * p.width * W + pixel % p.width * W + at % W) * p.vectors + column] = dealt;
    }
  }
};

}  // namespace convfind

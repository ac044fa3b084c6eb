// The transforms round Winograd's products in fp32: a thread a tile and channel, or a filter.
//
// Each of a tile's (TILE + 2)^2 positions has a matrix of its own, which sgemm.cuh multiplies. Its inner axis is that
// of the image, tiles if it is planar and else channels, so both sides of a transform coalesce in either layout.
#pragma once

#include "common/epilogue.cuh"
#include "conv/winograd_transforms.cuh"

namespace convfind {

// Tiles `first` to `first + count` of an image, and their matrices.
struct TileGeometry {
  i64 position_stride;
  int pitch, strides[4], channels, height, width;
  int top, left;  // where the first tile starts
  int tiles_down, tiles_across, first, count;
};

template <class Config>
struct ThreadTile {
  bool real;
  int channel, top, left;
  i64 in_image, in_matrix;

  DEVICE ThreadTile(const TileGeometry& g) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, length = Config::PLANAR ? g.count : g.channels;
    const u32 outer = index / length, inner = index % length, tile = g.first + (Config::PLANAR ? inner : outer);
    const u32 row = tile / g.tiles_across;
    real = outer < (Config::PLANAR ? g.channels : g.count);
    channel = Config::PLANAR ? outer : inner;
    top = g.top + row % g.tiles_down * Config::TILE;
    left = g.left + tile % g.tiles_across * Config::TILE;
    in_image = i64(row / g.tiles_down) * g.strides[0] + i64(channel) * g.strides[1] + i64(top) * g.strides[2] +
               i64(left) * g.strides[3];
    in_matrix = i64(outer) * g.pitch + inner;
  }

  DEVICE bool inside(const TileGeometry& g, int row, int column) const {
    return u32(top + row) < u32(g.height) && u32(left + column) < u32(g.width);
  }
  DEVICE i64 at(const TileGeometry& g, int row, int column) const {
    return in_image + i64(row) * g.strides[2] + i64(column) * g.strides[3];
  }
};

// B' x B, or with GRADIENT, A y A'.
template <class Config>
struct WinogradInput {
  static constexpr int TILE = Config::TILE, SIDE = TILE + 2;
  using Transform = select<Config::GRADIENT, OutputGradientTransform<TILE, float>, InputTransform<TILE, float>>;

  struct Params {
    const float* image;
    float* matrices;
    TileGeometry geometry;
  };

  static DEVICE void run(const Params& p) {
    const TileGeometry& g = p.geometry;
    const ThreadTile<Config> tile(g);
    if (!tile.real) return;
    transform_square<Transform, float>(
        [&](int row, int column) {
          return tile.inside(g, row, column) ? __ldg(p.image + tile.at(g, row, column)) : 0.f;
        },
        [&](int row, const float (&values)[SIDE]) {
          UNROLLED (int i = 0; i < SIDE; ++i)
            p.matrices[(row * SIDE + i) * g.position_stride + tile.in_matrix] = values[i];
        });
  }
};

// A' m A and the epilogue. With WHOLE_ROWS, each row of a tile is one aligned vector of the output.
template <class Config>
struct WinogradOutput {
  static constexpr int TILE = Config::TILE, SIDE = TILE + 2;
  using Fused = Epilogue<Config>;

  struct Params {
    float* image;
    const float* matrices;
    TileGeometry geometry;
    EpilogueParams epilogue;
  };

  static DEVICE void run(const Params& p) {
    const TileGeometry& g = p.geometry;
    const ThreadTile<Config> tile(g);
    if (!tile.real) return;
    const auto channel = Fused::channel(p.epilogue, tile.channel);
    const auto finish = [&](float sum, i64 at) {
      const float residual = Fused::HAS_RESIDUAL ? static_cast<const float*>(p.epilogue.residual)[at] : 0.f;
      return Fused::apply(p.epilogue, sum, channel, residual);
    };
    transform_square<OutputTransform<TILE, float>, float>(
        [&](int row, int column) {
          return __ldg(p.matrices + (row * SIDE + column) * g.position_stride + tile.in_matrix);
        },
        [&](int row, const float (&sums)[TILE]) {
          if constexpr (Config::WHOLE_ROWS) {
            if (!tile.inside(g, row, 0)) return;
            const i64 at = tile.at(g, row, 0);
            *reinterpret_cast<float4*>(p.image + at) = {finish(sums[0], at), finish(sums[1], at + 1),
                                                        finish(sums[2], at + 2), finish(sums[3], at + 3)};
          } else {
            UNROLLED (int i = 0; i < TILE; ++i) {
              if (tile.inside(g, row, i)) p.image[tile.at(g, row, i)] = finish(sums[i], tile.at(g, row, i));
            }
          }
        });
  }
};

// G w G' into matrices[position][filter][channel], or with GRADIENT, G' u G of the sum of `parts` such sets.
template <class Config>
struct WinogradFilter {
  static constexpr int TILE = Config::TILE, SIDE = TILE + 2;

  struct Params {
    float *filter, *matrices;
    i64 position_stride;
    int pitch, strides[4], filters, channels, parts;
  };

  static DEVICE void run(const Params& p) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, k = index / p.channels, c = index % p.channels;
    if (k >= p.filters) return;
    float* filter = p.filter + i64(k) * p.strides[0] + i64(c) * p.strides[1];
    float* matrices = p.matrices + i64(k) * p.pitch + c;
    if constexpr (Config::GRADIENT) {
      float sums[SIDE * SIDE] = {};
      for (int part = 0; part < p.parts; ++part, matrices += SIDE * SIDE * p.position_stride) {
        UNROLLED (int i = 0; i < SIDE * SIDE; ++i) sums[i] += matrices[i * p.position_stride];
      }
      transform_square<FilterGradientTransform<TILE, float>, float>(
          [&](int row, int column) { return sums[row * SIDE + column]; },
          [&](int r, const float (&taps)[3]) {
            UNROLLED (int s = 0; s < 3; ++s) filter[r * p.strides[2] + s * p.strides[3]] = taps[s];
          });
    } else {
      transform_square<FilterTransform<TILE, float>, float>(
          [&](int r, int s) { return filter[r * p.strides[2] + s * p.strides[3]]; },
          [&](int row, const float (&values)[SIDE]) {
            UNROLLED (int i = 0; i < SIDE; ++i) matrices[(row * SIDE + i) * p.position_stride] = values[i];
          });
    }
  }
};

}  // namespace convfind

// What the epilogue of igemm_sm90.cuh does to its output v while that is still in the accumulators:
// activation(norm(v + bias) gamma scale + beta), as in passes/pixel.cuh. With WRITES_FINISHED that is a second output,
// since backward or a residual needs v, and is made from v as it was rounded.
//
// A norm needs a tile that holds all PIXEL_CHANNELS. Four neighbouring lanes then hold a whole pixel, so each of its
// sums costs two shuffles.
//
// With ADDS_STREAM it is ((v + bias) gamma scale + beta) factor + residual, where the residual and the result may be in
// float. That works on the staged piece instead, whose vectors suit memory.
// algorithms/pixelwise.py supplies the constants and the parameters.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "passes/pixel.cuh"

namespace convfind {

// Pointers are null for what is absent.
struct PixelwiseParams {
  const void *bias, *gamma, *beta, *factors, *residual;
  void *finished, *narrow;
  i64 sample_elements;
  float eps, scale, a, b;
};

// One warp's 16 pixels. Values `4 g + 2 h` and the next are channels `8 g + 2 (lane % 4)` and the next, of pixel
// `8 h + lane / 4`.
template <class Config, int Columns>
class Pixelwise {
  using T = typename Config::T;
  using Table = typename Config::PixelTableT;
  static constexpr int NORM = Config::PIXEL_NORM, GROUPS = Config::PIXEL_CHANNELS / 8;
  static_assert(Config::PIXEL_CHANNELS <= Config::TILE_N, "one tile must hold a pixel");

 public:
  // For each pair of a tile's channels: two biases, and after all those two gammas and two betas.
  static constexpr int BYTES = Config::PIXELWISE ? 12 * Columns : 0;

  static DEVICE void fill(const PixelwiseParams& p, u8* tables, u32 column, u32 channel) {
    float *const biases = reinterpret_cast<float*>(tables), *const pair =
                                                                biases + Columns + column / 2 * 4 + column % 2;
    biases[column] = p.bias ? widen(static_cast<const T*>(p.bias)[channel]) : 0.f;
    pair[0] = p.scale * (p.gamma ? widen(static_cast<const Table*>(p.gamma)[channel]) : 1.f);
    pair[2] = p.beta ? widen(static_cast<const Table*>(p.beta)[channel]) : 0.f;
    if constexpr (Config::ADDS_STREAM) pair[2] += biases[column] * pair[0];  // with no norm between them
  }

  DEVICE Pixelwise(const PixelwiseParams& params, const u8* tables) : p_(params), tables_(tables) {}

  // Two values of `group`, with their bias. If accumulators got unpacked bits and not a sum, the compiler would keep
  // them as integers, and copy them in the middle of the products.
  DEVICE float2 biased(float2 v, int group) const {
    if constexpr (!Config::PIXEL_BIAS) return Config::WRITES_FINISHED ? float2{v.x + 0.f, v.y + 0.f} : v;
    const float2 bias = reinterpret_cast<const float2*>(tables_)[4 * group + threadIdx.x % 4];
    return {v.x + bias.x, v.y + bias.y};
  }

  // Takes the norm's statistics of biased values, which it centres.
  DEVICE void measure(float* values) {
    UNROLLED (int h = 0; h < 2; ++h) {
      float2 total = {}, squares = {};
      UNROLLED (int g = 0; g < GROUPS; ++g) total.x += values[4 * g + 2 * h], total.y += values[4 * g + 2 * h + 1];
      const float mean = NORM == LAYER_NORM ? over_pixel(total) / Config::PIXEL_CHANNELS : 0.f;
      UNROLLED (int g = 0; g < GROUPS; ++g) {
        float &x = values[4 * g + 2 * h], &y = values[4 * g + 2 * h + 1];
        if constexpr (NORM == LAYER_NORM) x -= mean, y -= mean;
        squares.x += x * x, squares.y += y * y;
      }
      inverses_[h] = PixelScale<float>(NORM, over_pixel(squares), Config::PIXEL_CHANNELS, p_.eps).inverse;
    }
  }

  // Writes `width` channels, from group `first` on, to a swizzled piece.
  DEVICE void stage(u8* piece, const float* values, int first, int width) const {
    const u32 lane = threadIdx.x % 32;
    UNROLLED (int j = 0; j < 4; ++j) {
      if (16 * j >= width) continue;
      u32 pairs[4];
      UNROLLED (int i = 0; i < 4; ++i) {
        const int g = first + 2 * j + i / 2, h = i % 2;
        float2 v = {values[4 * g + 2 * h], values[4 * g + 2 * h + 1]};
        if constexpr (NORM != NO_NORM) v = {v.x * inverses_[h], v.y * inverses_[h]};
        if constexpr (Config::PIXEL_SCALES) {
          const float4 own = reinterpret_cast<const float4*>(tables_ + 4 * Columns)[4 * g + lane % 4];
          v = {v.x * own.x + own.z, v.y * own.y + own.w};
        }
        pairs[i] = pack<T>(activate(Config::PIXEL_ACTIVATION, v.x, p_.a, p_.b),
                           activate(Config::PIXEL_ACTIVATION, v.y, p_.a, p_.b));
      }
      store_matrices(shared_address(piece) + swizzled(lane % 16, 2 * j + lane / 16), pairs);
    }
  }

 private:
  static DEVICE float over_pixel(float2 own) {
    float total = own.x + own.y;
    UNROLLED (int bit = 1; bit <= 2; ++bit) total += __shfl_xor_sync(~0u, total, bit);
    return total;
  }

  const PixelwiseParams& p_;
  const u8* const tables_;
  float inverses_[2];
};

// Backward: multiplies sums by the activation's slope at the values that the piece holds, whose place the products
// take.
template <class Config>
struct PieceSlope {
  using T = typename Config::T;

  // `affines` has a scale and a shift for each channel. No load comes after a store, which it would have to wait for.
  static DEVICE void stage(const PixelwiseParams& p, u8* piece, const float* sums, const u8* affines, int width,
                           bool zero) {
    const u32 lane = threadIdx.x % 32;
    const auto row = [&](int j) { return shared_address(piece) + swizzled(lane % 16, 2 * j + lane / 16); };
    const auto sloped = [&](float sum, float z) {
      return gradient_from_input(Config::PIXEL_ACTIVATION, zero ? 0.f : sum, z, p.a, p.b);
    };
    u32 pairs[4][4];
    UNROLLED (int j = 0; j < 4; ++j)
      if (16 * j < width) load_matrices(pairs[j], row(j));
    UNROLLED (int i = 0; i < 16; ++i) {
      if (4 * i >= width) continue;
      const float4 affine = reinterpret_cast<const float4*>(affines)[i / 2 * 4 + lane % 4];
      const float2 raw = unpack<T>(pairs[i / 4][i % 4]);
      pairs[i / 4][i % 4] = pack<T>(sloped(sums[2 * i], fmaf(raw.x, affine.x, affine.y)),
                                    sloped(sums[2 * i + 1], fmaf(raw.y, affine.z, affine.w)));
    }
    UNROLLED (int j = 0; j < 4; ++j)
      if (16 * j < width) store_matrices(row(j), pairs[j]);
  }

  // Each lane adds up two channels down the staged piece, over the rows that have a bit in `real_rows`.
  static DEVICE void add(const u8* piece, Packet<float2, 2>& totals, u32 real_rows) {
    const u32 lane = threadIdx.x % 32;
    u32 words[16];
    Packet<float2, 2> total = totals;
    UNROLLED (int row = 0; row < 16; ++row)
      words[row] = *reinterpret_cast<const u32*>(piece + swizzled(row, lane / 4) + lane % 4 * 4);
    if (real_rows != 0xffff) {
      UNROLLED (int row = 0; row < 16; ++row) words[row] &= -(real_rows >> row & 1);
    }
    float2 own = {};
    UNROLLED (int row = 0; row < 16; ++row) own.x += unpack<T>(words[row]).x, own.y += unpack<T>(words[row]).y;
    total.values[0].x += own.x, total.values[1].x += own.y;
    totals = total;
  }
};

// A lane's four vectors of a piece, which are the same 8 channels of four pixels.
template <class Config, int Columns>
class PieceStream {
  using T = typename Config::T;
  using Residual = Vector<typename Config::StreamT, 8>;
  using Finished = Vector<typename Config::FinishedT, 8>;

 public:
  static DEVICE void prefetch(const PixelwiseParams& p, i64 offset) {
    prefetch_to_l2(static_cast<const typename Config::StreamT*>(p.residual) + offset);
  }

  DEVICE void load(const PixelwiseParams& p, int i, i64 offset, bool real) {
    residuals_[i] = static_cast<const Residual*>(p.residual)[real ? u64(offset) / 8 : 0];
    if constexpr (Config::STREAM_FACTORS)
      factors_[i] = widen(static_cast<const typename Config::FinishedT*>(p.factors)[real ? sample(p, offset) : 0]);
  }

  // Those of `Pixelwise`, for the channels from `column` of the tile.
  DEVICE void read_tables(const u8* tables, int column) {
    UNROLLED (int c = 0; c < 4; ++c) tables_[c] = reinterpret_cast<const float4*>(tables + 4 * Columns)[column / 2 + c];
  }

  DEVICE void store(const PixelwiseParams& p, int i, i64 offset, bool real, Vector<T, 8> v) const {
    float out[8];
    UNROLLED (int c = 0; c < 8; ++c) {
      const float4 own = tables_[c / 2];
      const float scaled = c % 2 ? v[c] * own.y + own.w : v[c] * own.x + own.z;
      out[c] = (Config::STREAM_FACTORS ? scaled * factors_[i] : scaled) + residuals_[i][c];
    }
    if (!real) return;
    static_cast<Finished*>(p.finished)[u64(offset) / 8] = Finished::rounded(out);
    if constexpr (Config::WRITES_NARROW)
      static_cast<Vector<T, 8>*>(p.narrow)[u64(offset) / 8] = Vector<T, 8>::rounded(out);
  }

 private:
  static DEVICE u32 sample(const PixelwiseParams& p, i64 offset) {
    return Config::WIDE_INDICES ? offset / p.sample_elements : u32(offset) / u32(p.sample_elements);
  }

  Residual residuals_[4];
  float factors_[4];
  float4 tables_[4];
};

}  // namespace convfind

// The epilogue of igemm_sm90.cuh for an output that is wanted only in FP8. It moves so few bytes that instructions and
// latency decide its speed, so sums go straight to FP8, and a residual is fetched a whole tile ahead.
//
// Each warp works alone, on pieces of 16 pixels x WIDTH channels. It has a buffer for the piece that is on its way out,
// and one for each piece of the residual, which it refills for its next tile as soon as it has read it.
// Behind a ReLU or no activation, the scale FOLDS into a second table of the channels' factors, and the conversion
// itself applies the ReLU. That quick way cannot tell Inf from an overflow, so a piece that holds one is done again.
#pragma once

#include "conv/igemm_sm90_output.cuh"

namespace convfind {

template <class Config>
class IgemmFp8Output {
  using T = typename Config::T;
  using Wide = IgemmOutput<Config>;
  using Fused = Epilogue<Config, true>;
  using Offset = select<Config::WIDE_INDICES, i64, int>;
  using Residual = select<Config::FP8_RESIDUAL, u8, T>;
  static constexpr int ROW_BLOCKS = Config::ROW_BLOCKS, TILE_N = Config::TILE_N, CHUNKS = TILE_N > 128 ? 2 : 1,
                       WIDTH = TILE_N / CHUNKS;
  static constexpr int WARPS = 4 * Config::CONSUMERS, CONSUMER_BARRIER = 3;
  static constexpr int RESIDUALS = Fused::HAS_RESIDUAL ? ROW_BLOCKS * CHUNKS : 0;
  static constexpr bool IS_RELU = Config::ACTIVATION == RELU,
                        FOLDS = (IS_RELU || Config::ACTIVATION == IDENTITY) && !Config::BLENDS && !Config::LATE;
  // Sixteen spare bytes put a piece's rows in different banks.
  static constexpr int PITCH = WIDTH + 16, RESIDUAL_PITCH = WIDTH * sizeof(Residual) + 16;
  static constexpr int WARP_BYTES = 16 * (PITCH + RESIDUALS * RESIDUAL_PITCH), AFFINE_AT = WARPS * WARP_BYTES;
  static_assert(!(RESIDUALS && Config::PHASED), "a warp's tiles must lie a fixed number of pixels apart");

 public:
  static constexpr int BYTES = AFFINE_AT + 16 * TILE_N;

  DEVICE IgemmFp8Output(const typename Wide::Params& params, const Fp8Params& fp8, u8* shared, int warp)
      : p_(params), fp8_(fp8), shared_(shared), own_(shared + warp * WARP_BYTES), first_row_(warp % 4 * 16) {
    scale_ = fp8.out.is_second ? fitting_scale(fp8.out) : *fp8.out.expected;
    residual_scale_ = Config::FP8_RESIDUAL ? *fp8.residual_scale : 1;
    const float factor = reciprocal_of_scale(scale_);
    auto* const affines = reinterpret_cast<Affine<float>*>(shared + AFFINE_AT);
    for (u32 i = threadIdx.x; i < TILE_N; i += 32 * WARPS) {
      Affine<float> affine = {0, __uint_as_float(0x7fffffff)};  // NaN keeps a missing channel out of the peak
      if (const u32 channel = blockIdx.x % p_.grid.column_tiles * TILE_N + i; channel < p_.channels) {
        affine = Fused::channel(p_.epilogue, channel);
        if constexpr (Config::FP8) affine.scale *= fp8.scales.of(channel);
      }
      affines[i] = affine, affines[TILE_N + i] = {affine.scale * factor, affine.shift * factor};
    }
    sync_threads(CONSUMER_BARRIER, 32 * WARPS);
  }

  // `pixel` is the first of this warpgroup's rows.
  DEVICE void begin_tile(u32 pixel, u32 column, Place phase) {
    pixel_ = pixel + first_row_ + lane() % 16, column_ = column;
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) offsets_[m] = Wide::offset_of(p_, pixel_ + 64 * m, phase);
    if (RESIDUALS && !has_begun_) {
      UNROLLED (int i = 0; i < RESIDUALS; ++i) fetch_residual(i / CHUNKS, i % CHUNKS, offsets_[i / CHUNKS]);
    }
    has_begun_ = true;
  }

  // With `zero`, the sums are taken to be zero.
  DEVICE void store_tile(const float (&sums)[ROW_BLOCKS][TILE_N / 2], bool zero) {
    const float infinity = __uint_as_float(0x7f800000);
    const bool is_ordinary = scale_ > 0x1p-32f && scale_ < 0x1p32f;  // so that the second table is in range
    // Ping-pong's two consumers take alternate tiles, and otherwise all share one: a round covers as many rows.
    const u32 ahead = gridDim.x / p_.grid.column_tiles * Config::CONSUMERS * ROW_BLOCKS * 64;
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) {
      const Offset next = RESIDUALS ? Wide::offset_of(p_, pixel_ + 64 * m + ahead, {}) : 0;
      const u32 real_rows = __ballot_sync(~0u, offsets_[m] >= 0);
      UNROLLED (int n = 0; n < CHUNKS; ++n) {
        if constexpr (RESIDUALS > 0) await_copies<RESIDUALS - 1>();
        __syncwarp();
        float peak = infinity;
        if (FOLDS && is_ordinary) peak = stage<true>(&sums[m][WIDTH / 2 * n], m, n, zero, real_rows) * scale_;
        if (!FOLDS || __ballot_sync(~0u, peak == infinity))
          peak = stage<false>(&sums[m][WIDTH / 2 * n], m, n, zero, real_rows);
        peak_ = fmaxf(peak_, peak);
        __syncwarp();
        if constexpr (RESIDUALS > 0) fetch_residual(m, n, next);
        for_each_vector<u8>(offsets_[m], n, [&](int row, int byte, Offset offset, bool real) {
          const uint4 vector = *reinterpret_cast<const uint4*>(own_ + row * PITCH + byte);
          if (real) *reinterpret_cast<uint4*>(fp8_.out.values + offset) = vector;
        });
      }
    }
  }

  DEVICE void finish() {
    await_copies<0>();
    __syncwarp();
    const float peak = block_max<WARPS, WARP_BYTES>(peak_, shared_, CONSUMER_BARRIER);
    if (threadIdx.x == 0 && !fp8_.out.is_second) fp8_.out.peaks[blockIdx.x] = peak;
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }
  DEVICE u8* residual(int m, int n) const { return own_ + 16 * (PITCH + (m * CHUNKS + n) * RESIDUAL_PITCH); }

  // Calls `visit(row, byte in it, element in the image, whether that exists)` for this lane's vectors of a piece.
  // Lane `i` gives the `offset` of row `i % 16`.
  template <class Element, class Visit>
  DEVICE void for_each_vector(Offset offset, int n, const Visit& visit) const {
    constexpr u32 VECTOR = 16 / sizeof(Element), ACROSS = WIDTH / VECTOR;
    UNROLLED (u32 first = 0; first < 16 * ACROSS; first += 32) {
      const u32 row = 32 % ACROSS ? (first + lane()) / ACROSS : first / ACROSS + lane() / ACROSS;
      const u32 vector = (32 % ACROSS ? first + lane() : lane()) % ACROSS;
      const u32 channel = column_ + WIDTH * n + vector * VECTOR;
      const Offset own = __shfl_sync(~0u, offset, row);
      if (ACROSS % 2 == 0 || row < 16) visit(row, 16 * vector, own + channel, own >= 0 && channel < p_.channels);
    }
  }

  DEVICE void fetch_residual(int m, int n, Offset offset) const {
    const auto* const image = static_cast<const Residual*>(p_.epilogue.residual);
    for_each_vector<Residual>(offset, n, [&](int row, int byte, Offset at, bool real) {
      copy_async<16>(shared_address(residual(m, n)) + row * RESIDUAL_PITCH + byte, image + (real ? at : 0), real);
    });
    commit_copies();
  }

  DEVICE float2 residual_pair(const u8* row, int channel) const {
    if constexpr (RESIDUALS == 0) return {};
    if constexpr (Config::FP8_RESIDUAL) return unpack_e4m3(*reinterpret_cast<const u16*>(row + channel));
    return unpack<T>(*reinterpret_cast<const u32*>(row + 2 * channel));
  }

  // Sums `4 j + 2 half` and the next are two channels, from `8 j + 2 (lane % 4)`, of pixel `8 half + lane / 4`.
  // It returns this lane's peak in the `real_rows`, which if it is `Quick` is in units of the scale.
  template <bool Quick>
  DEVICE float stage(const float* sums, int m, int n, bool zero, u32 real_rows) const {
    const auto* affines =
        reinterpret_cast<const float4*>(shared_ + AFFINE_AT) + (Quick * TILE_N + WIDTH * n) / 2 + lane() % 4;
    const u8* const from = residual(m, n) + lane() / 4 * RESIDUAL_PITCH;
    u16* const to = reinterpret_cast<u16*>(own_ + lane() / 4 * PITCH) + lane() % 4;
    const auto finished = [&](float sum, Affine<float> affine, float added) {
      if (zero) sum = 0;
      if constexpr (!Quick) return Fused::apply(p_.epilogue, sum, affine, added * residual_scale_);
      sum = fmaf(sum, affine.scale, affine.shift);
      return RESIDUALS ? fmaf(added, residual_scale_ * reciprocal_of_scale(scale_), sum) : sum;
    };
    Quantizer rows[2] = {{scale_}, {scale_}};
    constexpr int BATCH = WIDTH % 32 ? WIDTH / 16 : 4;
    u16 pairs[BATCH][2];  // stored together, since the compiler moves no load above a store
    UNROLLED (int j = 0; j < WIDTH / 8; ++j) {
      const float4 affine = affines[4 * j];
      UNROLLED (int half = 0; half < 2; ++half) {
        const float2 added = residual_pair(from + 8 * half * RESIDUAL_PITCH, 8 * j + lane() % 4 * 2);
        const float low = finished(sums[4 * j + 2 * half], {affine.x, affine.y}, added.x),
                    high = finished(sums[4 * j + 2 * half + 1], {affine.z, affine.w}, added.y);
        if constexpr (Quick) {
          rows[half].peak = fmaxf(rows[half].peak, IS_RELU ? fmaxf(low, high) : fmaxf(fabsf(low), fabsf(high)));
          pairs[j % BATCH][half] = pack_e4m3<IS_RELU>(low, high);
        } else {
          pairs[j % BATCH][half] = rows[half].pair(low, high);
        }
      }
      if ((j + 1) % BATCH) continue;
      UNROLLED (int i = j + 1 - BATCH; i <= j; ++i)
        to[4 * i] = pairs[i % BATCH][0], to[4 * i + 4 * PITCH] = pairs[i % BATCH][1];
    }
    const auto counted = [&](int half) { return real_rows >> (8 * half + lane() / 4) & 1 ? rows[half].peak : 0.f; };
    return fmaxf(counted(0), counted(1));
  }

  const typename Wide::Params& p_;
  const Fp8Params& fp8_;
  u8 *const shared_, *const own_;
  const int first_row_;
  u32 pixel_, column_;
  bool has_begun_ = false;
  Offset offsets_[ROW_BLOCKS];
  float scale_, residual_scale_, peak_ = 0;
};

}  // namespace convfind

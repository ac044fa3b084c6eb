// The epilogue of igemm_sm90.cuh. Each warp works alone, on pieces of 16 pixels x 128 bytes of channels.
//
// A piece goes from registers to a swizzled buffer, and from there to memory by TMA, or with SCATTER (where a tile's
// pixels are not consecutive, or its last piece is half empty) by 16-byte stores. A residual is copied into the same
// buffers while the tile is multiplied.
// With a bias, BatchNorm, FP8 operands or sums over pixels, the plan keeps each block to one run of output channels.
// An FP8_RESIDUAL takes the first half of the bytes that each 16 channels of the result will.
// With QUANTIZES, the staged piece is also converted to FP8, and unless it KEEPS both types, stored only so.
// With PIXELWISE, a norm or an activation works IN_REGISTERS, and its result is staged in turn.
// With HAS_SLOPE, what forward gave an activation comes as a residual would, and the sums are multiplied by its slope.
#pragma once

#include "common/bits.cuh"
#include "common/epilogue.cuh"
#include "common/fp8.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/welford.cuh"
#include "conv/igemm_sm90_pixelwise.cuh"
#include "conv/igemm_sm90_relay.cuh"
#include "conv/igemm_sm90_walk.cuh"

namespace convfind {

template <class Config>
class IgemmOutput {
  using T = typename Config::T;
  using Fused = Epilogue<Config, Config::FP8>;
  static constexpr int RUN = ROW_BYTES / sizeof(T), VECTOR = 16 / sizeof(T), PER_LANE = RUN / 32;
  static constexpr int ROW_BLOCKS = Config::ROW_BLOCKS, TILE_N = Config::TILE_N, CHUNKS = (TILE_N + RUN - 1) / RUN,
                       COLUMNS = CHUNKS * RUN;
  using Walk = PixelWalk<Config::VOLUME>;
  using Offset = select<Config::WIDE_INDICES, i64, int>;
  using Moments = Packet<float2, PER_LANE>;  // the mean and squares of a `Welford`, or the sums of `NormGradient`
  static constexpr int WARPS = 4 * Config::CONSUMERS, PIECE_BYTES = 16 * ROW_BYTES, BUFFERS = Config::BUFFERS;
  static constexpr int AFFINE_AT = WARPS * BUFFERS * PIECE_BYTES, CONSUMER_BARRIER = 3;
  static constexpr int SAMPLE_ROWS = 5;  // of a GroupNorm's coefficients
  static constexpr bool SCATTER = Config::SCATTER, HAS_GATE = Config::HAS_GATE, WRITES_MASK = Config::WRITES_MASK,
                        NORM_GRADIENT = Config::HAS_NORM_GRADIENT;
  static constexpr bool PIXELWISE = Config::PIXELWISE, WRITES_FINISHED = Config::WRITES_FINISHED,
                        HAS_SLOPE = Config::HAS_SLOPE, SUMS_GRADIENT = Config::SUMS_GRADIENT;
  static constexpr bool HAS_SUMS = Fused::HAS_STATISTICS || NORM_GRADIENT || SUMS_GRADIENT,
                        HAS_AFFINE = Fused::HAS_AFFINE || HAS_SLOPE, LOADS = Fused::HAS_RESIDUAL || HAS_SLOPE;
  static constexpr bool ADDS_STREAM = Config::ADDS_STREAM, IN_REGISTERS = PIXELWISE && !ADDS_STREAM;
  static constexpr bool QUANTIZES = Config::QUANTIZES,
                        STORES = ADDS_STREAM ? WRITES_FINISHED : !QUANTIZES || Config::KEEPS;
  using Sums = PieceSums<Config>;
  using Norm = NormGradient<Config>;
  using Slope = PieceSlope<Config>;
  using Stream = PieceStream<Config, COLUMNS>;
  using Finish = Pixelwise<Config, COLUMNS>;
  static constexpr int TABLES_AT = AFFINE_AT + COLUMNS * (HAS_AFFINE ? 8 : NORM_GRADIENT ? sizeof(Norm) : 0);
  static constexpr int MOMENTS_AT = TABLES_AT + Finish::BYTES;
  static_assert(!LOADS || BUFFERS == ROW_BLOCKS * CHUNKS, "a residual needs a buffer for every piece");

 public:
  static constexpr int BYTES = MOMENTS_AT + (HAS_SUMS ? WARPS * COLUMNS * 8 : 0);

  // The pixels that tiles are cut from: those of the output, or of one phase, and with PER_SAMPLE of one sample.
  struct Grid {
    u32 pixels, column_tiles, tiles;
    static DEVICE u32 sample() { return Config::PER_SAMPLE ? blockIdx.z : 0; }
    DEVICE u32 begin() const { return sample() * pixels; }
    DEVICE u32 end() const { return begin() + pixels; }
  };
  struct Params {
    TensorMap maps[1 + (WRITES_FINISHED && IN_REGISTERS)];
    T* values;
    float* partials;   // [blockIdx.y][pixel][channel]
    u64 empty_phases;  // a bit for each phase (d * stride_h + h) * stride_w + w
    Grid grid;
    Walk walk;
    u32 channels, pitch, pixels, depth, height, width;
    u32 stride_d, stride_h, stride_w;  // between the pixels of one phase
    EpilogueParams epilogue;
    RelayParams relay;
    PixelwiseParams pixelwise;
  };

  DEVICE IgemmOutput(const Params& params, const Fp8Params& fp8, u8* shared, int warp)
      : p_(params), fp8_(fp8), shared_(shared), warp_(warp) {
    if constexpr (QUANTIZES) quantizer_.scale = fp8.out.is_second ? fitting_scale(fp8.out) : *fp8.out.expected;
    if constexpr (Config::FP8_RESIDUAL) residual_scale_ = *fp8.residual_scale;
    if constexpr (HAS_SUMS) {
      UNROLLED (int n = 0; n < CHUNKS; ++n) own_moments(n) = {};
    }
    if constexpr (HAS_AFFINE || NORM_GRADIENT || PIXELWISE) {
      RelayParams relay = p_.relay;
      relay.coefficients += Grid::sample() * SAMPLE_ROWS * p_.channels;
      for (u32 i = threadIdx.x; i < COLUMNS; i += 32 * WARPS) {
        const u32 channel = min(own_column() + i, p_.channels - 1);
        if constexpr (NORM_GRADIENT)
          reinterpret_cast<Norm*>(shared + AFFINE_AT)[i] = Norm::of(relay, channel, p_.channels);
        else if constexpr (HAS_SLOPE)
          reinterpret_cast<Affine<float>*>(shared + AFFINE_AT)[i] = {relay.coefficients[SCALE * p_.channels + channel],
                                                                     relay.coefficients[SHIFT * p_.channels + channel]};
        else if constexpr (HAS_AFFINE)
          reinterpret_cast<Affine<float>*>(shared + AFFINE_AT)[i] = Fused::channel(p_.epilogue, channel);
        if constexpr (PIXELWISE) Finish::fill(p_.pixelwise, shared + TABLES_AT, i, channel);
        if constexpr (Config::FP8)
          reinterpret_cast<Affine<float>*>(shared + AFFINE_AT)[i].scale *= fp8.scales.of(channel);
      }
      sync_threads(CONSUMER_BARRIER, 32 * WARPS);
    }
  }

  // `pixel` is the first of this warpgroup's rows.
  DEVICE void begin_tile(u32 pixel, u32 column, Place phase) {
    pixel_ = pixel + warp_ % 4 * 16, column_ = column;
    if constexpr (SCATTER || LOADS || HAS_GATE || WRITES_MASK || NORM_GRADIENT || QUANTIZES || ADDS_STREAM) {
      UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) offsets_[m] = offset_of(p_, pixel_ + 64 * m + lane() % 16, phase);
    }
    if constexpr (LOADS) {
      await_buffers<0>();
      UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
        UNROLLED (int n = 0; n < CHUNKS; ++n) load(buffer(m * CHUNKS + n), m, n);
      commit_copies();
    }
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
      UNROLLED (int n = 0; n < CHUNKS; ++n) {
        if constexpr (HAS_GATE) gates_[m][n] = PieceMask::load(p_.relay, place_of(m, n));
        if constexpr (NORM_GRADIENT) Sums::prefetch(p_.relay, place_of(m, n));
        if constexpr (ADDS_STREAM || (HAS_SLOPE && !SCATTER)) prefetch(m, n);
      }
  }

  // With `zero`, the sums are taken to be zero.
  DEVICE void store_tile(float (&sums)[ROW_BLOCKS][TILE_N / 2], bool zero) {
    if constexpr (LOADS) {
      await_copies<0>();
      __syncwarp();
    }
    if constexpr (IN_REGISTERS) return store_pixelwise(sums, zero);
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m) {
      const bool counts_rows = (SCATTER && Fused::HAS_STATISTICS) || SUMS_GRADIENT;
      const u32 real_rows = counts_rows ? __ballot_sync(~0u, offsets_[m] >= 0) & 0xffff : 0;
      UNROLLED (int n = 0; n < CHUNKS; ++n) {
        if (n > 0 && column_ + RUN * n >= p_.channels) continue;
        u8* piece = buffer_for(m, n);
        Sums relayed;
        PieceMask mask;
        Stream stream;
        if constexpr (ADDS_STREAM) {
          int i = 0;
          for_each_vector(m, n, [&](u32, Offset offset, bool real) { stream.load(p_.pixelwise, i++, offset, real); });
        }
        if constexpr (NORM_GRADIENT) relayed.load(p_.relay, place_of(m, n));
        if constexpr (HAS_GATE) mask.spread(gates_[m][n]);
        if constexpr (!LOADS) await_buffers<BUFFERS - 1>();
        if constexpr (HAS_SLOPE)
          Slope::stage(p_.pixelwise, piece, &sums[m][RUN / 2 * n], shared_ + AFFINE_AT + 8 * RUN * n, width_of(n),
                       zero);
        else
          stage(piece, &sums[m][RUN / 2 * n], n, zero, mask);
        if constexpr (STORES)
          send(piece, m, n);
        else
          __syncwarp();
        if constexpr (QUANTIZES) {
          for_each_vector(m, n, [&](u32 in_piece, Offset offset, bool real) {
            const auto vector = *reinterpret_cast<const Vector<T, VECTOR>*>(piece + in_piece);
            if (real) quantizer_.template store<VECTOR>(fp8_.out.values + offset, vector);
          });
        }
        if constexpr (ADDS_STREAM) {
          int i = 0;
          __syncwarp();
          stream.read_tables(shared_ + TABLES_AT, RUN * n + lane() % 8 * 8);
          for_each_vector(m, n, [&](u32 in_piece, Offset offset, bool real) {
            stream.store(p_.pixelwise, i++, offset, real, *reinterpret_cast<const Vector<T, 8>*>(piece + in_piece));
          });
        }
        if constexpr (Fused::HAS_STATISTICS) add_to_moments(piece, own_moments(n), rows_left(m), real_rows);
        if constexpr (SUMS_GRADIENT) Slope::add(piece, own_moments(n), real_rows);
        if constexpr (WRITES_MASK) mask.store(p_.relay, place_of(m, n));
        if constexpr (NORM_GRADIENT)
          relayed.add(p_.relay, piece, reinterpret_cast<const Norm*>(shared_ + AFFINE_AT) + RUN * n, own_moments(n));
      }
      if constexpr (Fused::HAS_STATISTICS)
        measured_rows_ += SCATTER ? __popc(real_rows) : max(0, min(16, rows_left(m)));
    }
  }

  DEVICE void store_partial(const float (&sums)[ROW_BLOCKS][TILE_N / 2]) const {
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
      UNROLLED (int i = 0; i < TILE_N / 2; i += 2) {
        const u32 pixel = pixel_ + 64 * m + i / 2 % 2 * 8 + lane() / 4, channel = column_ + i / 4 * 8 + lane() % 4 * 2;
        float* to = p_.partials + (blockIdx.y * p_.pixels + pixel) * p_.channels + channel;
        if (pixel < p_.pixels && channel < p_.channels) *reinterpret_cast<float2*>(to) = {sums[m][i], sums[m][i + 1]};
      }
  }

  DEVICE void finish() {
    await_buffers<0>();
    if constexpr (QUANTIZES) {
      const float peak = block_max<WARPS, BUFFERS * PIECE_BYTES>(quantizer_.peak, shared_, CONSUMER_BARRIER);
      if (threadIdx.x == 0 && !fp8_.out.is_second) fp8_.out.peaks[blockIdx.x] = peak;
    }
    if constexpr (HAS_SUMS) {
      const auto count = [&](int warp) { return reinterpret_cast<float*>(shared_ + warp * BUFFERS * PIECE_BYTES); };
      if (Fused::HAS_STATISTICS && lane() == 0) *count(warp_) = measured_rows_;
      sync_threads(CONSUMER_BARRIER, 32 * WARPS);
      for (u32 i = threadIdx.x; i < TILE_N && own_column() + i < p_.channels; i += 32 * WARPS) {
        const float2* const warps = reinterpret_cast<const float2*>(shared_ + MOMENTS_AT) + i;
        const u32 at =
            (Grid::sample() * gridDim.x + blockIdx.x) / p_.grid.column_tiles * p_.channels + own_column() + i;
        if constexpr (Fused::HAS_STATISTICS) {
          Welford<float> total = {};
          UNROLLED (int warp = 0; warp < WARPS; ++warp)
            total += {*count(warp), {warps[warp * COLUMNS].x}, {warps[warp * COLUMNS].y}};
          static_cast<Welford<float>*>(p_.epilogue.statistics)[at] = total;
        } else {
          double first = 0, second = 0;
          UNROLLED (int warp = 0; warp < WARPS; ++warp)
            first += warps[warp * COLUMNS].x, second += warps[warp * COLUMNS].y;
          static_cast<float2*>(p_.epilogue.statistics)[at] = {float(first), float(second)};
        }
      }
    }
  }

  // The element at which a pixel of the grid starts in the output, or -1.
  static DEVICE Offset offset_of(const Params& p, u32 pixel, Place phase) {
    if (pixel >= p.grid.end()) return -1;
    if constexpr (!SCATTER) return Offset(pixel) * p.pitch;
    const Place at = p.walk.locate(pixel);
    const u32 d = at.d * p.stride_d + phase.d, h = at.h * p.stride_h + phase.h, w = at.w * p.stride_w + phase.w;
    const u32 plane = Config::VOLUME ? at.n * p.depth + d : at.n;
    if ((Config::VOLUME && d >= p.depth) || h >= p.height || w >= p.width) return -1;
    return Offset((plane * p.height + h) * p.width + w) * p.pitch;
  }

  // Run by warp number `warp` of `warps` in the whole grid.
  static DEVICE void zero_empty_phases(const Params& p, u32 warp, u32 warps) {
    for (u32 first = 32 * warp; first < p.pixels; first += 32 * warps) {
      const u32 pixel = first + lane();
      const Place at = Walk::locate(pixel, p.depth, p.height, p.width);
      const u32 phase = (at.d % p.stride_d * p.stride_h + at.h % p.stride_h) * p.stride_w + at.w % p.stride_w;
      const int empty = pixel < p.pixels && (p.empty_phases >> phase & 1);
#pragma unroll 1
      for (int i = 0; i < 32; ++i) {
        if (!__shfl_sync(~0u, empty, i)) continue;
        uint4* vectors = reinterpret_cast<uint4*>(p.values + Offset(first + i) * p.pitch);
#pragma unroll 1
        for (u32 v = lane(); v < p.channels / VECTOR; v += 32) vectors[v] = {};
      }
    }
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }
  DEVICE u32 own_column() const { return blockIdx.x % p_.grid.column_tiles * TILE_N; }
  DEVICE Moments& own_moments(int chunk) const {
    return reinterpret_cast<Moments*>(shared_ + MOMENTS_AT)[(warp_ * CHUNKS + chunk) * 32 + lane()];
  }
  DEVICE u8* buffer(u32 index) const { return shared_ + (warp_ * BUFFERS + index) * PIECE_BYTES; }
  DEVICE u8* buffer_for(int m, int n) { return buffer(LOADS ? m * CHUNKS + n : next_buffer_++ % BUFFERS); }
  DEVICE int rows_left(int m) const { return int(p_.grid.end()) - int(pixel_ + 64 * m); }
  DEVICE PiecePlace place_of(int m, int n) const {
    const u32 first = column_ + RUN * n;
    return {int(offsets_[m]), first, width_of(n) < RUN ? min(first + width_of(n), p_.channels) : p_.channels,
            p_.channels};
  }
  static DEVICE int width_of(int chunk) { return min(RUN, TILE_N - RUN * chunk); }

  // Waits until this warp may overwrite all but its `Pending` newest buffers.
  template <int Pending>
  DEVICE void await_buffers() const {
    if (!SCATTER && lane() == 0) await_stores<Pending>();
    __syncwarp();
  }

  // Where the residual has the pixel that starts at `offset` of the output, or -1 if it skips that.
  DEVICE Offset residual_offset(Offset offset) const {
    constexpr u32 STEP_H = Config::RESIDUAL_STEP_H, STEP_W = Config::RESIDUAL_STEP_W;
    if constexpr (STEP_H * STEP_W == 1) return offset;
    const Place at = Walk::locate(select<Config::WIDE_INDICES, u64, u32>(offset) / p_.pitch, 1, p_.height, p_.width);
    if (offset < 0 || at.h % STEP_H || at.w % STEP_W) return -1;
    return Offset((at.n * ceil_div(p_.height, STEP_H) + at.h / STEP_H) * ceil_div(p_.width, STEP_W) + at.w / STEP_W) *
           p_.pitch;
  }

  // Calls `visit(byte in the piece, element in the output, whether that exists)` for this lane's four vectors.
  template <class Visit>
  DEVICE void for_each_vector(int m, int n, const Visit& visit) const {
    for_each_vector(m, n, offsets_[m], visit);
  }
  template <class Visit>
  DEVICE void for_each_vector(int m, int n, Offset own, const Visit& visit) const {
    const u32 channel = column_ + RUN * n + lane() % 8 * VECTOR;
    UNROLLED (int first = 0; first < 16; first += 4) {
      const int row = first + lane() / 8;
      const Offset offset = __shfl_sync(~0u, own, row);
      visit(swizzled(row, lane() % 8), offset + channel, offset >= 0 && channel < place_of(m, n).end);
    }
  }

  // A stream is read as the tile is stored. What a slope needs is read at once, so that is for the warp's next tile.
  DEVICE void prefetch(int m, int n) const {
    const u32 channel = column_ + RUN * n + lane() / 16 * (RUN / 2);
    if (offsets_[m] < 0 || channel >= place_of(m, n).end) return;
    if constexpr (ADDS_STREAM) return Stream::prefetch(p_.pixelwise, offsets_[m] + channel);
    const u32 next = pixel_ + 64 * m + lane() % 16 + gridDim.x / p_.grid.column_tiles * 16 * WARPS * ROW_BLOCKS;
    if (next < p_.grid.end()) prefetch_to_l2(static_cast<const T*>(p_.relay.raw) + Offset(next) * p_.pitch + channel);
  }

  // The image that is loaded into the buffers.
  DEVICE void load(u8* piece, int m, int n) const {
    using Element = select<Config::FP8_RESIDUAL, u8, T>;
    const auto* const image = static_cast<const Element*>(HAS_SLOPE ? p_.relay.raw : p_.epilogue.residual);
    for_each_vector(m, n, residual_offset(offsets_[m]), [&](u32 in_piece, Offset offset, bool real) {
      if (!Config::FP8_RESIDUAL || lane() % 2 == 0)
        copy_async<16>(shared_address(piece) + in_piece, image + (real ? offset : 0), real);
    });
  }

  // A staged piece, to the output or to the second one. TMA's fence would wait for ordinary stores, so no kernel has
  // both.
  DEVICE void send(const u8* piece, int m, int n, bool is_second = false) const {
    if constexpr (SCATTER || ADDS_STREAM) {
      T* const image = is_second ? static_cast<T*>(p_.pixelwise.finished) : p_.values;
      __syncwarp();
      return for_each_vector(m, n, [&](u32 in_piece, Offset offset, bool real) {
        const uint4 vector = *reinterpret_cast<const uint4*>(piece + in_piece);
        if (real) *reinterpret_cast<uint4*>(image + offset) = vector;
      });
    }
    fence_async_proxy();
    __syncwarp();
    if (lane() == 0) {
      if (!Config::PER_SAMPLE || rows_left(m) > 0)
        store_box(p_.maps[is_second], shared_address(piece), column_ + RUN * n, pixel_ + 64 * m);
      commit_stores();
    }
  }

  // A norm needs all of a pixel's pieces first. Otherwise each is finished in turn, which spreads the stores out.
  DEVICE void store_pixelwise(float (&sums)[ROW_BLOCKS][TILE_N / 2], bool zero) {
    constexpr int SPAN = Config::PIXEL_NORM == NO_NORM ? 1 : CHUNKS;
    Finish finish(p_.pixelwise, shared_ + TABLES_AT);
    PieceMask no_mask;
    UNROLLED (int m = 0; m < ROW_BLOCKS; ++m)
      UNROLLED (int first = 0; first < CHUNKS; first += SPAN) {
        if (first > 0 && column_ + RUN * first >= p_.channels) continue;
        UNROLLED (int n = first; n < first + SPAN; ++n) {
          u8* const piece = LOADS || WRITES_FINISHED ? buffer_for(m, n) : shared_;
          if constexpr (WRITES_FINISHED && !LOADS) await_buffers<BUFFERS - 1>();
          stage(piece, &sums[m][RUN / 2 * n], n, zero, no_mask);
          if constexpr (WRITES_FINISHED) send(piece, m, n);
        }
        if constexpr (Config::PIXEL_NORM != NO_NORM) finish.measure(sums[m]);
        UNROLLED (int n = first; n < first + SPAN; ++n) {
          u8* const piece = buffer_for(m, n);
          await_buffers<!LOADS ? BUFFERS - 1 : WRITES_FINISHED ? SPAN - 1 : BUFFERS>();
          finish.stage(piece, sums[m], RUN / 8 * n, width_of(n));
          send(piece, m, n, WRITES_FINISHED);
        }
      }
  }

  static DEVICE void load_fp8_pairs(u32 (&pairs)[4], const u8* piece, int j) {
    UNROLLED (int i = 0; i < 4; ++i)
      pairs[i] = reinterpret_cast<const u16*>(piece + swizzled(i % 2 * 8 + lane() / 4, 2 * j))[i / 2 * 4 + lane() % 4];
    __syncwarp();
  }
  DEVICE float2 residual_of(u32 pair) const {
    if constexpr (Config::FP8_RESIDUAL) {
      const float2 values = unpack_e4m3(pair);
      return {values.x * residual_scale_, values.y * residual_scale_};
    } else {
      return unpack<T>(pair);
    }
  }

  // Sums `2 i` and `2 i + 1` are two channels, from `8 (i / 2) + 2 (lane % 4)`, of pixel `8 (i % 2) + lane / 4`.
  DEVICE void stage(u8* piece, float* sums, int chunk, bool zero, PieceMask& mask) const {
    const auto* affines = reinterpret_cast<const float4*>(shared_ + AFFINE_AT) + RUN / 2 * chunk + lane() % 4;
    const auto finished = [&](int i, float2 residual) {
      const float4 affine = Fused::HAS_AFFINE ? affines[i / 2 * 4] : float4{};
      return float2{Fused::apply(p_.epilogue, zero ? 0.f : sums[2 * i], {affine.x, affine.y}, residual.x),
                    Fused::apply(p_.epilogue, zero ? 0.f : sums[2 * i + 1], {affine.z, affine.w}, residual.y)};
    };
    if constexpr (sizeof(T) == 4) {
      UNROLLED (int i = 0; i < 8; ++i) {
        u8* unit = piece + swizzled(i % 2 * 8 + lane() / 4, i / 2 * 2 + lane() % 4 / 2);
        float2& pair = reinterpret_cast<float2*>(unit)[lane() % 2];
        pair = finished(i, Fused::HAS_RESIDUAL ? pair : float2{});
      }
    } else {
      UNROLLED (int j = 0; j < 4; ++j) {
        if (16 * j >= width_of(chunk)) continue;
        const u32 row = shared_address(piece) + swizzled(lane() % 16, 2 * j + lane() / 16);
        u32 pairs[4] = {};
        if constexpr (Config::FP8_RESIDUAL)
          load_fp8_pairs(pairs, piece, j);
        else if constexpr (Fused::HAS_RESIDUAL)
          load_matrices(pairs, row);
        UNROLLED (int i = 0; i < 4; ++i) {
          const float2 pair = finished(4 * j + i, residual_of(pairs[i]));
          pairs[i] = pack<T>(pair.x, pair.y);
          if constexpr (HAS_GATE) pairs[i] = mask.gated(4 * j + i, pairs[i]);
          if constexpr (WRITES_MASK) mask.note(4 * j + i, pairs[i]);
          if constexpr (IN_REGISTERS) {
            const Finish finish(p_.pixelwise, shared_ + TABLES_AT);
            const float2 kept = finish.biased(WRITES_FINISHED ? unpack<T>(pairs[i]) : pair, 8 * chunk + 2 * j + i / 2);
            sums[8 * j + 2 * i] = kept.x, sums[8 * j + 2 * i + 1] = kept.y;
          }
        }
        if constexpr (!IN_REGISTERS || WRITES_FINISHED) store_matrices(row, pairs);
      }
    }
  }

  // Each lane reads four bytes of channels down the staged piece, so no lane needs another's sums.
  // With SCATTER, `real_rows` has a bit for each row that counts, and otherwise the first `rows` do.
  // `rows` comes unclamped: ptxas 13.0 miscompiles `max(0, min(16, rows)) == 16`, which then holds for fewer rows too.
  DEVICE void add_to_moments(const u8* piece, Moments& kept, int rows, u32 real_rows) const {
    const auto value = [&](int row, int c) {
      const u32 word = *reinterpret_cast<const u32*>(piece + swizzled(row, lane() / 4) + lane() % 4 * 4);
      if constexpr (sizeof(T) == 2) return c ? unpack<T>(word).y : unpack<T>(word).x;
      return __uint_as_float(word);
    };
    Moments pairs = kept;
    Welford<float, PER_LANE> own = {float(measured_rows_)};
    UNROLLED (int c = 0; c < PER_LANE; ++c) own.mean[c] = pairs.values[c].x, own.squares[c] = pairs.values[c].y;
    if constexpr (SCATTER) {
      const auto is_real = [&](int row) { return bool(real_rows >> row & 1); };
      if (measured_rows_ == 0) {
        own.template start<16>(value, is_real);
        __syncwarp();
      }
      own.template follow<16>(value, is_real);
    } else if (rows >= 16) {
      if (measured_rows_ == 0) {
        own.template start<16>(value);
        __syncwarp();  // so that the rows are read again: the widest tile has no registers to hold them
      }
      own.template follow<16>(value);
    } else {
#pragma unroll 1
      for (int row = 0; row < rows; ++row) own.template add<1>([&](int, int c) { return value(row, c); });
    }
    UNROLLED (int c = 0; c < PER_LANE; ++c) pairs.values[c] = {own.mean[c], own.squares[c]};
    kept = pairs;
  }

  const Params& p_;
  const Fp8Params& fp8_;
  u8* const shared_;
  const int warp_;
  u32 pixel_, column_, next_buffer_ = 0, measured_rows_ = 0;
  Offset offsets_[ROW_BLOCKS];
  u32 gates_[ROW_BLOCKS][CHUNKS];
  Quantizer quantizer_;
  float residual_scale_;
};

}  // namespace convfind

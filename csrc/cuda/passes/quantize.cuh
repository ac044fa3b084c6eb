// Passes that write FP8, as common/fp8.cuh describes.
//
//   Fp8...           the pass of that name, whose result is converted on its way out. With KEEPS it writes both types.
//                    The SECOND launch has few blocks, each standing for many of the first's, so that it ends sooner.
//   ClearPeak        runs before them
//   QuantizeWeights  a block for each output channel of several weights
#pragma once

#include "common/fp8.cuh"
#include "passes/groupnorm.cuh"
#include "passes/pixelnorm.cuh"

namespace convfind {

struct ClearPeakParams {
  float* peak;
};

template <class Config>
struct ClearPeak {
  using Params = ClearPeakParams;

  static DEVICE void run(const Params& p) {
    release_next_kernel();
    await_previous_kernel();
    if (threadIdx.x == 0) *p.peak = 0;
  }
};

template <class Config, class Pass>
struct Quantizing {
  using OutT = typename Config::OutT;

  struct Params {
    typename Pass::Params pass;
    QuantizeParams out;
    const OutT* origin;  // of the pass's output, which without KEEPS only numbers the elements
    u32 blocks, samples;
  };

  // Acts as a pointer to the pass's vectors, and as what that points to.
  struct Output {
    using V = Vector<OutT, Config::WIDTH>;
    const Params& p;
    Quantizer& quantizer;
    V* to;

    DEVICE Output operator[](i64 index) const { return {p, quantizer, to + index}; }
    DEVICE void operator=(const V& vector) const {
      if constexpr (Config::KEEPS) *to = vector;
      quantizer.template store<Config::WIDTH>(p.out.values + (reinterpret_cast<OutT*>(to) - p.origin), vector);
    }
  };

  // In the place of `OwnBlock`.
  struct Block {
    const Params& p;
    Quantizer& quantizer;
    u32 x, y;

    DEVICE u32 index() const { return x; }
    DEVICE u32 count() const { return p.blocks; }
    DEVICE u32 sample() const { return y; }
    DEVICE Output output(typename Output::V* vectors) const { return {p, quantizer, vectors}; }
  };

  static DEVICE void run(const Params& p) {
    if constexpr (Config::SECOND) {
      if (!settle_scale(p.out)) return;
      Quantizer quantizer{fitting_scale(p.out)};
      for (u32 block = blockIdx.x; block < p.blocks * p.samples; block += gridDim.x) {
        Pass::run(p.pass, Block{p, quantizer, block % p.blocks, block / p.blocks});
        __syncthreads();
      }
    } else {
      release_next_kernel();
      await_previous_kernel();
      Quantizer quantizer{*p.out.expected};
      Pass::run(p.pass, Block{p, quantizer, blockIdx.x, blockIdx.y});
      const float peak = block_max<PASS_THREADS / 32>(quantizer.peak, shared_memory() + Config::PEAKS_AT);
      // Magnitudes are ordered as their bits are.
      if (threadIdx.x == 0) atomicMax(reinterpret_cast<u32*>(p.out.peaks), __float_as_uint(peak));
    }
  }
};

template <class Config>
using Fp8Pointwise = Quantizing<Config, Pointwise<Config>>;
template <class Config>
using Fp8SamplePointwise = Quantizing<Config, SamplePointwise<Config>>;
template <class Config>
using Fp8PixelPass = Quantizing<Config, PixelPass<Config>>;

template <class Config>
struct QuantizeWeights {
  using T = typename Config::T;
  static constexpr int THREADS = Config::THREADS, WIDTH = 8;

  struct Weight {
    const T* source;
    u8* values;  // [filter][tap][channel]
    float *scales, *expected;
    float expected_value;  // for the layer's image. Whatever makes that reads it from memory.
    u32 first_block, channels, taps, filter_stride, channel_stride, tap_stride;
  };
  struct Params {
    Weight weights[Config::WEIGHTS];
    int count;
  };

  // Calls `visit(values, their place in the result)`. Neighbouring threads read neighbouring memory.
  template <class Visit>
  static DEVICE void for_each_vector(const Weight& w, u32 filter, const Visit& visit) {
    const u32 vectors = w.channels / WIDTH;
    const bool along_taps = w.tap_stride < w.channel_stride;
#pragma unroll 3
    for (u32 i = threadIdx.x; i < vectors * w.taps; i += THREADS) {
      const u32 tap = along_taps ? i % w.taps : i / vectors, channel = (along_taps ? i / w.taps : i % vectors) * WIDTH;
      const T* const from = w.source + (filter * w.filter_stride + tap * w.tap_stride + channel * w.channel_stride);
      float values[WIDTH];
      UNROLLED (int c = 0; c < WIDTH; ++c) values[c] = widen(from[c * w.channel_stride]);
      visit(values, (filter * w.taps + tap) * w.channels + channel);
    }
  }

  static DEVICE void run(const Params& p) {
    int number = 0;
    while (number + 1 < p.count && blockIdx.x >= p.weights[number + 1].first_block) ++number;
    const Weight& w = p.weights[number];
    const u32 filter = blockIdx.x - w.first_block;
    release_next_kernel();
    await_previous_kernel();

    float peak = 0;
    for_each_vector(w, filter, [&](const float (&values)[WIDTH], u32) {
      UNROLLED (int c = 0; c < WIDTH; ++c) peak = fmaxf(peak, fabsf(finite_or_nan(values[c])));
    });
    Quantizer quantizer{scale_for(block_max<THREADS / 32>(peak, shared_memory()))};
    for_each_vector(w, filter, [&](const float (&values)[WIDTH], u32 at) {
      quantizer.template store<WIDTH>(w.values + at, values);
    });
    if (threadIdx.x == 0) w.scales[filter] = quantizer.scale;
    if (threadIdx.x == 0 && filter == 0) *w.expected = w.expected_value;
  }
};

}  // namespace convfind

// Depthwise convolution with a small filter on channels-last tensors, in fp32 FMAs.
//
// The batch is treated as one tall image, in which neighbours share their padding rows. A block owns BLOCK_CHANNELS
// channels of a strip of columns, and streams a range of its rows through a ring in shared memory, one step (a row of
// y, or STRIDE_H rows of x) to a barrier. A thread owns VECTOR channels of x, their filters, and COLUMNS columns of y.
// All that later steps need stays in registers, so a row is read once from global memory and a value once a thread
// from shared memory; steps that hold only padding do no arithmetic.
//
// A dilated convolution falls apart into dense ones, on the pixels that are DILATION apart. Each such phase is a strip.
#pragma once

#include "conv/depthwise_common.cuh"

namespace convfind::depthwise {

// An image's size, and where step 0 of the first strip lies in it.
struct Frame {
  int height, width, top, left;
};

struct Schedule {
  int images, period;  // steps from one image to the next
  int output_steps;    // how many of those have an output
  int steps_per_part, channel_blocks, column_tiles, column_phases;
};

// Walks down the tall image, `Step` rows at a time. `index` is that of the row's first element, modulo 2^32.
template <int Step, int Channels>
struct Cursor {
  int row, top, bottom;
  u32 index, pitch, jump;

  DEVICE Cursor(const Frame& frame, int phase, u32 step, u32 period) : top(frame.top + phase) {
    row = top + step % period * Step, bottom = top + period * Step;
    pitch = frame.width * Channels, jump = (frame.height - (period - 1) * Step) * pitch;
    index = (step / period * frame.height + row) * pitch;
  }
  DEVICE void advance() {
    row += Step;
    index += row == bottom ? jump : Step * pitch;
    row = row == bottom ? top : row;
  }
};

template <class Config>
struct Strip {
  static constexpr int LANES = Config::BLOCK_CHANNELS / Config::VECTOR;
  // The steps that one output row depends on.
  static constexpr int DEPTH = ceil_div(Config::R, Config::STRIDE_H);

  int channel, lane, group, tile, row_phase, column_phase, part, begin, end;
  bool active;

  DEVICE Strip(const Schedule& s) {
    const u32 strip = blockIdx.x / s.channel_blocks, phase = strip / s.column_tiles;
    channel = blockIdx.x % s.channel_blocks * Config::BLOCK_CHANNELS;
    lane = threadIdx.x % LANES, group = min(threadIdx.x / LANES, u32(Config::GROUPS - 1));
    tile = strip % s.column_tiles;
    row_phase = Config::DILATION_H > 1 ? phase / s.column_phases : 0;
    column_phase = Config::DILATION_W > 1 ? phase % s.column_phases : 0;
    part = strip * gridDim.y + blockIdx.y;
    begin = blockIdx.y * s.steps_per_part, end = min(begin + s.steps_per_part, s.images * s.period);
    active = threadIdx.x < LANES * Config::GROUPS && channel + lane * Config::VECTOR < Config::C;
  }
};

// One tensor's share of the ring. A step has `Rows` rows of `Pixels` pixels; threads are `Advance` pixels apart, and
// the tensor has `Multiplier` channels for each of x. What lies outside the image is zeroed once and never copied.
template <class Config, int Rows, int Pixels, int Advance, int Multiplier>
struct Ring {
  using T = typename Config::T;
  using Values = Run<T, Config::VECTOR * Multiplier>;
  static constexpr int CHUNK = Config::CHUNK, PIXEL = Config::BLOCK_CHANNELS * Multiplier, ROW = Pixels * PIXEL;
  static constexpr int TURNS = ceil_div(ROW / CHUNK, Config::THREADS), CHANNELS = Config::C * Multiplier;
  static constexpr int SIZE = ceil_div(Config::STAGES * Rows * ROW, 8) * 8;

  const T* tensor;
  Cursor<Rows * Config::DILATION_H, CHANNELS> next;
  T *to, *from;
  int height, offsets[TURNS];

  DEVICE Ring(T* memory, const T* tensor, const Frame& frame, const Strip<Config>& strip, int first_step, int period)
      : tensor(tensor),
        next(frame, strip.row_phase, first_step, period),
        to(memory + threadIdx.x * CHUNK),
        height(frame.height) {
    from = memory + strip.group * Advance * PIXEL + strip.lane * Config::VECTOR * Multiplier;
    UNROLLED (int turn = 0; turn < TURNS; ++turn) {
      const u32 element = (turn * Config::THREADS + threadIdx.x) * CHUNK;
      const int pixel = strip.tile * Config::GROUPS * Advance + element / PIXEL;
      const int column = frame.left + strip.column_phase + pixel * Config::DILATION_W;
      const int channel = strip.channel * Multiplier + element % PIXEL;
      const bool real = element < ROW && u32(column) < u32(frame.width) && channel < CHANNELS;
      offsets[turn] = real ? column * CHANNELS + channel : -1;
      if (!real && element < ROW) {
        UNROLLED (int row = 0; row < Config::STAGES * Rows; ++row) Run<T, CHUNK>{}.store(memory + row * ROW + element);
      }
    }
  }

  DEVICE bool next_is_real() const { return u32(next.row + Rows - 1) < u32(height + Rows - 1); }

  // Starts the copies of the next step if it is `wanted`, and moves on. `Real` promises that its rows are no padding.
  template <bool Real>
  DEVICE void fetch(u32 stage, bool wanted) {
    if (wanted) {
      UNROLLED (int k = 0; k < Rows; ++k)
        UNROLLED (int turn = 0; turn < TURNS; ++turn) {
          T* place = to + (stage * Rows + k) * ROW + turn * Config::THREADS * CHUNK;
          const T* source = tensor + (next.index + k * next.pitch + offsets[turn]);
          if (offsets[turn] >= 0) copy_run<CHUNK>(place, source, Real || u32(next.row + k) < u32(height));
        }
    }
    next.advance();
  }

  DEVICE Values read(u32 stage, int row, int pixel) const {
    return Values::at(from + (stage * Rows + row) * ROW + pixel * PIXEL);
  }
};

// Forward and backward-data. A thread keeps its filters and DEPTH unfinished steps of the output.
template <class Config>
struct Rows {
  using T = typename Config::T;
  using Fused = Epilogue<Config>;
  static constexpr bool FORWARD = Config::DIRECTION == FWD;
  static constexpr int R = Config::R, S = Config::S, U = Config::STRIDE_H, V = Config::STRIDE_W;
  static constexpr int M = Config::MULTIPLIER, FILTERS = Config::VECTOR * M, STAGES = Config::STAGES;
  static constexpr int DEPTH = Strip<Config>::DEPTH, LANES = Strip<Config>::LANES;
  static constexpr int IN_ROWS = FORWARD ? U : 1, ADVANCE = Config::COLUMNS * (FORWARD ? V : 1);
  static constexpr int OUT_ROWS = FORWARD ? 1 : U, OUT_COLUMNS = Config::COLUMNS * (FORWARD ? 1 : V);
  static constexpr int OUT_M = FORWARD ? M : 1, OUT_VALUES = Config::VECTOR * OUT_M, OUT_CHANNELS = Config::C * OUT_M;
  using Input = Ring<Config, IN_ROWS, Config::PIXELS, ADVANCE, FORWARD ? 1 : M>;
  using Result = Run<T, OUT_VALUES>;
  using Moments = Welford<float, OUT_VALUES>;
  using Sums = float[DEPTH][OUT_ROWS][OUT_COLUMNS][OUT_VALUES];

  struct Params {
    const T *in, *w;
    T* out;
    Frame in_frame, out_frame;
    Schedule schedule;
    EpilogueParams epilogue;
  };

  // Filters pass through shared memory, because a lane's own lie in cache lines of their own.
  static DEVICE void fetch_filters(T* staged, const T* w, int channel) {
    const int count = min(Config::BLOCK_CHANNELS, Config::C - channel) * M * R * S;
    for (int i = threadIdx.x * Config::CHUNK; i < count; i += Config::THREADS * Config::CHUNK)
      copy_run<Config::CHUNK>(staged + i, w + channel * M * R * S + i);
  }

  static DEVICE void slide(Sums& sums, const float (&seed)[OUT_VALUES]) {
    UNROLLED (int j = 0; j < DEPTH; ++j)
      UNROLLED (int k = 0; k < OUT_ROWS; ++k)
        UNROLLED (int o = 0; o < OUT_COLUMNS; ++o)
          UNROLLED (int v = 0; v < OUT_VALUES; ++v) sums[j][k][o][v] = j + 1 < DEPTH ? sums[j + 1][k][o][v] : seed[v];
  }

  static DEVICE void accumulate(Sums& sums, const float (&filters)[FILTERS][R * S], const Input& input, u32 stage) {
    UNROLLED (int row = 0; row < IN_ROWS; ++row)
      UNROLLED (int i = Config::FIRST_PIXEL; i < Config::END_PIXEL; ++i) {
        const auto values = input.read(stage, row, i);
        UNROLLED (int f = 0; f < FILTERS; ++f) {
          const float value = values[FORWARD ? f / M : f];
          UNROLLED (int s = 0; s < S; ++s) {
            const int o = FORWARD ? ((i - s) % V ? -1 : (i - s) / V) : i * V + s - Config::SKEW;
            if (o < 0 || o >= OUT_COLUMNS) continue;
            UNROLLED (int j = 0; j < DEPTH * OUT_ROWS; ++j) {
              const int r = FORWARD ? (DEPTH - 1 - j) * U + row : j;
              if (r < R) sums[j / OUT_ROWS][j % OUT_ROWS][o][FORWARD ? f : f / M] += filters[f][r * S + s] * value;
            }
          }
        }
      }
  }

  static DEVICE void run(const Params& p) {
    const Schedule& schedule = p.schedule;
    const Strip<Config> strip(schedule);
    T* memory = reinterpret_cast<T*>(shared_memory());
    Input input(memory, p.in, p.in_frame, strip, strip.begin, schedule.period);
    const int idle = max(0, (strip.end - 1) % schedule.period + 1 - schedule.output_steps);
    const int steps = strip.end - idle - strip.begin + DEPTH - 1;
    const int steps_to_fetch = min(steps, schedule.images * schedule.period - strip.begin);

    // Fill the ring. Bit i of `filled` tells whether the step i from now has any real row.
    const auto fetch = [&](int step) {
      const bool real = step < steps_to_fetch && input.next_is_real();
      input.template fetch<IN_ROWS == 1>(u32(step) % STAGES, real);
      commit_copies();
      return u32(real);
    };
    u32 filled = 0;
    fetch_filters(memory + Input::SIZE, p.w, strip.channel);
    UNROLLED (int step = 0; step < STAGES - 1; ++step) filled |= fetch(step) << step;

    // This thread's channels and columns
    const int channel = strip.active ? (strip.channel + strip.lane * Config::VECTOR) * OUT_M : 0;
    const int column =
        strip.column_phase + (strip.tile * Config::GROUPS + strip.group) * OUT_COLUMNS * Config::DILATION_W;
    const int columns = strip.active ? ceil_div(p.out_frame.width - column, Config::DILATION_W) : 0;
    typename Fused::Channel affine[OUT_VALUES];
    UNROLLED (int v = 0; v < OUT_VALUES; ++v) affine[v] = Fused::channel(p.epilogue, channel + v);
    await_copies<STAGES - 2>();
    __syncthreads();
    float filters[FILTERS][R * S], seed[OUT_VALUES] = {};
    Moments moments = {};
    UNROLLED (int f = 0; f < FILTERS; ++f) {
      const T* filter = memory + Input::SIZE + (strip.lane * FILTERS + f) * R * S;
      UNROLLED (int tap = 0; tap < R * S; ++tap) filters[f][tap] = widen(filter[tap]);
      if constexpr (FORWARD) seed[f] = zero_times<R * S>(filters[f]);
    }

    Sums sums = {};
    Cursor<OUT_ROWS * Config::DILATION_H, OUT_CHANNELS> written(p.out_frame, strip.row_phase, strip.begin,
                                                                schedule.period);
    const u32 height = columns > 0 ? p.out_frame.height : 0, corner = column * OUT_CHANNELS + channel;
    int step = 0;
    const auto begin_step = [&] {
      await_copies<STAGES - 2>();
      __syncthreads();
      filled = (filled | fetch(step + STAGES - 1) << (STAGES - 1)) >> 1;
      slide(sums, seed);
    };
    const auto end_step = [&] {
      if (++step < DEPTH) return;
      UNROLLED (int k = 0; k < OUT_ROWS; ++k)
        if (u32(written.row + k) < height)
          write_row(p, sums[0][k], written.index + k * written.pitch + corner, columns, affine, moments);
      written.advance();
    };
    // Real steps have a loop of their own, in which sliding is free: a sum's first FMA reads its neighbour's register.
#pragma unroll 1
    while (step < steps) {
#pragma unroll 1
      while (filled & 1) begin_step(), accumulate(sums, filters, input, u32(step) % STAGES), end_step();
      if (step < steps) begin_step(), end_step();
    }

    release_next_kernel();
    if constexpr (Fused::HAS_STATISTICS) {
      await_copies<0>();
      merge_members(moments, threadIdx.x / LANES, Config::GROUPS, LANES);
      auto* const part = static_cast<Welford<float>*>(p.epilogue.statistics) + i64(strip.part) * OUT_CHANNELS;
      UNROLLED (int v = 0; v < OUT_VALUES; ++v)
        if (threadIdx.x < LANES && strip.active) part[channel + v] = moments.channel(v);
    }
  }

  static DEVICE void write_row(const Params& p, const float (&sums)[OUT_COLUMNS][OUT_VALUES], u32 first, int columns,
                               const typename Fused::Channel (&affine)[OUT_VALUES], Moments& moments) {
    constexpr i64 PITCH = i64(OUT_CHANNELS) * Config::DILATION_W;
    const auto real = [&](int o) { return Config::WHOLE_GROUPS || o < columns; };
    Result residuals[OUT_COLUMNS] = {}, results[OUT_COLUMNS];
    if constexpr (Fused::HAS_RESIDUAL) {
      UNROLLED (int o = 0; o < OUT_COLUMNS; ++o)
        if (o < columns) residuals[o] = Result::at(static_cast<const T*>(p.epilogue.residual) + first + o * PITCH);
    }
    UNROLLED (int o = 0; o < OUT_COLUMNS; ++o) {
      float values[OUT_VALUES];
      UNROLLED (int v = 0; v < OUT_VALUES; ++v)
        values[v] = Fused::apply(p.epilogue, sums[o][v], affine[v], residuals[o][v]);
      results[o] = Result::rounding(values);
      if (real(o)) results[o].store(p.out + first + o * PITCH);
    }
    if constexpr (Fused::HAS_STATISTICS)
      moments.template add<OUT_COLUMNS>([&](int o, int v) { return results[o][v]; }, real);
  }
};

// Backward-weights. A thread keeps the sums of its filters and the last DEPTH rows of dy; the block adds its threads'
// sums and writes one partial result.
template <class Config>
struct RowsWeights {
  using T = typename Config::T;
  static constexpr int R = Config::R, S = Config::S, U = Config::STRIDE_H, V = Config::STRIDE_W;
  static constexpr int M = Config::MULTIPLIER, FILTERS = Config::VECTOR * M, STAGES = Config::STAGES;
  static constexpr int DEPTH = Strip<Config>::DEPTH, LANES = Strip<Config>::LANES, COLUMNS = Config::COLUMNS;
  using Input = Ring<Config, U, Config::PIXELS, COLUMNS * V, 1>;
  using Gradient = Ring<Config, 1, Config::GROUPS * COLUMNS, COLUMNS, M>;
  using Window = float[DEPTH][COLUMNS][FILTERS];

  struct Params {
    const T *x, *dy;
    float* partials;
    Frame x_frame, y_frame;
    Schedule schedule;
  };

  // The row of dy from `age` steps ago is window[(newest - age) mod DEPTH].
  static DEVICE void accumulate(float (&sums)[FILTERS * R * S], const Window& window, int newest, const Input& input,
                                u32 stage) {
    UNROLLED (int row = 0; row < U; ++row)
      UNROLLED (int i = Config::FIRST_PIXEL; i < Config::END_PIXEL; ++i) {
        const auto values = input.read(stage, row, i);
        UNROLLED (int f = 0; f < FILTERS; ++f) {
          const float value = values[f / M];
          UNROLLED (int s = 0; s < S; ++s) {
            if (i < s || (i - s) % V || (i - s) / V >= COLUMNS) continue;
            UNROLLED (int r = row; r < R; r += U)
              sums[(f * R + r) * S + s] += window[(newest + DEPTH - r / U) % DEPTH][(i - s) / V][f] * value;
          }
        }
      }
  }

  static DEVICE void run(const Params& p) {
    const Schedule& schedule = p.schedule;
    const Strip<Config> strip(schedule);
    T* memory = reinterpret_cast<T*>(shared_memory());
    release_next_kernel();
    const int lead = min(strip.begin, DEPTH - 1), steps = strip.end - strip.begin + lead;
    Input input(memory, p.x, p.x_frame, strip, strip.begin - lead, schedule.period);
    Gradient gradient(memory + Input::SIZE, p.dy, p.y_frame, strip, strip.begin - lead, schedule.period);

    // Fill the ring. The first `lead` steps only fill the window. Bit i of `filled` tells whether x has a real row
    // i steps from now.
    const auto fetch = [&](int step) {
      const bool real = step >= lead && step < steps && input.next_is_real();
      input.template fetch<U == 1>(u32(step) % STAGES, real);
      gradient.template fetch<false>(u32(step) % STAGES, step < steps);
      commit_copies();
      return u32(real);
    };
    u32 filled = 0;
    UNROLLED (int step = 0; step < STAGES - 1; ++step) filled |= fetch(step) << step;

    // Unrolled DEPTH times, so that the window turns without moving a register.
    float sums[FILTERS * R * S] = {};
    Window window = {};
#pragma unroll 1
    for (int first = 0; first < steps; first += DEPTH)
      UNROLLED (int newest = 0; newest < DEPTH; ++newest, filled >>= 1) {
        const u32 step = first + newest;
        await_copies<STAGES - 2>();
        __syncthreads();
        filled |= fetch(step + STAGES - 1) << (STAGES - 1);
        UNROLLED (int q = 0; q < COLUMNS; ++q) {
          const auto values = gradient.read(step % STAGES, 0, q);
          UNROLLED (int f = 0; f < FILTERS; ++f) window[newest][q][f] = values[f];
        }
        if (filled & 1) accumulate(sums, window, newest, input, step % STAGES);
      }

    UNROLLED (int f = 0; f < FILTERS; ++f) add_zero_times<R * S>(sums + f * R * S);
    constexpr int COUNT = Config::C * M * R * S;
    sum_over_members<Config::THREADS, LANES, Config::GROUPS, 1, LANES>(sums, [&](int lane, int index, float total) {
      const int at = (strip.channel * M + lane * FILTERS) * R * S + index;
      if (at < COUNT) p.partials[i64(strip.part) * COUNT + at] = total;
    });
  }
};

}  // namespace convfind::depthwise

namespace convfind {

template <class Config>
using DepthwiseRows = select<Config::DIRECTION == BWD_WEIGHTS, depthwise::RowsWeights<Config>, depthwise::Rows<Config>>;

}  // namespace convfind

// The inner loops of depthwise convolution. A value of the source is loaded once for all the taps of a strip (see
// runs.h), and padding is skipped.
#pragma once

#include "cpu/blocked/staging.h"

namespace convfind::BUILD {

// The rows of the filter that reach one row of the target. Steps are in values.
struct Rows {
  int count;
  i64 in_source, source_step, in_filter, filter_step;
};

// Asks for the next row of both images while this one is computed, a few lines at each turn. The processor's own
// prefetcher loses track of a sweep, which takes a little from each of many pixels.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Real* source, i64 source_values, const Real* target, i64 target_values, i64 turns)
      : source_(source),
        target_(target),
        source_step_(ceil_div(source_values, turns)),
        target_step_(ceil_div(target_values, turns)) {}

  [[gnu::always_inline]] void fetch() { fetch(source_, source_step_), fetch(target_, target_step_); }

 private:
  [[gnu::always_inline]] static void fetch(const Real*& at, i64 step) {
    for (i64 i = 0; i < step; i += kLine) __builtin_prefetch(at + i, 0, 2);
    at += step;
  }

  const Real *source_ = nullptr, *target_ = nullptr;
  i64 source_step_ = 0, target_step_ = 0;
};

// One run of a row of the target, for every vector of channels.
struct Sweep {
  const Runs& runs;
  const Run& run;
  const Rows& rows;
  const Grid &source, &target;
  i64 in_target;
  int vectors;
  Block filters;
  Lookahead& ahead;
};

// Forward and backward-data add to the `pixels`; the `Gradient` of the filter adds to its taps.
template <int Taps, bool Gradient>
[[gnu::always_inline]] inline void slide(Vector (&pixels)[kRunPixels], const Real* source, i64 step, unsigned present,
                                         Real* filter, i64 tap_step) {
  asm("" : "+r"(present));  // or each bit would be tested outside the loop over rows, and spilled
  Vector taps[Taps] = {};
  if constexpr (!Gradient) {
    for (int t = 0; t < Taps; ++t) taps[t] = load(filter + t * tap_step);
  }
#pragma GCC unroll 16
  for (int j = 0; j < kRunPixels + Taps - 1; ++j, source += step) {
    if (__builtin_expect(!(present >> j & 1), 0)) continue;
    const Vector value = load(source);
#pragma GCC unroll 8
    for (int t = 0; t < Taps; ++t) {
      if (j < t || j - t >= kRunPixels) continue;
      if constexpr (Gradient)
        taps[t] += value * pixels[j - t];
      else
        pixels[j - t] += value * taps[t];
    }
  }
  if constexpr (Gradient) {
    for (int t = 0; t < Taps; ++t) store(filter + t * tap_step, load(filter + t * tap_step) + taps[t]);
  }
}

template <int Taps, bool Gradient>
[[gnu::always_inline]] inline void slide_rows(Vector (&pixels)[kRunPixels], const Sweep& s, const Strip& strip, int v) {
  if constexpr (Taps < kStripTaps) {
    if (strip.taps > Taps) return slide_rows<Taps + 1, Gradient>(pixels, s, strip, v);
  }
  const Real* source = s.source.data + (s.rows.in_source + strip.column * s.source.column + v * s.source.vector);
  Real* filter = s.filters.vector(v) + s.rows.in_filter + strip.first_tap * kLanes;
  const i64 step = s.runs.source_step * s.source.column, tap_step = s.runs.tap_step * kLanes;
  for (int r = s.rows.count; r > 0; --r, source += s.rows.source_step, filter += s.rows.filter_step)
    slide<Taps, Gradient>(pixels, source, step, strip.present, filter, tap_step);
}

template <bool Gradient>
[[gnu::noinline]] void sweep(const Sweep& s) {
  const i64 step = s.runs.target_step * s.target.column;
  const int count = s.run.pixels;
  const Strip *first = s.runs.strips.data() + s.run.first_strip, *end = s.runs.strips.data() + s.run.end_strip;
  for (int v = 0; v < s.vectors; ++v) {
    Real* target = s.target.data + (s.in_target + v * s.target.vector);
    s.ahead.fetch();
    Vector pixels[kRunPixels] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kRunPixels; ++i) {
      if (Gradient && i < count) pixels[i] = load(target + i * step);
    }
    for (const Strip* strip = first; strip != end; ++strip) slide_rows<1, Gradient>(pixels, s, *strip, v);
#pragma GCC unroll 8
    for (int i = 0; i < kRunPixels; ++i) {
      if (!Gradient && i < count) store(target + i * step, pixels[i]);
    }
  }
}

}  // namespace convfind::BUILD

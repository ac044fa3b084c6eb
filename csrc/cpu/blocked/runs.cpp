#include "cpu/blocked/params.h"

namespace convfind {
namespace {

// The size of the fewest equal pieces of at most `most`.
int evenly(int total, int most) { return ceil_div(total, ceil_div(total, most)); }

// The same taps, in the order in which they advance through the source.
Phase ascending(Phase w) {
  if (w.offset_step > 0) return w;
  w.first_tap += (w.taps - 1) * w.tap_step, w.first_offset += (w.taps - 1) * w.offset_step;
  w.tap_step = -w.tap_step, w.offset_step = -w.offset_step;
  return w;
}

// Which of `count` pixels, `step` apart from `first`, lie in an image.
unsigned inside(i64 first, i64 step, int count, int width) {
  if (first >= 0 && first + (count - 1) * step < width) return (1u << count) - 1;
  unsigned present = 0;
  for (int j = 0; j < count; ++j, first += step) present |= unsigned(first >= 0 && first < width) << j;
  return present;
}

}  // namespace

Runs::Runs(const Axis& axis, const Range& columns, int width) {
  const Phase any = ascending(axis.phases[0]);
  const int common = std::gcd(axis.source_step, any.offset_step);
  const int pixel_gap = any.offset_step / common, tap_gap = axis.source_step / common;
  source_step = i64(pixel_gap) * axis.source_step, target_step = i64(pixel_gap) * axis.target_step;
  tap_step = i64(tap_gap) * any.tap_step;

  const auto add = [&](const Phase& w, int first_pixel, int pixels) {
    const int start = axis.source_start(columns.begin) + first_pixel * axis.source_step + w.first_offset;
    const int first_strip = strips.size();
    for (int lead = 0; lead < std::min(tap_gap, w.taps); ++lead) {
      const int all = ceil_div(w.taps - lead, tap_gap), most = evenly(all, kStripTaps);
      for (int done = 0; done < all; done += most) {
        const int tap = lead + done * tap_gap, taps = std::min(most, all - done), column = start + tap * w.offset_step;
        if (const unsigned present = inside(column, source_step, pixels + taps - 1, width))
          strips.push_back({column, w.first_tap + tap * w.tap_step, taps, present});
      }
    }
    runs.push_back({columns.begin + w.start + first_pixel * axis.target_step, pixels, first_strip, int(strips.size())});
  };
  for (const Phase& phase : axis.phases) {
    const int pixels = ceil_div(columns.size() - phase.start, axis.target_step);
    for (int lead = 0; lead < std::min(pixel_gap, pixels); ++lead) {
      const int all = ceil_div(pixels - lead, pixel_gap), most = evenly(all, kRunPixels);
      for (int done = 0; done < all; done += most)
        add(ascending(phase), lead + done * pixel_gap, std::min(most, all - done));
    }
  }
  // Left to right, as the memory lies.
  if (axis.phases.size() > 1 || pixel_gap > 1)
    std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.column < b.column; });
}

}  // namespace convfind

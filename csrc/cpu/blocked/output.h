// The epilogue, applied to a block of sums while it is in the cache, on its way to the output.
#pragma once

#include "cpu/blocked/activation.h"
#include "cpu/blocked/staging.h"

namespace convfind::BUILD {

class Output {
 public:
  explicit Output(const BlockedParams& p)
      : p_(p), channels_(vectors_for(p.target().sizes[1]) * kLanes), affine_(affine_table<Real>(p, channels_)) {
    prefer_huge_pages(p.target().data, p.target().bytes());
  }

  // `spare` is as large as `sums` if there is a residual.
  [[gnu::noinline]] void write(i64 box_index, const Box& box, Range channels, Block sums, Real* spare) const {
    const EpilogueParams& e = p_.epilogue;
    const Block residual{spare, sums.plane};
    if (e.residual) {
      Tensor tensor = p_.target();
      tensor.data = const_cast<void*>(e.residual);
      gather(tensor, box, channels, residual);
    }
    const int count = box.pixels() * kLanes;
    for (int v = 0, c = channels.begin; c < channels.end; ++v, c += kLanes) {
      Real* values = sums.vector(v);
      if (!affine_.empty()) {
        const Vector scale = load(&affine_[c]), shift = load(&affine_[channels_ + c]);
        for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * scale + shift);
      }
      if (e.residual) {
        const Real* other = residual.vector(v);
        for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) + load(other + i));
      }
      activate_all(p_.activation, values, count, Real(e.a), Real(e.b));
      if (e.statistics)
        measure(values, box.pixels(), reinterpret_cast<Real*>(e.statistics) + box_index * 2 * channels_ + c);
    }
    scatter(p_.target(), box, channels, sums);
  }

  void finish() const {
    if (p_.statistics) merge_statistics<Real>(p_, channels_);
  }

 private:
  template <class Term>
  static Vector total(const Real* values, int pixels, const Term& term) {
    Vector sums[4] = {};
    int i = 0;
    for (; i + 4 <= pixels; i += 4) {
      for (int j = 0; j < 4; ++j) sums[j] += term(load(values + (i + j) * kLanes));
    }
    for (; i < pixels; ++i) sums[0] += term(load(values + i * kLanes));
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Deviations are taken from the box's own mean, so that a large mean costs the variance no digits.
  void measure(const Real* values, int pixels, Real* partial) const {
    const Vector mean = total(values, pixels, [=](Vector v) { return v; }) / Real(pixels);
    store(partial, mean);
    store(partial + channels_, total(values, pixels, [mean](Vector v) { return (v - mean) * (v - mean); }));
  }

  const BlockedParams& p_;
  const int channels_;
  const std::vector<Real> affine_;
};

}  // namespace convfind::BUILD

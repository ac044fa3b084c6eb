// Finishes the site before a convolution while its input is on the way in: x = activation(raw scale + shift).
// The kernel also writes x, for backward. Its bits are those of passes/pointwise.cuh.
//
// algorithms/prologue.py supplies the constants and the parameters.
#pragma once

#include "passes/channel.cuh"
#include "passes/walk.cuh"

namespace convfind {

struct PrologueParams {
  const float* coefficients;  // see `Coefficient`
  void* x;
  float a, b;  // the activation's arguments
  u32 channels;
};

// Eight channels.
template <class Config>
class Prologue {
 public:
  using V = Vector<typename Config::T, 8>;

  Prologue() = default;
  DEVICE Prologue(const PrologueParams& p, u32 channel)
      : scale_(*reinterpret_cast<const Row*>(p.coefficients + SCALE * p.channels + channel)),
        shift_(*reinterpret_cast<const Row*>(p.coefficients + SHIFT * p.channels + channel)) {}

  // If `writes`, the result is also stored as the elements of x from `at` on.
  DEVICE V apply(const PrologueParams& p, V raw, bool writes, u64 at) const {
    float values[8];
    UNROLLED (int i = 0; i < 8; ++i) values[i] = finished(p, raw[i], scale_[i], shift_[i]);
    const V x = V::rounded(values);
    if (writes) static_cast<V*>(p.x)[at / 8] = x;
    return x;
  }

  // One value, before it is rounded.
  static DEVICE float of(const PrologueParams& p, u32 channel, float raw) {
    const float* column = p.coefficients + channel;
    return finished(p, raw, column[SCALE * p.channels], column[SHIFT * p.channels]);
  }

 private:
  static DEVICE float finished(const PrologueParams& p, float raw, float scale, float shift) {
    return activate(Config::PROLOGUE_ACTIVATION, fmaf(raw, scale, shift), p.a, p.b);
  }

  using Row = Vector<float, 8>;
  Row scale_, shift_;
};

}  // namespace convfind

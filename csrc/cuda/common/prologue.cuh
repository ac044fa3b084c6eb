// Finishes the site before a convolution while its input is on the way in: x = activation(raw scale + shift +
// shortcut). The kernel also writes x, and any mask, for backward. The bits are those of passes/pointwise.cuh.
//
// algorithms/prologue.py supplies the constants and the parameters.
#pragma once

#include "passes/channel.cuh"
#include "passes/walk.cuh"

namespace convfind {

struct PrologueParams {
  const float* coefficients;  // see `Coefficient`
  void* x;
  u8* mask;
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

  // If `writes`, these are also stored as the elements of x from `at` on.
  DEVICE V apply(const PrologueParams& p, V raw, V shortcut, bool writes, i64 at) const {
    float values[8];
    u32 bits = 0;
    UNROLLED (int i = 0; i < 8; ++i) {
      float z = fmaf(raw[i], scale_[i], shift_[i]);
      if constexpr (Config::HAS_SHORTCUT) z += shortcut[i];
      bits |= u32(passes(Config::PROLOGUE_ACTIVATION, z, p.a, p.b)) << i;
      values[i] = activate(Config::PROLOGUE_ACTIVATION, z, p.a, p.b);
    }
    const V x = V::rounded(values);
    if (writes) {
      static_cast<V*>(p.x)[u64(at) / 8] = x;
      if constexpr (Config::PROLOGUE_MASK) p.mask[u64(at) / 8] = u8(bits);
    }
    return x;
  }

 private:
  using Row = Vector<float, 8>;
  Row scale_, shift_;
};

}  // namespace convfind

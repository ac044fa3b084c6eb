// Mean and variance whose accuracy depends neither on the size of the mean nor on where an outlier lies: Welford's
// method, a batch of values at a time, and Chan's rule for merging. The CPU kernels share this file.
//
// Sums of x and its square lose the variance to cancellation under a large mean, and sums about any one value lose it
// when that value is an outlier. Sums about the mean so far do neither, for one more subtraction a value.
#pragma once

#include "common/scalar.cuh"

namespace convfind {

// 1 / count, or anything finite if it is zero.
DEVICE float share_of(float count) { return fast_divide(1.f, count < 1 ? 1.f : count); }
DEVICE double share_of(double count) { return 1 / (count < 1 ? 1. : count); }

struct AllReal {
  DEVICE bool operator()(int) const { return true; }
};

// For `Channels` channels that have each seen `count` values. It starts as zeros.
template <class A, int Channels = 1>
struct Welford {
  A count, mean[Channels];
  A squares[Channels];  // the sum of (value - mean)^2

  // Takes `value(i, channel)` for each i below `Batch` that is `real(i)`. The others may be anything.
  template <int Batch, class Value, class Real = AllReal>
  DEVICE void add(const Value& value, const Real& real = {}) {
    if (count == 0) start<Batch>(value, real);
    follow<Batch>(value, real);
  }

  // The first half of `add`: with no mean so far, the batch's own stands in.
  template <int Batch, class Value, class Real = AllReal>
  DEVICE void start(const Value& value, const Real& real = {}) {
    const A share = share_of(arrivals<Batch>(real));
    UNROLLED (int c = 0; c < Channels; ++c) {
      A sum = 0;
      UNROLLED (int i = 0; i < Batch; ++i) sum += real(i) ? value(i, c) : A(0);
      mean[c] = sum * share;
    }
  }

  // The second half.
  template <int Batch, class Value, class Real = AllReal>
  DEVICE void follow(const Value& value, const Real& real = {}) {
    const A share = share_of(count += arrivals<Batch>(real));
    UNROLLED (int c = 0; c < Channels; ++c) {
      A sum = 0, sum_of_squares = 0;
      UNROLLED (int i = 0; i < Batch; ++i) {
        const A deviation = real(i) ? value(i, c) - mean[c] : A(0);
        sum = i ? sum + deviation : deviation, sum_of_squares += deviation * deviation;
      }
      const A step = sum * share;
      mean[c] += step, squares[c] += sum_of_squares - sum * step;
    }
  }

  DEVICE void operator+=(const Welford& other) {
    const A weight = count == 0 ? A(1) : other.count * share_of(count + other.count);
    UNROLLED (int c = 0; c < Channels; ++c) {
      const A gap = other.mean[c] - mean[c], step = gap * weight;
      mean[c] += step, squares[c] += other.squares[c] + step * count * gap;
    }
    count += other.count;
  }

  DEVICE Welford<A> channel(int c) const { return {count, {mean[c]}, {squares[c]}}; }

  template <int Batch, class Real>
  static DEVICE A arrivals(const Real& real) {
    int arrived = 0;
    UNROLLED (int i = 0; i < Batch; ++i) arrived += real(i);
    return A(arrived);
  }
};

}  // namespace convfind

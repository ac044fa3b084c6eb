// Filters as the product wants them: for each vector of target channels, [source channel][tap][lane].
//
// A vector that spans several groups gets the source channels of them all, with zeros where the groups differ.
#pragma once

#include "cpu/blocked/staging.h"

namespace convfind::BUILD {

// One or two vectors of target channels with the same sources, and those of the sources that a block holds.
struct Panel {
  int target, vectors;
  Range sources, present;
};

template <class Body>
void for_panels(const Tiling& tiling, Range slice, Range block, const Body& body) {
  for (int target = slice.begin, vectors; target < slice.end; target += vectors * kLanes) {
    vectors = 1;
    const Range sources = tiling.sources_of({target, target + kLanes}), present = sources.within(block);
    if (target + kLanes < slice.end) {
      const Range next = tiling.sources_of({target + kLanes, target + 2 * kLanes});
      vectors += next.begin == sources.begin && next.end == sources.end;
    }
    if (present.size() > 0) body(Panel{target, vectors, sources, present});
  }
}

inline Range sources_of_vector(const BlockedParams& p, const Tiling& tiling, int target) {
  return p.lanewise ? Range{target, target + 1} : tiling.sources_of({target, target + kLanes});
}

inline Phase every_tap(const BlockedParams& p, int axis) { return {0, 0, 1, p.w.sizes[2 + axis], 0, 0}; }

// Moves the taps of one phase, for `sources` and the vector that starts at `target`, between `w` and `packed`.
template <bool In>
[[gnu::noinline]] void move_filters(const BlockedParams& p, const Tiling& tiling, int target, Range sources,
                                    const Phase& down, const Phase& across, Real* packed) {
  const Tensor& w = p.w;
  const int per_channel = down.taps * across.taps * kLanes;
  if (per_channel == 0) return;
  const bool backward = p.direction == BWD_DATA;
  const i64 corner = down.first_tap * w.strides[2] + across.first_tap * w.strides[3];
  const auto transfer = [&](i64 offset, Real* place, int channels, i64 channel_stride, int source_count) {
    return Transfer{w,
                    corner + offset,
                    {place, 0},
                    channels,
                    channel_stride,
                    {{source_count, w.strides[!backward], per_channel},
                     {down.taps, down.tap_step * w.strides[2], across.taps * kLanes},
                     {across.taps, across.tap_step * w.strides[3], kLanes}}};
  };
  const Range targets = Range{target, target + kLanes}.within({0, p.target().sizes[1]});
  if (p.lanewise) return move<In>(transfer(target * w.strides[0], packed, targets.size(), w.strides[0], 1));

  const int per_group = tiling.targets_per_group;
  const Range groups{target / per_group, (targets.end - 1) / per_group + 1};
  if (In && groups.size() > 1) std::fill_n(packed, sources.size() * per_channel, Real(0));
  for (int group = groups.begin; group < groups.end; ++group) {
    const Range to = targets.within({group * per_group, (group + 1) * per_group});
    const Range from = sources.within({group * tiling.sources_per_group, (group + 1) * tiling.sources_per_group});
    if (from.size() <= 0) continue;
    const int k = backward ? from.begin : to.begin, c = (backward ? to.begin : from.begin) - group * w.sizes[1];
    const Transfer t = transfer(k * w.strides[0] + c * w.strides[1],
                                packed + (from.begin - sources.begin) * per_channel + to.begin - target, to.size(),
                                w.strides[backward], from.size());
    groups.size() > 1 ? move_scalars<In>(t) : move<In>(t);
  }
}

// The gradient of the filters, which tasks deliver piece by piece: straight to `w`, or to partial sums in scratch.
class FilterGradient {
 public:
  FilterGradient(const BlockedParams& p, const Tiling& tiling)
      : p_(p), tiling_(tiling), vectors_(vectors_for(p.w.sizes[0])), plane_(i64(p.reach) * p.taps() * kLanes) {}

  void deliver(int part, int target, Range sources, Real* sums) const {
    if (p_.parts == 1) return write(target, sources, sums);
    const int before = sources.begin - sources_of_vector(p_, tiling_, target).begin, each = p_.taps() * kLanes;
    std::copy_n(sums, sources.size() * each, partial(part, target / kLanes) + before * each);
  }

  // Adds up the parts, in order.
  void finish(int threads) const {
    if (p_.parts == 1) return;
    parallel_for(vectors_, threads, [this](int v) {
      const Range sources = sources_of_vector(p_, tiling_, v * kLanes);
      Real* total = partial(0, v);
      for (int part = 1; part < p_.parts; ++part) {
        const Real* term = partial(part, v);
        for (int i = 0, end = sources.size() * p_.taps() * kLanes; i < end; i += kLanes)
          store(total + i, load(total + i) + load(term + i));
      }
      write(v * kLanes, sources, total);
    });
  }

 private:
  Real* partial(int part, int v) const { return static_cast<Real*>(p_.filters) + (i64(part) * vectors_ + v) * plane_; }
  void write(int target, Range sources, Real* sums) const {
    move_filters<false>(p_, tiling_, target, sources, every_tap(p_, 0), every_tap(p_, 1), sums);
  }

  const BlockedParams& p_;
  const Tiling& tiling_;
  const int vectors_;
  const i64 plane_;
};

// What one task of backward-weights covers.
struct GradientTask {
  int part;
  Range slice, block;
  i64 first_box, end_box;

  GradientTask(const BlockedParams& p, const Tiling& tiling, int blocks, i64 task)
      : part(task / blocks / tiling.slices()),
        slice(tiling.slice(task / blocks % tiling.slices())),
        first_box(tiling.boxes() * part / p.parts),
        end_box(tiling.boxes() * (part + 1) / p.parts) {
    const Range all = tiling.sources_of(slice);
    const int begin = all.begin + task % blocks * p.sources;
    block = all.within({begin, begin + p.sources});
  }
};

}  // namespace convfind::BUILD

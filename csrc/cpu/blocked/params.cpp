#include "cpu/blocked/params.h"

namespace convfind {

Tiling::Tiling(const BlockedParams& p)
    : sources_per_group(p.source().sizes[1] / p.groups),
      targets_per_group(p.target().sizes[1] / p.groups),
      p_(p),
      channels_(p.target().sizes[1]) {
  for (int axis = 0; axis < 3; ++axis) {
    extent_[axis] = p.target().sizes[axis ? axis + 1 : 0];
    counts_[axis] = ceil_div(extent_[axis], p.box[axis]);
  }
}

Box Tiling::box(i64 index) const {
  Box box;
  for (int axis = 2; axis >= 0; index /= counts_[axis--]) {
    box.first[axis] = index % counts_[axis] * p_.box[axis];
    box.sizes[axis] = std::min(p_.box[axis], extent_[axis] - box.first[axis]);
  }
  return box;
}

int Tiling::blocks() const {
  int most = 0;
  for (int index = 0; index < slices(); ++index) most = std::max(most, sources_of(slice(index)).size());
  return ceil_div(most, p_.sources);
}

Axis::Axis(const BlockedParams& p, int axis) {
  const int taps = p.w.sizes[2 + axis], stride = p.stride[axis], pad = p.padding[axis], dilation = p.dilation[axis];
  const int size = p.box[1 + axis], reach = (taps - 1) * dilation;
  if (p.direction != BWD_DATA) {
    source_step = stride, target_step = 1, lowest = -pad, extent = (size - 1) * stride + reach + 1;
    phases = {{0, 0, 1, taps, 0, dilation}};
    return;
  }
  // Target pixel `start + i * stride` meets tap r in source pixel `i + (start + pad - r * dilation) / stride`.
  source_step = 1, target_step = stride;
  lowest = pad >= reach ? ceil_div(pad - reach, stride) : -((reach - pad) / stride);
  extent = std::max(1, (size - 1 + pad) / stride - lowest + 1);
  const int tap_step = stride / std::gcd(stride, dilation);
  for (int start = 0; start < std::min(stride, size); ++start) {
    int first = 0;
    while (first < taps && (start + pad - first * dilation) % stride) ++first;
    phases.push_back({start, first, tap_step, ceil_div(taps - first, tap_step),
                      (start + pad - first * dilation) / stride - lowest, -tap_step * dilation / stride});
  }
}

Window::Window(const BlockedParams& p, int lanes, int (*plane_for)(int))
    : down(p, 0), across(p, 1), plane(plane_for(p.box[0] * down.extent * across.extent)), p_(p) {
  for (const Phase& h : down.phases) {
    for (const Phase& w : across.phases) {
      for (int c = 0; c < p.sources; ++c) {
        for (int r = 0; r < h.taps; ++r) {
          const int line = c / lanes * plane + c % lanes + (h.first_offset + r * h.offset_step) * across.extent * lanes;
          for (int s = 0; s < w.taps; ++s) taps.push_back(line + (w.first_offset + s * w.offset_step) * lanes);
        }
      }
    }
  }
  for (int shape = 0; shape < 8; ++shape) {
    int sizes[3];
    for (int axis = 0; axis < 3; ++axis)
      sizes[axis] = shape >> axis & 1 ? p.target().sizes[axis ? axis + 1 : 0] % p.box[axis] : p.box[axis];
    if (sizes[0] && sizes[1] && sizes[2]) pixels_[shape] = list_pixels(sizes, lanes);
  }
}

Window::Pixels Window::list_pixels(const int (&sizes)[3], int lanes) const {
  const std::vector<int> room(sizes[0] * sizes[1] * sizes[2]);
  Pixels list{{0}, room, room};
  int count = 0;
  for (const Phase& h : down.phases) {
    for (const Phase& w : across.phases) {
      for (int image = 0; image < sizes[0]; ++image) {
        for (int row = h.start, i = 0; row < sizes[1]; row += down.target_step, i += down.source_step) {
          int from = (image * down.extent + i) * across.extent;
          for (int column = w.start; column < sizes[2]; column += across.target_step, from += across.source_step) {
            list.in_source[count] = from * lanes;
            list.in_target[count++] = ((image * sizes[1] + row) * sizes[2] + column) * lanes;
          }
        }
      }
      list.starts.push_back(count);
    }
  }
  return list;
}

template <class A>
std::vector<A> affine_table(const BlockedParams& p, int channels) {
  const EpilogueParams& e = p.epilogue;
  std::vector<A> table(e.bias || e.mean ? 2 * channels : 0);
  const auto fill = [&](auto zero) {
    using T = decltype(zero);
    for (int c = 0; c < p.target().sizes[1]; ++c) {
      const auto affine =
          p.norm_is_fp32 ? channel_affine<T, float>(e, c, e.bias, e.mean) : channel_affine<T, T>(e, c, e.bias, e.mean);
      table[c] = affine.scale, table[channels + c] = affine.shift;
    }
  };
  if (!table.empty()) with_type<A>(p.x.dtype, fill);
  return table;
}

template <class A>
void merge_statistics(const BlockedParams& p, int channels) {
  const Tiling tiling(p);
  const A* partial = reinterpret_cast<const A*>(p.epilogue.statistics);
  std::vector<double> means(channels), deviations(channels);
  double seen = 0;
  for (i64 box = 0; box < tiling.boxes(); ++box, partial += 2 * channels) {
    const double pixels = tiling.box(box).pixels(), share = pixels / (seen + pixels);
    for (int c = 0; c < channels; ++c) {
      const double gap = partial[c] - means[c];
      means[c] += gap * share;
      deviations[c] += partial[channels + c] + gap * gap * seen * share;
    }
    seen += pixels;
  }
  A* statistics = static_cast<A*>(p.statistics);
  for (int c = 0, real = p.target().sizes[1]; c < real; ++c)
    statistics[c] = A(means[c]), statistics[real + c] = A(max_or_nan(deviations[c] / seen, 0.));
}

template std::vector<float> affine_table(const BlockedParams&, int);
template std::vector<double> affine_table(const BlockedParams&, int);
template void merge_statistics<float>(const BlockedParams&, int);
template void merge_statistics<double>(const BlockedParams&, int);

}  // namespace convfind

// The vector type that the kernels are written over. A build names its namespace `BUILD`, and declares in it the scalar
// `Real` and `kVectorBytes`.
#pragma once

namespace convfind::BUILD {

constexpr int kLanes = kVectorBytes / sizeof(Real);
constexpr int kDtype = is_same<Real, float> ? FP32 : FP64;
constexpr int kLine = 64 / sizeof(Real);  // a cache line

using Vector [[gnu::vector_size(kVectorBytes)]] = Real;
using Bits [[gnu::vector_size(kVectorBytes)]] = select<is_same<Real, float>, int, i64>;
using Unaligned [[gnu::vector_size(kVectorBytes), gnu::aligned(sizeof(Real))]] = Real;

inline Vector load(const Real* from) { return *reinterpret_cast<const Unaligned*>(from); }
inline void store(Real* to, Vector v) { *reinterpret_cast<Unaligned*>(to) = v; }
inline Vector broadcast(Real value) { return value - Vector{}; }

inline int vectors_for(int channels) { return ceil_div(channels, kLanes); }

// Room for `count` vectors that is an odd number of cache lines, so that such planes fall into different cache sets.
inline int plane_for(int count) { return (ceil_div(count * kLanes, kLine) | 1) * kLine; }

template <class V, int Count>
inline void transpose(V (&v)[Count]) {
  if constexpr (Count == 2) {
    const V first = __builtin_shufflevector(v[0], v[1], 0, 2);
    v[1] = __builtin_shufflevector(v[0], v[1], 1, 3), v[0] = first;
  } else if constexpr (Count == 4) {
    const V a = __builtin_shufflevector(v[0], v[1], 0, 4, 1, 5), b = __builtin_shufflevector(v[0], v[1], 2, 6, 3, 7);
    const V c = __builtin_shufflevector(v[2], v[3], 0, 4, 1, 5), d = __builtin_shufflevector(v[2], v[3], 2, 6, 3, 7);
    v[0] = __builtin_shufflevector(a, c, 0, 1, 4, 5), v[1] = __builtin_shufflevector(a, c, 2, 3, 6, 7);
    v[2] = __builtin_shufflevector(b, d, 0, 1, 4, 5), v[3] = __builtin_shufflevector(b, d, 2, 3, 6, 7);
  } else {
    V pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
      pairs[i] = __builtin_shufflevector(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
      pairs[i + 1] = __builtin_shufflevector(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; ++i) {
      const V a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
      quads[2 * i] = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
      quads[2 * i + 1] = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; ++i) {
      v[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
      v[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
  }
}

}  // namespace convfind::BUILD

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

template <int... Lanes, class V>
inline V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, Bits{Lanes...});
#endif
}

template <class V, int Count>
inline void transpose(V (&v)[Count]) {
  if constexpr (Count == 2) {
    const V first = shuffle<0, 2>(v[0], v[1]);
    v[1] = shuffle<1, 3>(v[0], v[1]), v[0] = first;
  } else if constexpr (Count == 4) {
    const V a = shuffle<0, 4, 1, 5>(v[0], v[1]), b = shuffle<2, 6, 3, 7>(v[0], v[1]);
    const V c = shuffle<0, 4, 1, 5>(v[2], v[3]), d = shuffle<2, 6, 3, 7>(v[2], v[3]);
    v[0] = shuffle<0, 1, 4, 5>(a, c), v[1] = shuffle<2, 3, 6, 7>(a, c);
    v[2] = shuffle<0, 1, 4, 5>(b, d), v[3] = shuffle<2, 3, 6, 7>(b, d);
  } else if constexpr (Count == 16) {
    for (int round = 0; round < 4; ++round) {
      V zipped[16];
      for (int i = 0; i < 8; ++i) {
        zipped[2 * i] = shuffle<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(v[i], v[i + 8]);
        zipped[2 * i + 1] = shuffle<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(v[i], v[i + 8]);
      }
      for (int i = 0; i < 16; ++i) v[i] = zipped[i];
    }
  } else {
    V pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
      pairs[i] = shuffle<0, 8, 1, 9, 4, 12, 5, 13>(v[i], v[i + 1]);
      pairs[i + 1] = shuffle<2, 10, 3, 11, 6, 14, 7, 15>(v[i], v[i + 1]);
    }
    for (int i = 0; i < 4; ++i) {
      const V a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
      quads[2 * i] = shuffle<0, 1, 8, 9, 4, 5, 12, 13>(a, b);
      quads[2 * i + 1] = shuffle<2, 3, 10, 11, 6, 7, 14, 15>(a, b);
    }
    for (int i = 0; i < 4; ++i) {
      v[i] = shuffle<0, 1, 2, 3, 8, 9, 10, 11>(quads[i], quads[i + 4]);
      v[i + 4] = shuffle<4, 5, 6, 7, 12, 13, 14, 15>(quads[i], quads[i + 4]);
    }
  }
}

}  // namespace convfind::BUILD

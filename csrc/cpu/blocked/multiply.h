// The one register-blocked product behind every direction and every kind of filter:
//
//   out[places[row]] = sum over i < depth of a[rows[row] + steps[i]] * b[i]
//
// `out` and `b` are one or two vectors wide, and a value of `a` is broadcast. Forward, rows are pixels and steps are
// channels and taps; backward-weights exchanges the two tables. So strides, dilation and filter sizes need no code of
// their own, and a block of rows may run across lines and images.
#pragma once

#include "cpu/blocked/staging.h"

namespace convfind::BUILD {

struct Product {
  const Real* a;
  const int *rows, *steps, *places;
  int count, depth;
  Block b, out;
  bool accumulate;
};

// Rows past the end repeat the last one.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_block(const Product& p, int first, int last) {
  const Real* a[Rows];
  for (int i = 0; i < Rows; ++i) {
    a[i] = p.a + p.rows[std::min(first + i, last)];
    asm("" : "+r"(a[i]));  // keeps each row's address in a register, for indexed loads
  }
  Vector sums[Rows][Vectors] = {};
  const Real* b = p.b.data;
  const i64 plane = p.b.plane;
  for (const int *step = p.steps, *end = step + p.depth; step != end; ++step, b += kLanes) {
    const i64 offset = *step;
    Vector right[Vectors];
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * plane);
    for (int i = 0; i < Rows; ++i) {
      const Vector left = broadcast(a[i][offset]);
      for (int v = 0; v < Vectors; ++v) sums[i][v] += left * right[v];
    }
  }
  const auto place = [&](int i, int v) { return p.out.vector(v) + p.places[std::min(first + i, last)]; };
  if (p.accumulate) {
    for (int i = 0; i < Rows; ++i) {
      for (int v = 0; v < Vectors; ++v) sums[i][v] += load(place(i, v));
    }
  }
  for (int i = 0; i < Rows; ++i) {
    for (int v = 0; v < Vectors; ++v) store(place(i, v), sums[i][v]);
  }
}

// Sixteen registers hold 6 x 2 sums. AVX-512 has room for more, until the rows' addresses run out of registers. A
// single vector is bound by its loads, and nine sums hide their latency.
template <int Vectors>
[[gnu::noinline]] void multiply_rows(const Product& p) {
  constexpr int kRows = Vectors == 1 ? 9 : kVectorBytes == 64 ? 8 : 6, kFewRows = 4;
  int first = 0;
  // Two short blocks beat a whole one and a nearly empty one.
  for (; p.count - first >= kRows && (kRows >= 2 * kFewRows || p.count - first != 2 * kFewRows); first += kRows)
    multiply_block<kRows, Vectors>(p, first, first + kRows - 1);
  for (; first < p.count; first += kFewRows) multiply_block<kFewRows, Vectors>(p, first, p.count - 1);
}

inline void multiply(const Product& p, int vectors) { vectors == 2 ? multiply_rows<2>(p) : multiply_rows<1>(p); }

// 0, 1, 2 ... vectors: the table of rows that lie side by side.
inline std::vector<int> consecutive(int count) {
  std::vector<int> table(count);
  for (int i = 0; i < count; ++i) table[i] = i * kLanes;
  return table;
}

}  // namespace convfind::BUILD

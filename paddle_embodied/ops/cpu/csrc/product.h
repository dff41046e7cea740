// Matrix products. The innermost loop of each is a few rows by a few vectors, whose sums stay in registers.
#pragma once
#include "factors.h"

constexpr int kMicroRows = 6;
constexpr int kMicroVectors = kLanes == 16 ? 4 : 2;  // what fits in the registers

template <class T>
struct View {
  const T* data;
  Size row, column;
  const T* at(Size r, Size c) const { return data + r * row + c * column; }
  View from(Size r, Size c) const { return {at(r, c), row, column}; }
};
using Strided = View<float>;

template <class Kind, int Rows, int Vectors>
struct Sums {
  Vec values[Rows][Vectors];

  template <class Visit>
  [[gnu::always_inline]] void each(Visit visit) {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) visit(values[r][v], r, v * kLanes);
  }

  // Adds a column of the left matrix, whose elements are `a_row` apart, times a row of the right one.
  [[gnu::always_inline]] void add(const float* a, Size a_row, const float* b) {
    Vec row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) row[v] = at(b + v * kLanes);
    each([&](Vec& sum, int r, int lane) { sum = Kind::added(sum, splat(a[r * a_row]), row[lane / kLanes]); });
  }
};

template <class Kind, int Rows, int Vectors>
[[gnu::always_inline]] inline void micro_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int depth,
                                                 bool add) {
  Sums<Kind, Rows, Vectors> sums;
  sums.each([&](Vec& sum, int r, int lane) { sum = add ? at(c + r * c_row + lane) : Vec{}; });
#pragma GCC unroll 2
  for (int i = 0; i < depth; ++i) sums.add(a.at(0, i), a.row, b + i * b_row);
  sums.each([&](Vec& sum, int r, int lane) { put(c + r * c_row + lane, sum); });
}

template <class Kind, int Vectors>
[[gnu::noinline]] void column_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int depth,
                                      bool add) {
  int r = 0;
  if constexpr (2 * Vectors <= kMicroVectors)  // it takes eight sums or more to fill the pipeline
    for (; r + 8 <= rows; r += 8) micro_product<Kind, 8, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + kMicroRows <= rows && rows - r != 8; r += kMicroRows)  // two fours fill the pipeline; six and two do not
    micro_product<Kind, kMicroRows, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 4 <= rows; r += 4) micro_product<Kind, 4, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 2 <= rows; r += 2) micro_product<Kind, 2, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  if (r < rows) micro_product<Kind, 1, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
}

// c[rows, columns] = or += a[rows, depth] b[depth, columns], all in cache. `columns` is a whole number of vectors.
// Both factors are words of the kind, and `depth` counts words.
template <class Kind = Floats>
void small_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int columns, int depth, bool add) {
  int j = 0;
  for (; j + kMicroVectors * kLanes <= columns; j += kMicroVectors * kLanes)
    column_product<Kind, kMicroVectors>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  if constexpr (kMicroVectors > 3)
    if (j + 3 * kLanes == columns) return column_product<Kind, 3>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) column_product<Kind, 2>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  if (j < columns) column_product<Kind, 1>(a, b + j, b_row, c + j, c_row, rows, depth, add);
}

// What a product is added to. Either may be null. `cells` is laid out as the result, and may be the result itself.
struct Addends {
  const float *bias, *cells;
  Addends from(Size r, Size c, Size row) const { return {bias ? bias + c : nullptr, cells ? cells + r * row + c : nullptr}; }
};

// c[rows, columns] = a[rows, depth] b[depth, columns] + addends, on all threads. Each input has a stride of 1.
// Integers lie by row, and come with their columns' `scales`.
template <class Kind, class T>
void product_of(Strided a, View<T> b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth,
                const float* scales = nullptr);

template <class T = float>
void product(Strided a, View<T> b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth,
             bool in_bfloat16 = false) {
  (in_bfloat16 ? product_of<Halves, T> : product_of<Floats, T>)(a, b, addends, c, c_row, rows, columns, depth, nullptr);
}

// How a layer multiplies by its weight: in which type, and in which type that is stored.
struct Mode {
  Size bits;
  bool in_bfloat16() const { return bits & 1; }
  bool has_narrow_weight() const { return bits & 2; }

  // The weight's view starts `first` elements in.
  void multiply(Strided a, const void* weight, Size first, Size row, Size column, Addends addends, float* c, Size c_row, Size rows,
                Size columns, Size depth) const {
    const auto by = [&](auto* data) {
      product(a, View<std::decay_t<decltype(*data)>>{data + first, row, column}, addends, c, c_row, rows, columns, depth, in_bfloat16());
    };
    has_narrow_weight() ? by(static_cast<const Half*>(weight)) : by(static_cast<const float*>(weight));
  }
};

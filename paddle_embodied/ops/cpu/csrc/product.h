// The innermost loop of every matrix product here: a few rows by a few vectors, whose sums stay in registers.
#pragma once
#include "simd.h"

constexpr int kMicroRows = 6;
constexpr int kMicroVectors = kLanes == 16 ? 4 : 2;  // what fits in the registers

struct Strided {
  const float* data;
  Size row, column;
  const float* at(Size r, Size c) const { return data + r * row + c * column; }
  Strided from(Size r, Size c) const { return {at(r, c), row, column}; }
};

[[gnu::always_inline]] inline void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__) && defined(__GNUC__) && !defined(__clang__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // left to itself, GCC moves the sums between registers
#else
  sum += a * b;
#endif
}

template <int Rows, int Vectors>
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
    each([&](Vec& sum, int r, int lane) { add_product(sum, splat(a[r * a_row]), row[lane / kLanes]); });
  }
};

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void micro_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int depth,
                                                 bool add) {
  Sums<Rows, Vectors> sums;
  sums.each([&](Vec& sum, int r, int lane) { sum = add ? at(c + r * c_row + lane) : Vec{}; });
#pragma GCC unroll 2
  for (int i = 0; i < depth; ++i) sums.add(a.at(0, i), a.row, b + i * b_row);
  sums.each([&](Vec& sum, int r, int lane) { put(c + r * c_row + lane, sum); });
}

template <int Vectors>
[[gnu::noinline]] void column_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int depth,
                                      bool add) {
  int r = 0;
  if constexpr (Vectors == 1)  // it takes eight sums to fill the pipeline
    for (; r + 8 <= rows; r += 8) micro_product<8, 1>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + kMicroRows <= rows && rows - r != 8; r += kMicroRows)  // two fours fill the pipeline; six and two do not
    micro_product<kMicroRows, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 4 <= rows; r += 4) micro_product<4, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 2 <= rows; r += 2) micro_product<2, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
  if (r < rows) micro_product<1, Vectors>(a.from(r, 0), b, b_row, c + r * c_row, c_row, depth, add);
}

// c[rows, columns] = or += a[rows, depth] b[depth, columns], all in cache. `columns` is a whole number of vectors.
inline void small_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int columns, int depth,
                          bool add) {
  int j = 0;
  for (; j + kMicroVectors * kLanes <= columns; j += kMicroVectors * kLanes)
    column_product<kMicroVectors>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) column_product<2>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  if (j < columns) column_product<1>(a, b + j, b_row, c + j, c_row, rows, depth, add);
}

// What a product is added to. Either may be null. `cells` is laid out as the result, and may be the result itself.
struct Addends {
  const float *bias, *cells;
  Addends from(Size r, Size c, Size row) const { return {bias ? bias + c : nullptr, cells ? cells + r * row + c : nullptr}; }
};

// c[rows, columns] = a[rows, depth] b[depth, columns] + addends, on all threads. Each input has a stride of 1.
void product(Strided a, Strided b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth);

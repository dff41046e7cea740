// `groups` gives each row's place in a table of biases, scales, shifts or gates. Null means row 0 for all.
#pragma once
#include <omp.h>

#include "simd.h"

inline Size place(const int32_t* groups, Size row, Size width) { return groups ? groups[row] * width : 0; }

// table[group] = the sum of term(row, column) over the group's rows. Threads split the columns, so the order is fixed.
template <class Term>
void sum_by_group(float* table, Size table_rows, const int32_t* groups, Size rows, Size width, Term term) {
  std::fill_n(table, table_rows * width, 0.f);
#pragma omp parallel if (rows * width > kWorthThreads)
  {
    const Size share = (width / omp_get_num_threads() + 16) / 16 * 16;
    const Size first = omp_get_thread_num() * share, last = std::min(width, first + share);
    for (Size row = 0; row < rows; ++row) {
      float* sums = table + place(groups, row, width);
#pragma omp simd
      for (Size i = first; i < last; ++i) sums[i] += term(row, i);
    }
  }
}

// `groups` gives each row's place in a table of biases, scales, shifts or gates. Null means row 0 for all.
#pragma once
#include <omp.h>

#include "simd.h"

inline Size place(const int32_t* groups, Size row, Size width) { return groups ? groups[row] * width : 0; }

inline Size available_threads() { return omp_in_parallel() ? 1 : omp_get_max_threads(); }

// Calls work(first, last, sums) for each thread's run of `count` rows, which is the run that the kernels before and after
// give it too. Its `size` sums start as zeros, and are added into `total` in the threads' order.
template <class T, class Work>
void sum_over_shares(T* total, Size size, Size count, bool is_worth_threads, Work work) {
#pragma omp parallel if (is_worth_threads)
  {
    const Size threads = omp_get_num_threads(), thread = omp_get_thread_num();
    std::vector<T> own(thread ? size : 0);
    if (!thread) std::fill_n(total, size, T{});
    work(count * thread / threads, count * (thread + 1) / threads, thread ? own.data() : total);
#pragma omp for ordered schedule(static, 1) nowait
    for (Size turn = 0; turn < threads; ++turn) {
#pragma omp ordered
      for (size_t i = 0; i < own.size(); ++i) total[i] += own[i];
    }
  }
}

// table[group] = the sum of term(row, column) over the group's rows.
template <class Term>
void sum_by_group(float* table, Size table_rows, const int32_t* groups, Size rows, Size width, Term term) {
  const bool is_worth_threads = rows * width > kWorthThreads && rows > 4 * table_rows;
  sum_over_shares(table, table_rows * width, rows, is_worth_threads, [=](Size first, Size last, float* own) {
    for (Size row = first; row < last; ++row) {
      float* sums = own + place(groups, row, width);
#pragma omp simd
      for (Size i = 0; i < width; ++i) sums[i] += term(row, i);
    }
  });
}

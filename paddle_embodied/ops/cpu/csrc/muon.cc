// Muon's whole update of one matrix. `muon` in optimizer.py has the same steps in plain Paddle.
#include <memory>

#include "product.h"

// Each iteration multiplies x by constant + linear G + square G G, where G is its smaller Gram matrix.
extern "C" void muon(float* weight, const float* gradient, float* momentum, Size rows, Size columns,
                     Size iterations, double beta, double keep, double rate, double least_norm, double constant,
                     double linear, double square) {
  const Size count = rows * columns, side = std::min(rows, columns), cells = side * side;
  const std::unique_ptr<float[]> room(new float[2 * count + 3 * cells]);
  float *x = room.get(), *next = x + count, *gram = next + count, *inner = gram + cells, *factor = inner + cells;
  const float old_part = beta, new_part = 1 - beta;
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (Size i = 0; i < count; ++i) {
    momentum[i] = old_part * momentum[i] + new_part * gradient[i];
    x[i] = old_part * momentum[i] + new_part * gradient[i];
    squares += double(x[i]) * x[i];
  }
  const float inverse = 1 / std::max(std::sqrt(squares), least_norm);
  for (Size i = 0; i < count; ++i) x[i] *= inverse;

  const bool is_tall = rows > columns;
  for (Size iteration = 0; iteration < iterations; ++iteration, std::swap(x, next)) {
    const Strided by_row{x, columns, 1}, by_column{x, 1, columns};
    product(is_tall ? by_column : by_row, is_tall ? by_row : by_column, {}, gram, side, side, side, count / side);
    for (Size i = 0; i < cells; ++i) inner[i] = float(square) * gram[i];
    for (Size i = 0; i < side; ++i) inner[i * side + i] += linear;
    product({gram, side, 1}, {inner, side, 1}, {}, factor, side, side, side, side);
    for (Size i = 0; i < side; ++i) factor[i * side + i] += constant;
    const Strided polynomial{factor, side, 1};
    product(is_tall ? by_row : polynomial, is_tall ? polynomial : by_row, {}, next, columns, rows, columns, side);
  }
  const float kept = keep, step = rate;
  for (Size i = 0; i < count; ++i) weight[i] = weight[i] * kept - step * x[i];
}

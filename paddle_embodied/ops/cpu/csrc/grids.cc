// Kernels over channels-last grids, [images, rows, columns, width], with zeros beyond their edges.
#include <omp.h>

#include <vector>

#include "simd.h"

namespace {

// Calls visit(tap, cell) for each tap of a centred `kernel` x `kernel` window that lies inside the grid.
template <class Visit>
inline void for_taps(Size image, Size row, Size column, Size rows, Size columns, Size kernel, Visit visit) {
  const Size top = row - kernel / 2, left = column - kernel / 2;
  for (Size y = std::max<Size>(top, 0); y < std::min(top + kernel, rows); ++y)
    for (Size x = std::max<Size>(left, 0); x < std::min(left + kernel, columns); ++x)
      visit((y - top) * kernel + x - left, (image * rows + y) * columns + x);
}

// Calls visit(window, tap, cell) for the windows of one image, one every `stride` cells.
template <class Visit>
inline void for_windows(Size image, Size rows, Size columns, Size kernel, Size stride, Visit visit) {
  Size window = image * ((rows + stride - 1) / stride) * ((columns + stride - 1) / stride);
  for (Size row = 0; row < rows; row += stride)
    for (Size column = 0; column < columns; column += stride, ++window)
      for_taps(image, row, column, rows, columns, kernel, [&](Size tap, Size cell) { visit(window, tap, cell); });
}

// A row of a grid, between the one above it and the one below. `line` counts the rows of all images.
struct Lines {
  const float* at[3];
  Lines(const float* x, const float* zeros, Size line, Size rows, Size length)
      : at{line % rows ? x + (line - 1) * length : zeros, x + line * length,
           (line + 1) % rows ? x + (line + 1) * length : zeros} {}
};

// Calls visit(first channel, lanes). Whole vectors get a call of their own, in which the number of lanes is a constant.
template <class Visit>
[[gnu::always_inline]] inline void for_vectors(Size first, Size last, Visit visit) {
  for (; first + kLanes <= last; first += kLanes) visit(first, kLanes);
  if (first < last) visit(first, last - first);
}

}  // namespace

extern "C" {

// Each window's values, ordered (channel, tap) like a convolution's kernel.
void unfold_forward(const float* x, float* y, Size images, Size rows, Size columns, Size width, Size kernel,
                    Size stride) {
  const Size taps = kernel * kernel;
  const Size each = ((rows + stride - 1) / stride) * ((columns + stride - 1) / stride) * width * taps;
#pragma omp parallel for if (images * each > kWorthThreads)
  for (Size image = 0; image < images; ++image) {
    std::fill_n(y + image * each, each, 0.f);
    for_windows(image, rows, columns, kernel, stride, [&](Size window, Size tap, Size cell) {
      for (Size i = 0; i < width; ++i) y[(window * width + i) * taps + tap] = x[cell * width + i];
    });
  }
}

void unfold_backward(const float* d_y, float* d_x, Size images, Size rows, Size columns, Size width, Size kernel,
                     Size stride) {
  const Size taps = kernel * kernel, each = rows * columns * width;
#pragma omp parallel for if (images * each > kWorthThreads)
  for (Size image = 0; image < images; ++image) {
    std::fill_n(d_x + image * each, each, 0.f);
    for_windows(image, rows, columns, kernel, stride, [&](Size window, Size tap, Size cell) {
      for (Size i = 0; i < width; ++i) d_x[cell * width + i] += d_y[(window * width + i) * taps + tap];
    });
  }
}

// The weight is [width, 9]. Mirrored and with no bias, this gives the gradient of its own input.
void depthwise(const float* x, const float* weight, const float* bias, float* y, Size mirrored, Size plus_input,
               Size images, Size rows, Size columns, Size width) {
  const Size padded = rounded_up(width, kLanes);
  std::vector<float> by_tap(9 * padded), zeros(columns * width);
  for (Size i = 0; i < width; ++i)
    for (Size tap = 0; tap < 9; ++tap) by_tap[tap * padded + i] = weight[i * 9 + (mirrored ? 8 - tap : tap)];
  for (Size i = 0; plus_input && i < width; ++i) by_tap[4 * padded + i] += 1;
#pragma omp parallel for if (images * rows * columns * width > kWorthThreads)
  for (Size line = 0; line < images * rows; ++line) {
    const Lines lines(x, zeros.data(), line, rows, columns * width);
    for_vectors(0, width, [&](Size i, Size lanes) __attribute__((always_inline)) {
      Vec taps[9], next = bias ? load(bias + i, lanes) : Vec{}, own = next;
      const Vec start = next;
      for (int tap = 0; tap < 9; ++tap) taps[tap] = at(&by_tap[tap * padded + i]);
      // Each column of inputs is read once, and goes to the result before it, its own and the next.
      float* out = y + line * columns * width + i;
      for (Size column = 0; column < columns; ++column) {
        Vec before = own;
        own = next, next = start;
        // The processor cannot foresee a walk down one channel, so the next line is fetched in its own order.
        __builtin_prefetch(x + (line + 2) * columns * width + i * columns + column * kLanes);
        __builtin_prefetch(y + (line + 1) * columns * width + i * columns + column * kLanes, 1);
#pragma GCC unroll 3
        for (int row = 0; row < 3; ++row) {
          const Vec value = load(lines.at[row] + column * width + i, lanes);
          before += taps[3 * row + 2] * value, own += taps[3 * row + 1] * value, next += taps[3 * row] * value;
        }
        if (column) store(out + (column - 1) * width, before, lanes);
      }
      store(out + (columns - 1) * width, own, lanes);
    });
  }
}

// Threads split the channels, so the order of each sum is fixed. Either result may be null.
void depthwise_parameters(const float* x, const float* d_y, float* d_weight, float* d_bias, Size images, Size rows,
                          Size columns, Size width) {
  constexpr Size kShare = 32, kBias = 9;
  const std::vector<float> zeros(columns * width);
#pragma omp parallel for if (images * rows * columns * width > kWorthThreads)
  for (Size first = 0; first < width; first += kShare) {
    const Size last = std::min(first + kShare, width);
    float totals[kBias + 1][kShare] = {};
    for (Size line = 0; line < images * rows; ++line) {
      const Lines lines(x, zeros.data(), line, rows, columns * width);
      for_vectors(first, last, [&](Size i, Size lanes) __attribute__((always_inline)) {
        const float* slopes = d_y + line * columns * width + i;
        Vec sums[kBias + 1] = {}, own{}, next = load(slopes, lanes);
        for (Size column = 0; column < columns; ++column) {
          const Vec before = own;
          own = next, next = column + 1 < columns ? load(slopes + (column + 1) * width, lanes) : Vec{};
          sums[kBias] += own;
          __builtin_prefetch(slopes + (columns + column) * width);
          __builtin_prefetch(x + ((line + 2) * columns + column) * width + i);
#pragma GCC unroll 3
          for (int row = 0; row < 3; ++row) {
            const Vec value = load(lines.at[row] + column * width + i, lanes);
            sums[3 * row + 2] += before * value, sums[3 * row + 1] += own * value, sums[3 * row] += next * value;
          }
        }
#pragma GCC unroll 10
        for (int tap = 0; tap <= kBias; ++tap) put(&totals[tap][i - first], at(&totals[tap][i - first]) + sums[tap]);
      });
    }
    for (Size i = first; i < last; ++i) {
      for (Size tap = 0; d_weight && tap < 9; ++tap) d_weight[i * 9 + tap] = totals[tap][i - first];
      if (d_bias) d_bias[i] = totals[kBias][i - first];
    }
  }
}

}  // extern "C"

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
  std::vector<float> by_tap(9 * width);
  for (Size i = 0; i < width; ++i)
    for (Size tap = 0; tap < 9; ++tap) by_tap[tap * width + i] = weight[i * 9 + (mirrored ? 8 - tap : tap)];
  for (Size i = 0; plus_input && i < width; ++i) by_tap[4 * width + i] += 1;
  const Size cells = images * rows * columns;
#pragma omp parallel for if (cells * width > kWorthThreads)
  for (Size cell = 0; cell < cells; ++cell) {
    float* out = y + cell * width;
    for (Size i = 0; i < width; ++i) out[i] = bias ? bias[i] : 0.f;
    for_taps(cell / columns / rows, cell / columns % rows, cell % columns, rows, columns, 3, [&](Size tap, Size near) {
#pragma omp simd
      for (Size i = 0; i < width; ++i) out[i] += by_tap[tap * width + i] * x[near * width + i];
    });
  }
}

// Threads split the channels, so the order of each sum is fixed. Either result may be null.
void depthwise_parameters(const float* x, const float* d_y, float* d_weight, float* d_bias, Size images, Size rows,
                          Size columns, Size width) {
  constexpr Size kShare = 64, kBias = 9;
#pragma omp parallel for if (images * rows * columns * width > kWorthThreads)
  for (Size first = 0; first < width; first += kShare) {
    const Size count = std::min(kShare, width - first);
    float sums[kBias + 1][kShare] = {};
    for (Size image = 0; image < images; ++image)
      for_windows(image, rows, columns, 3, 1, [&](Size cell, Size tap, Size near) {
        const float *slope = d_y + cell * width + first, *value = x + near * width + first;
#pragma omp simd
        for (Size i = 0; i < count; ++i) sums[tap][i] += slope[i] * value[i];
        if (near == cell)
          for (Size i = 0; i < count; ++i) sums[kBias][i] += slope[i];
      });
    for (Size i = 0; i < count; ++i) {
      for (Size tap = 0; d_weight && tap < 9; ++tap) d_weight[(first + i) * 9 + tap] = sums[tap][i];
      if (d_bias) d_bias[first + i] = sums[kBias][i];
    }
  }
}

}  // extern "C"

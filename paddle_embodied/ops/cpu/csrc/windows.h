// The windows of a convolution or a pooling over channels-last grids, [images, rows, columns, width].
#pragma once
#include <omp.h>

#include <memory>

#include "simd.h"

// As `windows_of` in grid_convolution.py lists it. Each pair is rows, columns.
struct Windows {
  Size images, inputs, outputs, size[2], result[2], kernel[2], stride[2], padding[2];

  Size count() const { return images * result[0] * result[1]; }
  Size taps() const { return kernel[0] * kernel[1]; }
  Size cells() const { return images * size[0] * size[1]; }

  // Calls visit(tap, cell, count) for each row of a window: its run of taps that lie inside the grid.
  template <class Visit>
  [[gnu::always_inline]] void for_runs(Size window, Visit visit) const {
    const Size line = window / result[1], image = line / result[0];
    const Size top = line % result[0] * stride[0] - padding[0], left = window % result[1] * stride[1] - padding[1];
    const Size first = std::max<Size>(left, 0), last = std::min(left + kernel[1], size[1]);
    for (Size row = std::max<Size>(top, 0); row < std::min(top + kernel[0], size[0]); ++row)
      visit((row - top) * kernel[1] + first - left, (image * size[0] + row) * size[1] + first, last - first);
  }
};

// Calls work(first, last) for each thread's share of the channels. Overlapping windows then add up in a fixed order.
template <class Work>
void by_channel_shares(Size width, Size elements, Work work) {
#pragma omp parallel if (elements > kWorthThreads)
  {
    const Size threads = omp_get_num_threads(), share = rounded_up((width + threads - 1) / threads, 16);
    const Size first = omp_get_thread_num() * share;
    if (first < width) work(first, std::min(width, first + share));
  }
}

// As `Buffer`, without the cost of filling it.
class Scratch {
 public:
  explicit Scratch(Size count) : values_(new float[count + 16]) {}
  float* data() const { return values_.get() + (-reinterpret_cast<uintptr_t>(values_.get()) % 64) / 4; }

 private:
  std::unique_ptr<float[]> values_;
};

// Kernels over [rows, width]: norms, gated residuals and rotary.
// A forward kernel returns 0, and writes nothing, if a group is not a row of its tables.
#include "tables.h"

namespace {

inline bool are_valid(const int32_t* groups, Size rows, Size table_rows) {
  return !groups || std::all_of(groups, groups + rows, [=](int32_t group) { return group >= 0 && group < table_rows; });
}

struct NormedRow {
  const float *x, *d_y;
  float mean, inverse;
  Size width;
};

inline void input_gradient(NormedRow row, const float* gain, float base, bool centred, float* __restrict d_x) {
  const auto upstream = [=](auto read) { return read(row.d_y) * (base + read(gain)); };
  const auto aligned = [=](auto read) { return upstream(read) * (read(row.x) - row.mean); };
  const float level = centred ? sum_along(row.width, upstream) / row.width : 0;
  const float slope = sum_along(row.width, aligned) * row.inverse / row.width * row.inverse;
  for (Size i = 0; i < row.width; ++i)
    d_x[i] = (row.d_y[i] * (base + gain[i]) - level - (row.x[i] - row.mean) * slope) * row.inverse;
}

inline void add_table_gradients(NormedRow row, float* __restrict d_scale, float* __restrict d_shift) {
  if (d_scale)
    for (Size i = 0; i < row.width; ++i) d_scale[i] += row.d_y[i] * ((row.x[i] - row.mean) * row.inverse);
  if (d_shift)
    for (Size i = 0; i < row.width; ++i) d_shift[i] += row.d_y[i];
}

}  // namespace

// y = normalised(x) * (offset + scale) + shift. `moments`, unless null, keeps each row's mean and inverse deviation.
extern "C" Size norm_forward(const float* x, const float* scale, const float* shift, const int32_t* groups, float* y,
                             float* moments, Size rows, Size width, Size table_rows, Size centred, double offset,
                             double epsilon) {
  if (!are_valid(groups, rows, table_rows)) return 0;
  const std::vector<float> zeros(width);
  const float base = offset;
#pragma omp parallel for if (rows * width > kWorthThreads)
  for (Size row = 0; row < rows; ++row) {
    const float* in = x + row * width;
    const float mean = centred ? sum_along(width, [=](auto read) { return read(in); }) / width : 0;
    const float squares = sum_along(width, [=](auto read) { return (read(in) - mean) * (read(in) - mean); });
    const float inverse = 1 / std::sqrt(squares / width + float(epsilon));
    if (moments) moments[2 * row] = mean, moments[2 * row + 1] = inverse;
    const float* gain = scale ? scale + place(groups, row, width) : zeros.data();
    const float* bias = shift ? shift + place(groups, row, width) : zeros.data();
#pragma omp simd
    for (Size i = 0; i < width; ++i) y[row * width + i] = (in[i] - mean) * inverse * (base + gain[i]) + bias[i];
  }
  return 1;
}

extern "C" void norm_backward(const float* x, const float* scale, const int32_t* groups, const float* moments,
                              const float* d_y, float* d_x, float* d_scale, float* d_shift, Size rows, Size width,
                              Size table_rows, Size centred, double offset) {
  const std::vector<float> zeros(width);
  const float base = offset;
  const Size cells = d_scale || d_shift ? table_rows * width : 0;
  std::vector<float> tables(2 * cells);
  sum_over_shares(tables.data(), 2 * cells, rows, rows * width > kWorthThreads, [&](Size from, Size to, float* sums) {
    for (Size row = from; row < to; ++row) {
      const Size first = place(groups, row, width);
      const NormedRow normed{x + row * width, d_y + row * width, moments[2 * row], moments[2 * row + 1], width};
      if (d_x) input_gradient(normed, scale ? scale + first : zeros.data(), base, centred, d_x + row * width);
      add_table_gradients(normed, d_scale ? sums + first : nullptr, d_shift ? sums + cells + first : nullptr);
    }
  });
  if (d_scale) std::copy_n(tables.data(), cells, d_scale);
  if (d_shift) std::copy_n(tables.data() + cells, cells, d_shift);
}

// y = x + gate * branch; without x, just the product.
extern "C" Size residual_forward(const float* x, const float* branch, const float* gate, const int32_t* groups, float* y,
                                 Size rows, Size width, Size table_rows) {
  if (!are_valid(groups, rows, table_rows)) return 0;
  const std::vector<float> zeros(x ? 0 : width);
#pragma omp parallel for if (rows * width > kWorthThreads)
  for (Size row = 0; row < rows; ++row) {
    const float *in = x ? x + row * width : zeros.data(), *gain = gate + place(groups, row, width);
#pragma omp simd
    for (Size i = 0; i < width; ++i) y[row * width + i] = in[i] + gain[i] * branch[row * width + i];
  }
  return 1;
}

extern "C" void residual_backward(const float* branch, const float* gate, const int32_t* groups, const float* d_y,
                                  float* d_branch, float* d_gate, Size rows, Size width, Size table_rows) {
  if (d_branch) residual_forward(nullptr, d_y, gate, groups, d_branch, rows, width, table_rows);
  if (d_gate)
    sum_by_group(d_gate, table_rows, groups, rows, width,
                 [=](Size row, Size i) { return d_y[row * width + i] * branch[row * width + i]; });
}

// Turns each pair of channels by its angle; the backward pass is the same with direction -1.
extern "C" void rotary(const float* x, const float* cos, const float* sin, float* y, Size tokens, Size heads, Size size,
                       Size interleaved, double direction) {
  const Size half = size / 2;
  const float sign = direction;
#pragma omp parallel for if (tokens * heads * size > kWorthThreads)
  for (Size row = 0; row < tokens * heads; ++row) {
    const float *in = x + row * size, *c = cos + row / heads * half, *s = sin + row / heads * half;
    float* out = y + row * size;
    const auto turn = [=](Size i, Size first, Size second) {
      out[first] = in[first] * c[i] - sign * in[second] * s[i];
      out[second] = in[second] * c[i] + sign * in[first] * s[i];
    };
    if (interleaved) {
#pragma omp simd
      for (Size i = 0; i < half; ++i) turn(i, 2 * i, 2 * i + 1);
    } else {
#pragma omp simd
      for (Size i = 0; i < half; ++i) turn(i, i, half + i);
    }
  }
}

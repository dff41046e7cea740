// RMS norm over the last axes, as the CUDA kernel takes it.
#pragma once

#include "fused.h"

namespace sim {

// One gain for each entry of a row: ones, if there is no scale.
Floats checked_gain(const DenseTensor& x, const Optional& scale, const std::vector<int64_t>& normalized_shape) {
  const auto shape = common::vectorize(x.dims());
  demand(normalized_shape.size() <= shape.size() &&
             std::equal(normalized_shape.rbegin(), normalized_shape.rend(), shape.rbegin()),
         "normalized_shape to be the last axes of x");
  if (!scale) return Floats(common::product(common::make_ddim(normalized_shape)), 1);
  demand(scale->dtype() == x.dtype(), "a scale in the type of x");
  demand(common::vectorize(scale->dims()) == normalized_shape, "a scale of normalized_shape");
  return read_floats(*scale);
}

void rms_norm(const Context& device, const DenseTensor& x, const Optional& scale,
              const std::vector<int64_t>& normalized_shape, double epsilon, DenseTensor* y, DenseTensor* inverse_rms) {
  begin_kernel(device);
  if (skipped(device, "rms_norm", {&x}, {y, inverse_rms})) return;
  const Floats gain = checked_gain(x, scale, normalized_shape);
  const size_t width = gain.size();
  Floats values = read_floats(x), inverses;
  for (size_t start = 0; start < values.size(); start += width) {
    float* row = &values[start];
    const float inverse = 1 / std::sqrt(dot(row, row, width) / width + epsilon);
    for (size_t i = 0; i < width; ++i) row[i] *= inverse * gain[i];
    inverses.push_back(inverse);
  }
  write_floats(device, values, x.dtype(), y);
  write_floats(device, inverses, DataType::FLOAT32, inverse_rms);
}

void rms_norm_grad(const Context& device, const DenseTensor& x_in, const Optional& scale,
                   const DenseTensor& inverse_rms, const DenseTensor& y_grad,
                   const std::vector<int64_t>& normalized_shape, double epsilon, DenseTensor* x_grad,
                   DenseTensor* scale_grad) {
  begin_kernel(device);
  demand(y_grad.dtype() == x_in.dtype() && y_grad.dims() == x_in.dims(), "a gradient with the type and shape of x");
  if (skipped(device, "rms_norm_grad", {&x_in, &y_grad}, {x_grad, scale_grad})) return;
  const Floats gain = checked_gain(x_in, scale, normalized_shape);
  const Floats x = read_floats(x_in), inverses = read_floats(inverse_rms), d_y = read_floats(y_grad);
  const size_t width = gain.size();
  Floats d_x(x.size()), d_gain(width), normed(width), d_normed(width);
  for (size_t start = 0; start < x.size(); start += width) {
    const float inverse = inverses[start / width];
    for (size_t i = 0; i < width; ++i) {
      normed[i] = x[start + i] * inverse;
      d_normed[i] = d_y[start + i] * gain[i];
      d_gain[i] += d_y[start + i] * normed[i];
    }
    const float mean = dot(normed.data(), d_normed.data(), width) / width;
    for (size_t i = 0; i < width; ++i) d_x[start + i] = inverse * (d_normed[i] - mean * normed[i]);
  }
  write_floats(device, d_x, x_in.dtype(), x_grad);
  if (scale) write_floats(device, d_gain, x_in.dtype(), scale_grad);
}

// Paddle's kernel for serving, which can add a shift. It has no backward pass here.
void shifted_rms_norm(const Context& device, const DenseTensor& x, const Optional& bias, const Optional& residual,
                      const DenseTensor& scale, const Optional& shift, float epsilon, int first_axis, float quant_scale,
                      int, float, float, DenseTensor* y, DenseTensor*, DenseTensor*) {
  begin_kernel(device);
  not_simulated(bias || residual || !shift || quant_scale > 0, "a bias, a residual, quantizing and a missing shift");
  demand(first_axis == x.dims().size() - 1 && shift->dtype() == x.dtype(), "the last axis, and a shift like x");
  if (skipped(device, "rms_norm", {&x}, {y})) return;
  const Floats gain = checked_gain(x, scale, {x.dims()[first_axis]}), offsets = read_floats(*shift);
  Floats values = read_floats(x);
  for (float* row = values.data(); row < values.data() + values.size(); row += gain.size()) {
    const float inverse = 1 / std::sqrt(dot(row, row, gain.size()) / gain.size() + epsilon);
    for (size_t i = 0; i < gain.size(); ++i) row[i] = row[i] * inverse * gain[i] + offsets[i];
  }
  write_floats(device, values, x.dtype(), y);
}

void add_fused_rms_norm() {
  add_kernel<shifted_rms_norm>("fused_rms_norm_quant", FLOATING_TYPES);
  add_kernel<rms_norm>("rms_norm", FLOATING_TYPES);
  add_kernel<rms_norm_grad>("rms_norm_grad", FLOATING_TYPES);
}

}  // namespace sim

// A product with its bias and GELU, as cuBLASLt's epilogue computes it: with tanh. It has no backward pass here.
#pragma once

#include "fused.h"

namespace sim {

void gelu_product(const Context& device, const DenseTensor& x_in, const DenseTensor& weight_in,
                  const DenseTensor& bias_in, bool transpose_x, bool transpose_y, const std::string& activation,
                  DenseTensor* out, DenseTensor* before_activation) {
  begin_kernel(device);
  not_simulated(transpose_x || transpose_y || activation != "gelu", "transposes and other activations");
  demand(weight_in.dtype() == x_in.dtype() && bias_in.dtype() == x_in.dtype(), "inputs of one type");
  if (skipped(device, "gelu_product", {&x_in, &weight_in, &bias_in}, {out, before_activation})) return;
  const Floats x = read_floats(x_in), weight = read_floats(weight_in), bias = read_floats(bias_in);
  const int64_t inputs = weight_in.dims()[0], outputs = weight_in.dims()[1];
  Floats y(out->numel());
  for (int64_t row = 0; row < out->numel() / outputs; ++row) {
    std::copy(bias.begin(), bias.end(), &y[row * outputs]);
    for (int64_t i = 0; i < inputs; ++i)
      add_scaled(&y[row * outputs], x[row * inputs + i], &weight[i * outputs], outputs);
  }
  for (float& v : y) v *= (1 + std::tanh(std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v))) / 2;
  write_floats(device, y, x_in.dtype(), out);
}

void add_fused_gelu_product() { add_kernel<gelu_product>("fused_gemm_epilogue", FLOATING_TYPES); }

}  // namespace sim

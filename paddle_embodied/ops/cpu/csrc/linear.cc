// A linear layer.
//
// A call covers `outputs` columns, from `first` on, of a weight and a bias that have `columns` in all.
#include "product.h"
#include "tables.h"

// y = x weight + bias + residual
extern "C" void linear_forward(Mode mode, const float* x, const void* weight, const float* bias, const float* residual,
                               float* y, Size first, Size columns, Size rows, Size inputs, Size outputs) {
  const Addends addends{bias ? bias + first : nullptr, residual};
  mode.multiply({x, inputs, 1}, weight, first, columns, 1, addends, y, outputs, rows, outputs, inputs);
}

// The same, with 8-bit integers and a scale for each column. A row's result does not depend on the other rows.
extern "C" void int8_linear(const float* x, const int8_t* weight, const float* scales, const float* bias,
                            const float* residual, float* y, Size first, Size columns, Size rows, Size inputs, Size outputs) {
  const Addends addends{bias ? bias + first : nullptr, residual};
  product_of<Shorts, int8_t>({x, inputs, 1}, {weight + first, columns, 1}, addends, y, outputs, rows, outputs, inputs,
                             scales + first);
}

// Any gradient may be null. With `adds`, d_x already holds the gradient from another reader of x.
extern "C" void linear_backward(Mode mode, const float* x, const void* weight, const float* d_y, float* d_x,
                                float* d_weight, float* d_bias, Size adds, Size first, Size columns, Size rows, Size inputs,
                                Size outputs) {
  const Strided upstream{d_y, outputs, 1};
  if (d_bias) sum_by_group(d_bias + first, 1, nullptr, rows, outputs, [=](Size r, Size i) { return d_y[r * outputs + i]; });
  if (d_weight) product({x, 1, inputs}, upstream, {}, d_weight + first, columns, inputs, outputs, rows, mode.in_bfloat16());
  if (d_x) mode.multiply(upstream, weight, first, 1, columns, {nullptr, adds ? d_x : nullptr}, d_x, inputs, rows, inputs, outputs);
}

// A linear layer, by our own product or by oneDNN's from the copy that Paddle ships.
//
// A call covers `outputs` columns, from `first` on, of a weight and a bias that have `columns` in all.
#include <memory>

#include "library.h"
#include "tables.h"

namespace {

// How oneDNN names a matrix that lies by row or by column: `runs` runs of `length` elements, `stride` apart.
struct Operand {
  const float* data;
  char order;
  Size runs, length, stride;

  Operand(Strided m, Size rows, Size columns) : data(m.data) {
    const bool by_row = m.column == 1 && m.row >= columns;
    order = by_row ? 'N' : 'T', runs = by_row ? rows : columns, length = by_row ? columns : rows;
    stride = by_row ? m.row : m.column;
  }

  // With no gaps between the runs, and rounded to the nearest, or on a tie to the even.
  std::unique_ptr<uint16_t[]> as_bfloat16() const {
    std::unique_ptr<uint16_t[]> narrow(new uint16_t[runs * length]);
#pragma omp parallel for if (runs * length > kWorthThreads)
    for (Size run = 0; run < runs; ++run) {
      const float* source = data + run * stride;
      uint16_t* target = &narrow[run * length];
      for (Size i = 0, count = length; i < count; ++i) {
        uint32_t bits;
        std::memcpy(&bits, source + i, sizeof bits);
        target[i] = source[i] != source[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      }
    }
    return narrow;
  }
};

// Writes the addends into c. Returns the factor with which oneDNN keeps what c holds.
float start_from(Addends addends, float* c, Size c_row, Size rows, Size columns) {
  if (!addends.bias && (!addends.cells || addends.cells == c)) return addends.cells ? 1 : 0;
#pragma omp parallel for if (rows * columns > kWorthThreads)
  for (Size r = 0; r < rows; ++r) {
    const Addends start = addends.from(r, 0, c_row);
    for (Size j = 0; j < columns; ++j) c[r * c_row + j] = (start.bias ? start.bias[j] : 0) + (start.cells ? start.cells[j] : 0);
  }
  return 1;
}

}  // namespace

void multiply(const Library& library, Strided a, Strided b, Addends addends, float* c, Size c_row, Size rows, Size columns,
              Size depth) {
  if (!library.in_bfloat16 && !library.in_float32) return product(a, b, addends, c, c_row, rows, columns, depth);
  const float kept = start_from(addends, c, c_row, rows, columns);
  const Operand left(a, rows, depth), right(b, depth, columns);
  if (library.in_bfloat16)
    library.in_bfloat16(left.order, right.order, rows, columns, depth, 1, left.as_bfloat16().get(), left.length,
                        right.as_bfloat16().get(), right.length, kept, c, c_row);
  else
    library.in_float32(left.order, right.order, rows, columns, depth, 1, left.data, left.stride, right.data, right.stride,
                       kept, c, c_row);
}

// y = x weight + bias + residual
extern "C" void linear_forward(const Library* library, const float* x, const float* weight, const float* bias,
                               const float* residual, float* y, Size first, Size columns, Size rows, Size inputs,
                               Size outputs) {
  const Addends addends{bias ? bias + first : nullptr, residual};
  multiply(*library, {x, inputs, 1}, {weight + first, columns, 1}, addends, y, outputs, rows, outputs, inputs);
}

// The same, with a weight that is stored in bfloat16.
extern "C" void bfloat16_linear(const Library* library, const float* x, const uint16_t* weight, const float* bias,
                                const float* residual, float* y, Size first, Size columns, Size rows, Size inputs,
                                Size outputs) {
  const Addends addends{bias ? bias + first : nullptr, residual};
  if (library->in_bfloat16) {
    const auto narrow = Operand({x, inputs, 1}, rows, inputs).as_bfloat16();
    const float kept = start_from(addends, y, outputs, rows, outputs);
    library->in_bfloat16('N', 'N', rows, outputs, inputs, 1, narrow.get(), inputs, weight + first, columns, kept, y, outputs);
    return;
  }
  const std::unique_ptr<float[]> wide(new float[inputs * outputs]);
#pragma omp parallel for if (inputs * outputs > kWorthThreads)
  for (Size i = 0; i < inputs; ++i)
    for (Size j = 0; j < outputs; ++j) {
      const uint32_t bits = uint32_t{weight[i * columns + first + j]} << 16;
      std::memcpy(&wide[i * outputs + j], &bits, sizeof bits);
    }
  multiply(*library, {x, inputs, 1}, {wide.get(), outputs, 1}, addends, y, outputs, rows, outputs, inputs);
}

// Any gradient may be null. With `adds`, d_x already holds the gradient from another reader of x.
extern "C" void linear_backward(const Library* library, const float* x, const float* weight, const float* d_y, float* d_x,
                                float* d_weight, float* d_bias, Size adds, Size first, Size columns, Size rows, Size inputs,
                                Size outputs) {
  const Strided upstream{d_y, outputs, 1};
  if (d_bias) sum_by_group(d_bias + first, 1, nullptr, rows, outputs, [=](Size r, Size i) { return d_y[r * outputs + i]; });
  if (d_weight) multiply(*library, {x, 1, inputs}, upstream, {}, d_weight + first, columns, inputs, outputs, rows);
  if (d_x)
    multiply(*library, upstream, {weight + first, 1, columns}, {nullptr, adds ? d_x : nullptr}, d_x, inputs, rows, inputs,
             outputs);
}

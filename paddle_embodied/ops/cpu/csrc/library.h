// Matrix products by whichever code `matrix_libraries.py` has chosen.
#pragma once
#include "product.h"

// oneDNN's row-major products. The first that is not null is used, and our own if both are.
struct Library {
  template <class Input>
  using Gemm = int (*)(char, char, Size, Size, Size, float, const Input*, Size, const Input*, Size, float, float*, Size);
  Gemm<uint16_t> in_bfloat16;
  Gemm<float> in_float32;
};

// As `product`. It is in linear.cc.
void multiply(const Library& library, Strided a, Strided b, Addends addends, float* c, Size c_row, Size rows, Size columns,
              Size depth);

#pragma once
#include "simd.h"

// A convolution of channels-last video, as convolution.py lists it. Each array is ordered frame, row, column.
struct Geometry {
  Size clips, inputs, outputs, size[3], result[3], kernel[3], stride[3], before[3];
  Size taps() const { return kernel[0] * kernel[1] * kernel[2]; }
};

// Convolution of channels-last video, forward only. Neither padding nor unfolded patches are ever stored.
#include "geometry.h"

namespace {

constexpr Size kPixels = 8;  // output pixels whose sums stay in registers
constexpr Size kTile = 256;  // output pixels whose inputs stay in cache while the weights pass

// [output, input, tap] becomes [block of outputs, tap, input, lane].
std::vector<float> pack(const float* weight, const Geometry& g, Size blocks) {
  const Size taps = g.taps();
  std::vector<float> packed(blocks * taps * g.inputs * kLanes);
#pragma omp parallel for if (Size(packed.size()) > kWorthThreads)
  for (Size block = 0; block < blocks; ++block)
    for (Size input = 0; input < g.inputs; ++input)
      for (Size output = block * kLanes; output < std::min(g.outputs, (block + 1) * kLanes); ++output)
        for (Size tap = 0; tap < taps; ++tap)
          packed[((block * taps + tap) * g.inputs + input) * kLanes + output % kLanes] =
              weight[(output * g.inputs + input) * taps + tap];
  return packed;
}

// Notes the input pixel under each tap of an output pixel, `kPixels` apart. Padding reads `zeros`.
void find_sources(const float* x, const float* zeros, const Geometry& g, Size pixel, const float** sources) {
  Size corner[3];
  for (int axis = 2; axis >= 0; --axis) {
    corner[axis] = pixel % g.result[axis] * g.stride[axis] - g.before[axis];
    pixel /= g.result[axis];
  }
  for (Size t = corner[0]; t < corner[0] + g.kernel[0]; ++t)
    for (Size h = corner[1]; h < corner[1] + g.kernel[1]; ++h) {
      const bool has_row = pixel < g.clips && t >= 0 && t < g.size[0] && h >= 0 && h < g.size[1];
      const Size row = ((pixel * g.size[0] + t) * g.size[1] + h) * g.size[2];
      for (Size w = corner[2]; w < corner[2] + g.kernel[2]; ++w, sources += kPixels)
        *sources = has_row && w >= 0 && w < g.size[2] ? x + (row + w) * g.inputs : zeros;
    }
}

}  // namespace

extern "C" void convolution_forward(const float* x, const float* weight, const float* bias, float* y,
                                    const Geometry* geometry) {
  const Geometry g = *geometry;
  const Size taps = g.taps(), blocks = (g.outputs + kLanes - 1) / kLanes;
  const Size pixels = g.clips * g.result[0] * g.result[1] * g.result[2];
  const std::vector<float> packed = pack(weight, g, blocks), zeros(g.inputs);
#pragma omp parallel if (pixels * g.outputs > kWorthThreads)
  {
    std::vector<const float*> sources(kTile * taps);
#pragma omp for
    for (Size first = 0; first < pixels; first += kTile) {
      const Size count = std::min(kTile, pixels - first), rounded = (count + kPixels - 1) / kPixels * kPixels;
      for (Size i = 0; i < rounded; ++i)
        find_sources(x, zeros.data(), g, first + i, &sources[i / kPixels * kPixels * taps + i % kPixels]);
      for (Size block = 0; block < blocks; ++block) {
        const Size lanes = g.outputs - block * kLanes;
        const Vec start = load(bias + block * kLanes, lanes);
        for (Size group = 0; group < count; group += kPixels) {
          Vec sums[kPixels];
          for (Vec& sum : sums) sum = start;
          const float* weights = &packed[block * taps * g.inputs * kLanes];
          for (Size tap = 0; tap < taps; ++tap) {
            const float* const* from = &sources[group * taps + tap * kPixels];
            for (Size input = 0; input < g.inputs; ++input, weights += kLanes)
#pragma GCC unroll 8
              for (Size i = 0; i < kPixels; ++i) sums[i] += at(weights) * from[i][input];
          }
          float results[kPixels][kLanes];
#pragma GCC unroll 8
          for (Size i = 0; i < kPixels; ++i) at(results[i]) = sums[i];
          for (Size i = 0; i < std::min(kPixels, count - group); ++i)
            std::copy_n(results[i], std::min<Size>(lanes, kLanes), y + (first + group + i) * g.outputs + block * kLanes);
        }
      }
    }
  }
}

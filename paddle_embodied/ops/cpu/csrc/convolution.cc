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

// Notes the input under each tap of `count` output pixels, as [group of kPixels, tap, pixel]. Padding reads `zeros`.
void find_sources(const float* x, const float* zeros, const Geometry& g, Size first, Size count, const float** sources) {
  const Size taps = g.taps();
  for (Size done = 0, run; done < count; done += run) {  // a row at a time
    Size corner[3], clip = first + done;
    run = std::min(count - done, g.result[2] - clip % g.result[2]);
    for (int axis = 2; axis >= 0; clip /= g.result[axis--])
      corner[axis] = clip % g.result[axis] * g.stride[axis] - g.before[axis];
    for (Size tap = 0; tap < taps; ++tap) {
      const Size t = corner[0] + tap / g.kernel[2] / g.kernel[1], h = corner[1] + tap / g.kernel[2] % g.kernel[1];
      const bool has_row = clip < g.clips && t >= 0 && t < g.size[0] && h >= 0 && h < g.size[1];
      const Size row = ((clip * g.size[0] + t) * g.size[1] + h) * g.size[2];
      Size w = corner[2] + tap % g.kernel[2];
      for (size_t i = done; i < size_t(done + run); ++i, w += g.stride[2])
        sources[(i / kPixels * taps + tap) * kPixels + i % kPixels] =
            has_row && w >= 0 && w < g.size[2] ? x + (row + w) * g.inputs : zeros;
    }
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
      const Size count = std::min(kTile, pixels - first);
      find_sources(x, zeros.data(), g, first, rounded_up(count, kPixels), sources.data());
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
#pragma GCC unroll 8
          for (Size i = 0; i < kPixels; ++i)
            if (group + i < count) store(y + (first + group + i) * g.outputs + block * kLanes, sums[i], lanes);
        }
      }
    }
  }
}

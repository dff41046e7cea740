// Element-wise kernels over flat buffers: activations and the optimizer.
#include <vector>

#include "simd.h"

namespace {

enum Activation { kSilu, kTanhGelu, kGelu, kQuickGelu };  // the order of ACTIVATIONS in activation.py

// Each activation is x * share(x). Returns the share and its derivative.
template <Activation kind>
inline void share_of(Vec x, Vec& share, Vec& slope) {
  if constexpr (kind == kGelu) {
    // The normal distribution's tail by Abramowitz and Stegun 26.2.17, good to 1e-7.
    const Vec density = 0.39894228f * exponential(-0.5f * x * x), t = 1.f / (1.f + 0.2316419f * larger(x, -x));
    const Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
    const Vec tail = density * series * t;
    share = x < 0.f ? tail : 1.f - tail, slope = density;
  } else {
    constexpr float linear = kind == kSilu ? 1.f : kind == kQuickGelu ? 1.702f : 1.59576912f;
    constexpr float cubic = kind == kTanhGelu ? 0.0713548163f : 0.f;
    share = 1.f / (1.f + exponential(-larger(x * (linear + cubic * x * x), splat(-60.f))));
    slope = share * (1.f - share) * (linear + 3 * cubic * x * x);
  }
}

// Forward into `out` if d_y is null. Otherwise `out` gets the gradient of x, and d_up that of `up`.
template <Activation kind>
void activate(const float* x, const float* up, const float* d_y, float* out, float* d_up, Size count) {
#pragma omp parallel for if (count > kWorthThreads)
  for (Size i = 0; i < count; i += kLanes) {
    const Size left = count - i;
    const Vec in = load(x + i, left), factor = up ? load(up + i, left) : splat(1);
    Vec share, slope;
    share_of<kind>(in, share, slope);
    if (!d_y) {
      store(out + i, in * share * factor, left);
      continue;
    }
    const Vec upstream = load(d_y + i, left);
    store(out + i, upstream * factor * (share + in * slope), left);
    if (d_up) store(d_up + i, upstream * in * share, left);
  }
}

}  // namespace

extern "C" void activation(const float* x, const float* up, const float* d_y, float* out, float* d_up, Size count,
                           Size kind) {
  constexpr decltype(&activate<kSilu>) kernels[] = {activate<kSilu>, activate<kTanhGelu>, activate<kGelu>,
                                                    activate<kQuickGelu>};
  kernels[kind](x, up, d_y, out, d_up, count);
}

// `rate` and `epsilon` come with the bias corrections folded in.
extern "C" void adam(float* weight, const float* gradient, float* first, float* second, Size count, double gradient_scale,
                     double l2, double keep, double beta1, double beta2, double rate, double epsilon) {
  const float scale = gradient_scale, pull = l2, kept = keep, step = rate, floor = epsilon;
  const float old1 = beta1, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
#pragma omp parallel for simd if (parallel : count > kWorthThreads)
  for (Size i = 0; i < count; ++i) {
    const float g = gradient[i] * scale + pull * weight[i];
    const float m = old1 * first[i] + new1 * g, v = old2 * second[i] + new2 * g * g;
    // Moments of rows that get no gradient fade into denormal numbers, which are slow.
    first[i] = std::fabs(m) < 1e-35f ? 0.f : m, second[i] = v < 1e-35f ? 0.f : v;
    weight[i] = weight[i] * kept - step * m / (std::sqrt(v) + floor);
  }
}

extern "C" void sum_of_squares(const float* x, double* total, Size count) {
  constexpr Size kChunk = 1 << 14;  // fixed, so the result does not depend on the number of threads
  std::vector<double> sums((count + kChunk - 1) / kChunk);
#pragma omp parallel for if (count > kWorthThreads)
  for (size_t chunk = 0; chunk < sums.size(); ++chunk) {
    const Size end = std::min<Size>(count, (chunk + 1) * kChunk);
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Size i = chunk * kChunk; i < end; ++i) sum += double(x[i]) * x[i];
    sums[chunk] = sum;
  }
  *total = 0;
  for (const double sum : sums) *total += sum;
}

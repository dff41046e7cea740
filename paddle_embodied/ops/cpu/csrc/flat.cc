// Element-wise kernels over flat buffers: activations, dropout, copies and the optimizer.
#include "activations.h"

namespace {

// Forward into `out` if d_y is null. Otherwise `out` gets the gradient of x, and d_up that of `up`.
template <Activation kind>
void activate(const float* x, const float* up, const float* d_y, float* out, float* d_up, Size count) {
  const auto one_bunch = [=](Size i, Size left) __attribute__((always_inline)) {
    const Bunch in = load_bunch(x + i, left);
    Bunch share, slope;
    share_of<kind>(in, share, slope);
    if (!d_y) return store_bunch(out + i, up ? in * share * load_bunch(up + i, left) : in * share, left);
    const Bunch upstream = load_bunch(d_y + i, left), d_x = upstream * (share + in * slope);
    store_bunch(out + i, up ? d_x * load_bunch(up + i, left) : d_x, left);
    if (d_up) store_bunch(d_up + i, upstream * in * share, left);
  };
  constexpr Size step = kBunch * kLanes;
  const Size whole = count / step * step;
#pragma omp parallel for if (count > kWorthThreads)
  for (Size i = 0; i < whole; i += step) one_bunch(i, step);
  if (whole < count) one_bunch(whole, count - whole);
}

constexpr Size kAhead = 1024;  // floats. The processor's own prefetching stops at the end of each page

// Of three arrays, which are read side by side to keep memory busy.
inline bool are_zeros(const float* a, const float* b, const float* c, Size count) {
  if (a[0] != 0 || count % 16) return false;
  Bits found{};
  for (Size i = 0; i < count; i += kLanes) {
    if (i % 16 == 0) __builtin_prefetch(a + i + kAhead), __builtin_prefetch(b + i + kAhead), __builtin_prefetch(c + i + kAhead);
    found |= (Bits)at(a + i) | (Bits)at(b + i) | (Bits)at(c + i);
  }
  for (int lane = 0; lane < kLanes; ++lane)
    if (found[lane]) return false;
  return true;
}

inline uint32_t scrambled(uint32_t bits) {  // the finalizer of MurmurHash3
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

}  // namespace

extern "C" void activation(const float* x, const float* up, const float* d_y, float* out, float* d_up, Size count,
                           Size kind) {
  constexpr decltype(&activate<kSilu>) kernels[] = {activate<kSilu>, activate<kTanhGelu>, activate<kGelu>,
                                                    activate<kQuickGelu>, activate<kRelu>, activate<kMish>};
  kernels[kind](x, up, d_y, out, d_up, count);
}

// The mask is a function of the seed and the place, so the backward pass is the same call and nothing is kept.
extern "C" void dropout(const float* x, float* y, Size count, const Size* seed, double rate) {
  const uint32_t high = seed[0], low = seed[1], limit = rate * 4294967295.0;
  const float scale = 1 / (1 - rate);
#pragma omp parallel for simd if (parallel : count > kWorthThreads)
  for (Size i = 0; i < count; ++i) y[i] = x[i] * (scrambled(scrambled(uint32_t(i) + low) ^ high) < limit ? 0.f : scale);
}

// Lays a strided view out in order. Paddle's own copy divides to find each element, and is ten times slower.
extern "C" void gather_strided(const float* x, float* y, const Size* shape, const Size* strides, Size axes) {
  Size run = 1, outer = 1;
  while (axes && (strides[axes - 1] == run || shape[axes - 1] == 1)) run *= shape[--axes];
  std::vector<Size> starts{0};  // of the runs of the inner axes
  while (axes && starts.size() < 64) {
    const Size known = starts.size();
    --axes;
    for (Size i = known; i < known * shape[axes]; ++i) starts.push_back(starts[i - known] + strides[axes]);
  }
  for (Size axis = 0; axis < axes; ++axis) outer *= shape[axis];
  const Size runs = starts.size();
#pragma omp parallel for if (outer * runs * run > kWorthThreads)
  for (Size block = 0; block < outer; ++block) {
    const float* source = x;
    for (Size axis = axes - 1, rest = block; axis >= 0; rest /= shape[axis--]) source += rest % shape[axis] * strides[axis];
    float* target = y + block * runs * run;
    if (run == 1)
      for (Size i = 0; i < runs; ++i) target[i] = source[starts[i]];
    else
      for (Size i = 0; i < runs; ++i) std::memcpy(target + i * run, source + starts[i], 4 * run);
  }
}

// A row beyond the table is zeros.
extern "C" void pick_rows(const float* table, float* picked, const Size* rows, Size count, Size width, Size table_rows) {
#pragma omp parallel for if (count * width > kWorthThreads)
  for (Size i = 0; i < count; ++i) {
    if (rows[i] < table_rows) std::copy_n(table + rows[i] * width, width, picked + i * width);
    else std::fill_n(picked + i * width, width, 0.f);
  }
}

// The way back, where no row was picked twice. Those that were not picked become zero.
extern "C" void spread_rows(const float* picked, float* table, const Size* rows, Size count, Size width, Size table_rows) {
  std::vector<Size> places(table_rows, count);
  for (Size i = 0; i < count; ++i)
    if (rows[i] < table_rows) places[rows[i]] = i;
  pick_rows(picked, table, places.data(), table_rows, width, count);
}

// `rows` runs of `width` floats. In each array they start at `first`, and are `stride` apart.
extern "C" void copy_runs(const float* source, Size source_first, Size source_stride, float* target, Size target_first,
                          Size target_stride, Size rows, Size width) {
  constexpr Size kPiece = 4096;  // so that the threads share a single run too
#pragma omp parallel for collapse(2) if (rows * width > kWorthThreads)
  for (Size row = 0; row < rows; ++row)
    for (Size i = 0; i < width; i += kPiece)
      std::copy_n(source + source_first + row * source_stride + i, std::min(kPiece, width - i),
                  target + target_first + row * target_stride + i);
}

extern "C" void fill_with_zeros(float* x, Size count) { std::fill_n(x, count, 0.f); }

extern "C" void add(const float* first, const float* second, float* total, Size count) {
#pragma omp parallel for simd if (parallel : count > kWorthThreads)
  for (Size i = 0; i < count; ++i) total[i] = first[i] + second[i];
}

// `factors` has one for each row, or is null.
extern "C" void scale_rows(const float* x, const float* factors, float* y, Size rows, Size width, double factor) {
#pragma omp parallel for if (rows * width > kWorthThreads)
  for (Size row = 0; row < rows; ++row) {
    const float scale = factors ? factors[row] * float(factor) : float(factor);
    for (Size i = row * width; i < (row + 1) * width; ++i) y[i] = x[i] * scale;
  }
}

// `rate` and `epsilon` come with the bias corrections folded in.
extern "C" void adam(float* weight, const float* gradient, float* first, float* second, Size count, double gradient_scale,
                     double l2, double keep, double beta1, double beta2, double rate, double epsilon) {
  const float scale = gradient_scale, pull = l2, kept = keep, step = rate, floor = epsilon;
  const float old1 = beta1, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
  constexpr Size kRun = 1024;
#pragma omp parallel for schedule(static, 64) if (count > kWorthThreads)
  for (Size start = 0; start < count; start += kRun) {
    const Size end = std::min(count, start + kRun);
    // Unused words and embodiments have never had a gradient. They only decay, and their moments need no writing.
    if (!pull && floor > 0 && std::isfinite(scale) && are_zeros(second + start, first + start, gradient + start, end - start)) {
      if (kept != 1)
        for (Size i = start; i < end; ++i) weight[i] *= kept;
      continue;
    }
#pragma omp simd
    for (Size i = start; i < end; ++i) {
      const float g = gradient[i] * scale + pull * weight[i];
      const float m = old1 * first[i] + new1 * g, v = old2 * second[i] + new2 * g * g;
      // Moments of rows that get no gradient fade into denormal numbers, which are slow.
      first[i] = std::fabs(m) < 1e-35f ? 0.f : m, second[i] = v < 1e-35f ? 0.f : v;
      weight[i] = weight[i] * kept - step * m / (std::sqrt(v) + floor);
    }
  }
}

extern "C" void sum_of_squares(const float* x, double* total, Size count) {
  constexpr Size kChunk = 1 << 14;  // fixed, so the result does not depend on the number of threads
  constexpr Size kParts = 32;       // sums that do not wait for one another
  std::vector<double> sums((count + kChunk - 1) / kChunk);
#pragma omp parallel for if (count > kWorthThreads)
  for (size_t chunk = 0; chunk < sums.size(); ++chunk) {
    const Size end = std::min<Size>(count, (chunk + 1) * kChunk);
    double parts[kParts] = {};
    Size i = chunk * kChunk;
    for (; i + kParts <= end; i += kParts) {
      __builtin_prefetch(x + i + kAhead), __builtin_prefetch(x + i + kAhead + 16);
#pragma omp simd
      for (Size part = 0; part < kParts; ++part) parts[part] += double(x[i + part]) * x[i + part];
    }
    for (; i < end; ++i) parts[0] += double(x[i]) * x[i];
    for (const double part : parts) sums[chunk] += part;
  }
  *total = 0;
  for (const double sum : sums) *total += sum;
}

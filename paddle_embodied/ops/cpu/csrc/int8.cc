// A linear layer whose weights are 8-bit integers, with a scale for each column. Forward only.
//
// Each row of the input is rounded to 16-bit integers, which loses far less than the weights do. x86 multiplies and adds
// twice as many of those at a time as it does floats. Every sum is exact, so a row does not depend on the other rows.
#include <omp.h>

#include <memory>

#include "product.h"
#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace {

// Sixteen lanes of these integers would need AVX-512's byte and word extension, which no build asks for.
constexpr int kWidth = kLanes > 4 ? 8 : 4;
constexpr int kPanel = 2 * kWidth;  // columns
constexpr int kDepth = 512;         // the most terms of 127 * 32767 whose sum fits in 32 bits
constexpr int kColumns = 256;       // of a block of the weights, which stays in the second-level cache
constexpr float kLargest = 32767;

// Each lane holds one sum, or the two 16-bit factors of neighbouring depths.
typedef int32_t Ints __attribute__((vector_size(kWidth * 4), aligned(4), may_alias));
typedef int32_t Pair __attribute__((may_alias));

[[gnu::always_inline]] inline void add_pair_products(Ints& sum, Ints a, Ints b) {
#if defined(__AVX2__) && defined(__GNUC__) && !defined(__clang__)
  Ints products;  // left to itself, GCC keeps some of the sums in memory
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
#elif defined(__AVX2__)
  sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && !defined(WIDEST_LANES)
  sum += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  for (int i = 0; i < kWidth; ++i) sum[i] += int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16);
#endif
}

// Returns what one step of the integers stands for. That is not a number if the row holds one, or an infinity.
float round_row(const float* x, Size count, int16_t* target) {
  Vec peaks{};
  for (Size i = 0; i < count; i += kLanes) {
    const Vec value = load(x + i, count - i);
    peaks = larger(larger(value, -value), peaks);
  }
  float peak = 1e-30f;
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, peaks[i]);
  const float factor = kLargest / peak, zero = sum_along(count, [=](auto read) { return read(x) * 0.f; });
  for (Size i = 0; i < count; ++i) {
    const float shifted = x[i] * factor + 12582912.f;  // 1.5 * 2^23 leaves the nearest integer in the low bits
    uint32_t bits;
    std::memcpy(&bits, &shifted, sizeof bits);
    target[i] = int16_t(bits);
  }
  if (count % 2) target[count] = 0;
  return peak / kLargest + zero;
}

// As panels of [depth / 2, kPanel, 2]. A last, odd row is paired with itself, and meets a zero.
void widen(const int8_t* weight, Size row, int depth, int columns, int16_t* __restrict packed) {
  const int pairs = (depth + 1) / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const int8_t *even = weight + 2 * pair * row, *odd = 2 * pair + 1 < depth ? even + row : even;
    for (int j = 0; j < columns; j += kPanel) {
      int16_t* target = packed + 2 * (j * pairs + pair * kPanel);
      __builtin_prefetch(even + 16 * row + j), __builtin_prefetch(odd + 16 * row + j);
      const auto copy = [&](int count) __attribute__((always_inline)) {
#pragma omp simd
        for (int i = 0; i < count; ++i) target[2 * i] = even[j + i], target[2 * i + 1] = odd[j + i];
      };
      j + kPanel <= columns ? copy(kPanel) : copy(columns - j);
    }
  }
}

struct Scales {
  const float *of_rows, *of_columns;
};

template <int Rows>
[[gnu::noinline]] void tile(const Pair* a, Size a_row, const Ints* b, int pairs, Scales scales, Addends start, float* c,
                            Size c_row, int columns) {
  Ints sums[Rows][2] = {};
#pragma GCC unroll 2
  for (int i = 0; i < pairs; ++i) {
    const Ints left = b[2 * i], right = b[2 * i + 1];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Ints factors = a[r * a_row + i] + Ints{};
      add_pair_products(sums[r][0], factors, left), add_pair_products(sums[r][1], factors, right);
    }
  }
  alignas(64) int32_t totals[Rows][kPanel];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) *(Ints*)totals[r] = sums[r][0], *(Ints*)(totals[r] + kWidth) = sums[r][1];
  static constexpr float kZeros[kPanel] = {};
  const float* bias = start.bias ? start.bias : kZeros;
  const auto finish = [&](int count) __attribute__((always_inline)) {
    for (int r = 0; r < Rows; ++r) {
      const float *cells = start.cells ? start.cells + r * c_row : kZeros, scale = scales.of_rows[r];
#pragma omp simd
      for (int j = 0; j < count; ++j) c[r * c_row + j] = totals[r][j] * scale * scales.of_columns[j] + bias[j] + cells[j];
    }
  };
  columns >= kPanel ? finish(kPanel) : finish(columns);
}

}  // namespace

// As `linear_forward`.
extern "C" void int8_linear(const float* x, const int8_t* weight, const float* scales, const float* bias,
                            const float* residual, float* y, Size first, Size columns, Size rows, Size inputs, Size outputs) {
  constexpr decltype(&tile<1>) tiles[] = {nullptr, tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};
  const Size x_row = (rounded_up(inputs, 32) | 32) / 2;  // in pairs. Padded, so that rows do not share cache sets
  const std::unique_ptr<int16_t[]> rounded(new int16_t[2 * rows * x_row]);
  std::vector<float> row_scales(rows);
  const Addends addends{bias ? bias + first : nullptr, residual};
#pragma omp parallel if (rows * inputs * outputs > 16 * kWorthThreads)
  {
    static thread_local std::vector<int16_t> block(kDepth * kColumns);
#pragma omp for
    for (Size r = 0; r < rows; ++r) row_scales[r] = round_row(x + r * inputs, inputs, &rounded[2 * r * x_row]);
    const Size share = rounded_up((outputs + omp_get_num_threads() - 1) / omp_get_num_threads(), kPanel);
    const Size begin = omp_get_thread_num() * share, end = std::min(outputs, begin + share);
    for (Size j = begin; j < end; j += kColumns)
      for (Size k = 0; k < inputs; k += kDepth) {
        const int width = std::min<Size>(kColumns, end - j), depth = std::min<Size>(kDepth, inputs - k), pairs = (depth + 1) / 2;
        widen(weight + k * columns + first + j, columns, depth, width, block.data());
        for (Size r = 0; r < rows; r += kMicroRows)
          for (int lane = 0; lane < width; lane += kPanel) {
            float* target = y + r * outputs + j + lane;
            const Addends start = k ? Addends{nullptr, target} : addends.from(r, j + lane, outputs);
            tiles[std::min<Size>(kMicroRows, rows - r)]((const Pair*)&rounded[2 * r * x_row + k], x_row,
                                                        (const Ints*)&block[2 * lane * pairs], pairs,
                                                        {&row_scales[r], scales + first + j + lane}, start, target, outputs,
                                                        width - lane);
          }
      }
  }
}

// One vector type, as wide as the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__) || defined(WIDEST_LANES)  // the second lets a baseline build test this width
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Size = int64_t;
typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef float VecInMemory __attribute__((vector_size(kLanes * 4), aligned(4)));

constexpr Size kWorthThreads = 1 << 15;  // elements below which waking the threads costs more than it saves

// It keeps every bit, since a word of integers may look like a signalling NaN.
inline Vec splat(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return (Vec)(bits + Bits{});
}
// Never by reference: Clang would forget that the address need not be aligned.
inline Vec at(const float* p) { return *reinterpret_cast<const VecInMemory*>(p); }
inline void put(float* p, Vec v) { *reinterpret_cast<VecInMemory*>(p) = v; }

// Both give b if either is not a number.
#if defined(__AVX512F__)
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(__AVX2__)
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

// Whole vectors, or the first `count` lanes at the end of an array.
#ifdef __AVX512F__
inline __mmask16 first_lanes(Size count) { return (1u << std::clamp<Size>(count, 0, kLanes)) - 1; }
inline Vec load(const float* p, Size count) { return _mm512_maskz_loadu_ps(first_lanes(count), p); }
inline void store(float* p, Vec v, Size count) { _mm512_mask_storeu_ps(p, first_lanes(count), v); }
#else
inline Vec load(const float* p, Size count) {
  if (count >= kLanes) return at(p);
#ifdef __AVX2__
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(p, _mm256_cmpgt_epi32(_mm256_set1_epi32(std::max<Size>(count, 0)), lanes));
#else
  Vec v{};
  for (Size i = 0; i < count; ++i) v[i] = p[i];
  return v;
#endif
}

inline void store(float* p, Vec v, Size count) {
  if (count >= kLanes) return put(p, v);
  if (count <= 0) return;
  const float* lanes = reinterpret_cast<const float*>(&v);
#pragma GCC unroll 4
  for (int piece = kLanes / 2; piece; piece /= 2)  // each is one move, where a loop would become a call
    if (count & piece) std::memcpy(p, lanes, 4 * piece), p += piece, lanes += piece;
}
#endif

inline float largest_lane(Vec v) {
  float peak = v[0];
#pragma omp simd reduction(max : peak)
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, v[i]);
  return peak;
}

inline float sum_of_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4], sum;
  std::memcpy(quads, &v, sizeof v);
  sum = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) sum += quads[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// The sum of term(read) along a row, where read(array) gives the next lanes of an array, or its next element.
// A compiler's own reduction keeps one sum, and waits for each addition.
template <class Term>
[[gnu::always_inline]] inline float sum_along(Size count, Term term) {
  Vec sums[4] = {};
  Size i = 0;
  const auto lanes = [&](const float* array) { return at(array + i); };
  while (i + 4 * kLanes <= count)
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part, i += kLanes) sums[part] += term(lanes);
  for (; i + kLanes <= count; i += kLanes) sums[0] += term(lanes);
  float total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) total += term([&](const float* array) { return array[i]; });
  return total;
}

inline Size rounded_up(Size count, Size multiple) { return (count + multiple - 1) / multiple * multiple; }

// Aligned floats that start as zeros.
class Buffer {
 public:
  explicit Buffer(Size count) : values_(count + 16) {}
  float* data() { return values_.data() + (-reinterpret_cast<uintptr_t>(values_.data()) % 64) / 4; }

 private:
  std::vector<float> values_;
};

// target[c, r] = source[r, c] for a square of kLanes.
[[gnu::always_inline]] inline void transpose_square(const float* source, Size source_row, float* target, Size target_row) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  Vec rows[2][kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[0][i] = at(source + i * source_row);
#pragma GCC unroll 4
  for (int pass = 0; pass < 4; ++pass)  // each interleaves the upper half of the rows with the lower
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      rows[1 - pass % 2][i] = _mm512_permutex2var_ps(rows[pass % 2][i / 2], i % 2 ? high : low, rows[pass % 2][i / 2 + 8]);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) put(target + i * target_row, rows[0][i]);
#elif defined(__AVX2__)
  for (int r = 0; r < kLanes; r += 8)
    for (int c = 0; c < kLanes; c += 4) {
      __m256 v[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const float* low = source + (r + i) * source_row + c;
        v[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(low + 4 * source_row), 1);
      }
      const __m256 early[] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1])};
      const __m256 late[] = {_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3])};
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        _mm256_storeu_ps(target + (c + 2 * i) * target_row + r, _mm256_shuffle_ps(early[i], late[i], 0x44));
        _mm256_storeu_ps(target + (c + 2 * i + 1) * target_row + r, _mm256_shuffle_ps(early[i], late[i], 0xee));
      }
    }
#else
  for (int r = 0; r < kLanes; ++r)
    for (int c = 0; c < kLanes; ++c) target[c * target_row + r] = source[r * source_row + c];
#endif
}

inline void transpose(const float* source, Size source_row, float* target, Size target_row, Size rows, Size columns) {
  for (Size r = 0; r < rows; r += kLanes)
    for (Size c = 0; c < columns; c += kLanes) {
      if (r + kLanes <= rows && c + kLanes <= columns) {
        transpose_square(source + r * source_row + c, source_row, target + c * target_row + r, target_row);
        continue;
      }
      for (Size i = r; i < std::min(rows, r + kLanes); ++i)
        for (Size j = c; j < std::min(columns, c + kLanes); ++j) target[j * target_row + i] = source[i * source_row + j];
    }
}

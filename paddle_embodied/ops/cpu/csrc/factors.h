// The kinds of factor that a product multiplies. Each packs `kTerms` neighbours along the depth into a 32-bit word, and
// multiplies whole words in one instruction where the processor has it. So one loop serves all three.
#pragma once
#include "simd.h"

#if defined(__GNUC__) && !defined(__clang__)
#define IN_PLACE(instruction, sum, a, b) asm(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))  // GCC would move the sums
#endif

using Half = uint16_t;  // a bfloat16
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

// The first `count` integers, each in a lane. Zeros follow.
template <class T>
[[gnu::always_inline]] inline Bits widened(const T* p, Size count) {
  constexpr bool is_half = std::is_same_v<T, Half>;
#if defined(__AVX512F__)
  if constexpr (is_half) return (Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), p));
  else return (Bits)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), p));
#else
#if defined(__AVX2__)
  if (count >= kLanes)
    return is_half ? (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p))
                   : (Bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p));
#endif
  Bits lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : 0;
  return lanes;
#endif
}

// `across` gives the words of `count` neighbouring lines, whose second terms are at `next`.
// `along` gives the words of one line's next `count` terms.
struct Floats {
  static constexpr int kTerms = 1;
  static constexpr bool kIsScaled = false;

  static Vec across(const float* p, const float*, Size count) { return load(p, count); }
  static Vec across(const Half* p, const Half*, Size count) { return (Vec)(widened(p, count) << 16); }
  template <class T>
  static Vec along(const T* p, Size count) { return across(p, p, count); }

  [[gnu::always_inline]] static Vec added(Vec sum, Vec a, Vec b) {
#if defined(__FMA__) && defined(IN_PLACE)
    IN_PLACE("vfmadd231ps", sum, a, b);
#else
    sum += a * b;
#endif
    return sum;
  }
};

// Rounded to bfloat16, and summed in float32.
struct Halves {
  static constexpr int kTerms = 2;
  static constexpr bool kIsScaled = false;

#ifdef __AVX512BF16__
  static Vec rounded(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
  static Vec paired(Vec first, Vec second) {
    const Ints lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec)_mm512_permutexvar_epi16((__m512i)(lane | (lane + 16) << 16), (__m512i)rounded(first, second));
  }
  static Vec along(const float* p, Size count) { return rounded(load(p, count), load(p + kLanes, count - kLanes)); }
#else
  // To the nearest, or on a tie to the even.
  static Bits rounded(Vec x) { return x != x ? Bits{} + 0x7fc0 : ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16; }
  static Vec paired(Vec first, Vec second) { return (Vec)(rounded(first) | rounded(second) << 16); }
  static Vec along(const float* p, Size count) {
    Vec terms[2] = {};
    for (Size i = 0; i < std::min<Size>(count, 2 * kLanes); ++i) terms[i % 2][i / 2] = p[i];
    return paired(terms[0], terms[1]);
  }
#endif
  static Vec along(const Half* p, Size count) {
    Vec words{};
    if (count >= 2 * kLanes) std::memcpy(&words, p, sizeof words);
    else if (count > 0) std::memcpy(&words, p, sizeof(Half) * count);
    return words;
  }
  static Vec across(const float* p, const float* next, Size count) { return paired(load(p, count), load(next, count)); }
  static Vec across(const Half* p, const Half* next, Size count) {
    return (Vec)(widened(p, count) | widened(next, count) << 16);
  }

  [[gnu::always_inline]] static Vec added(Vec sum, Vec a, Vec b) {
#if defined(__AVX512BF16__) && defined(IN_PLACE)
    IN_PLACE("vdpbf16ps", sum, a, b);
#elif defined(__AVX512BF16__)
    sum = _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16) + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
#endif
    return sum;
  }
};

// 8-bit weights times inputs that are rounded to 16 bits, which loses far less than the weights do. Sums are exact.
struct Shorts {
  static constexpr int kTerms = 2;
  static constexpr bool kIsScaled = true;
  static constexpr int kMostTerms = 512;  // of 127 * 32767, whose sum fits in 32 bits

  static Vec across(const int8_t* p, const int8_t* next, Size count) {
    return (Vec)((widened(p, count) & 0xffff) | widened(next, count) << 16);
  }

  // Returns what one step of the integers stands for. That is not a number if x holds one, or an infinity.
  static float round_line(const float* x, Size count, float* words) {
    constexpr float kLargest = 32767;
    Vec peaks{}, zeros{};
    for (Size i = 0; i < count; i += kLanes) {
      const Vec value = load(x + i, count - i);
      peaks = larger(larger(value, -value), peaks), zeros += value * 0.f;
    }
    const float peak = std::max(largest_lane(peaks), 1e-30f), factor = kLargest / peak;
    typedef int16_t Narrow __attribute__((vector_size(kLanes * 2)));
    for (Size i = 0; i < count; i += kLanes) {  // 1.5 * 2^23 leaves the nearest integer in the low bits
      const Narrow integers = __builtin_convertvector((Ints)(load(x + i, count - i) * factor + 12582912.f), Narrow);
      std::memcpy(words + i / 2, &integers, sizeof integers);
    }
    return peak / kLargest + sum_of_lanes(zeros);
  }

  [[gnu::always_inline]] static Vec added(Vec sum, Vec a, Vec b) {
#if defined(__AVX512VNNI__) && defined(IN_PLACE)
    IN_PLACE("vpdpwssd", sum, a, b);
#elif defined(__AVX2__) && defined(IN_PLACE)
    Vec products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(__AVX512F__)
    sum = (Vec)((Ints)sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
    sum = (Vec)((Ints)sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif defined(__SSE2__) && !defined(WIDEST_LANES)
    sum = (Vec)((Ints)sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
    sum = (Vec)((Ints)sum + ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
    return sum;
  }
};

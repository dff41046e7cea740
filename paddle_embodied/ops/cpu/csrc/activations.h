// Exponentials and activations, on several vectors at once.
#pragma once
#include "simd.h"

// An exponential is a long chain of dependent steps. Three chains in turn keep the processor twice as busy as one.
constexpr int kBunch = 3;

struct Bunch {
  Vec at[kBunch];
};

template <class Make>
[[gnu::always_inline]] inline Bunch bunch_of(Make make) {
  return {{make(0), make(1), make(2)}};
}

inline Vec member(const Bunch& bunch, int i) { return bunch.at[i]; }
inline Vec member(Vec all, int) { return all; }
inline Vec member(float all, int) { return splat(all); }

#define BUNCH_OPERATOR(op)                                                                              \
  template <class A, class B, class = std::enable_if_t<std::is_same_v<A, Bunch> || std::is_same_v<B, Bunch>>> \
  [[gnu::always_inline]] inline Bunch operator op(const A& a, const B& b) {                             \
    return bunch_of([&](int i) { return member(a, i) op member(b, i); });                               \
  }
BUNCH_OPERATOR(+)
BUNCH_OPERATOR(-)
BUNCH_OPERATOR(*)
BUNCH_OPERATOR(/)
#undef BUNCH_OPERATOR

// Within 2 ulp, for x up to 88. Exactly 0 below -80, which keeps slow denormal numbers out of what follows.
[[gnu::always_inline]] inline Bunch exponential(const Bunch& x) {
  const float rounder = 12582912.f + 127;  // 1.5 * 2^23 leaves the nearest integer in the low bits; 127 biases it
  const Bunch shifted = x * 1.44269504f + rounder, power = shifted - rounder;
  const Bunch r = x - power * 0.693359375f + power * 2.12194440e-4f;
  const Bunch series = (((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f) * r + 1.f;
  return bunch_of([&](int i) { return x.at[i] < -80.f ? Vec{} : series.at[i] * (Vec)((Bits)shifted.at[i] << 23); });
}

enum Activation { kSilu, kTanhGelu, kGelu, kQuickGelu, kRelu, kMish };  // the order of ACTIVATIONS in activation.py

// Each activation is x * share(x). Gives the share and its derivative.
template <Activation kind>
[[gnu::always_inline]] inline void share_of(const Bunch& x, Bunch& share, Bunch& slope) {
  if constexpr (kind == kGelu) {
    // The normal distribution's tail by Abramowitz and Stegun 26.2.17, good to 1e-7.
    slope = 0.39894228f * exponential(-0.5f * x * x);
    const Bunch t = 1.f / (1.f + 0.2316419f * bunch_of([&](int i) { return larger(x.at[i], -x.at[i]); }));
    const Bunch series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
    const Bunch tail = slope * t * series;
    share = bunch_of([&](int i) { return x.at[i] < 0.f ? tail.at[i] : 1.f - tail.at[i]; });
  } else if constexpr (kind == kRelu) {
    share = bunch_of([&](int i) { return x.at[i] > 0.f ? splat(1.f) : Vec{}; });
    slope = {};
  } else if constexpr (kind == kMish) {  // tanh(log(1 + e)) is n / (n + 2)
    const Bunch e = exponential(bunch_of([&](int i) { return smaller(splat(20.f), x.at[i]); })), n = e * (e + 2.f);
    const Bunch inverse = 1.f / (n + 2.f);
    share = n * inverse;
    slope = 4.f * e * inverse * (e + 1.f) * inverse;
  } else {
    constexpr float linear = kind == kSilu ? 1.f : kind == kQuickGelu ? 1.702f : 1.59576912f;
    constexpr float cubic = kind == kTanhGelu ? 0.0713548163f : 0.f;
    const Bunch exponent = cubic ? x * (-linear - cubic * x * x) : x * -linear;
    share = 1.f / (1.f + exponential(bunch_of([&](int i) { return smaller(splat(60.f), exponent.at[i]); })));
    slope = share * (1.f - share) * (cubic ? linear + 3 * cubic * x * x : bunch_of([](int) { return splat(linear); }));
  }
}

// As `load` and `store`, for vectors that lie end to end.
[[gnu::always_inline]] inline Bunch load_bunch(const float* p, Size count) {
  return bunch_of([&](int i) { return load(p + i * kLanes, count - i * kLanes); });
}

[[gnu::always_inline]] inline void store_bunch(float* p, const Bunch& bunch, Size count) {
#pragma GCC unroll 4
  for (int i = 0; i < kBunch; ++i) store(p + i * kLanes, bunch.at[i], count - i * kLanes);
}

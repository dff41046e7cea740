// One vector type, as wide as the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Size = int64_t;
typedef float Vec __attribute__((vector_size(kLanes * 4), aligned(4), may_alias));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4), aligned(4), may_alias));

constexpr Size kWorthThreads = 1 << 15;  // elements below which waking the threads costs more than it saves

inline Vec splat(float x) { return x - Vec{}; }
inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
inline Vec at(const float* p) { return *reinterpret_cast<const Vec*>(p); }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Within 2 ulp. Exactly 0 below -80, which keeps slow denormal numbers out of what follows.
inline Vec exponential(Vec x) {
  const Vec bounded = x > 88.f ? splat(88.f) : (x < -80.f ? splat(-80.f) : x);
  const Vec rounder = splat(12582912.f);  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = bounded * 1.44269504f + rounder;
  const Vec power = shifted - rounder;
  const Vec r = bounded - power * 0.693359375f + power * 2.12194440e-4f;
  Vec series = r * (1.f / 720) + 1.f / 120;
  series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r * r + r + 1.f;
  const Vec scale = (Vec)(((IntVec)shifted - (IntVec)rounder + 127) << 23);
  return x < -80.f ? Vec{} : series * scale;
}

// Whole vectors, or the first `count` lanes at the end of an array.
inline Vec load(const float* p, Size count) {
  if (count >= kLanes) return at(p);
  Vec v{};
  for (Size i = 0; i < count; ++i) v[i] = p[i];
  return v;
}

inline void store(float* p, Vec v, Size count) {
  if (count >= kLanes) {
    at(p) = v;
    return;
  }
  for (Size i = 0; i < count; ++i) p[i] = v[i];
}

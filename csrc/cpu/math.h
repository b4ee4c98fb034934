// Elementary functions of vectors, only as general as the kernels need.
#pragma once

#include "cpu/simd.h"
#include "functions.h"

namespace fused_ce {
namespace {

template <>
struct Math<Vec> {
  using Int = IntVec;

  // Drops a NaN in `b`. The sum of exponentials still carries it.
  static FCE_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(b, a);
#elif defined(__AVX2__)
    return _mm256_max_ps(b, a);
#else
    return b > a ? b : a;
#endif
  }

  // Drops a NaN in `b`.
  static FCE_INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(b, a);
#elif defined(__AVX2__)
    return _mm256_min_ps(b, a);
#else
    return b < a ? b : a;
#endif
  }

  static FCE_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
  static FCE_INLINE Vec divide(Vec a, Vec b) { return a / b; }

  // For t < 127. Exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN.
  static FCE_INLINE Vec exp2(Vec t) {
#ifdef __AVX512F__
    const Vec f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    const __mmask16 live = _mm512_cmp_ps_mask(t, splat<Vec>(-125.f), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(live, 1.f + f * slope_of_exp2(f), t - f);
#else
    t = max(t, splat<Vec>(-127.f));  // whose power of two has all bits clear
    const Vec shifted = t + kRounder, f = t - (shifted - kRounder);
    return (1.f + f * slope_of_exp2(f)) * power_of_two(shifted);
#endif
  }

  // 2^t, for |t| < 127.
  static FCE_INLINE Ratio<Vec> exp2_ratio(Vec t) {
    const Vec shifted = t + kRounder, f = t - (shifted - kRounder), power = power_of_two(shifted);
    // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], to 1e-8.
    const Vec high = 0.0096182376f + f * (0.0013390735f + f * 0.00015403512f);
    const Vec fraction = f * (0.69314718f + f * (0.24022649f + f * (0.055503573f + f * high)));
    return {power * fraction + power, power * fraction + (power - 1.f)};
  }

  // x becomes tanh(scale * x), as m / (m + 2) with m = exp(2 * scale * x) - 1. That keeps its
  // relative accuracy near 0, and so suits any cap.
  template <int N>
  static FCE_INLINE void tanh(Vec (&x)[N], float scale, float /*cap*/) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) {
      const Bits sign = Bits(x[i]) & 0x80000000u;
      const Vec m = exp2_ratio(min(abs(x[i]) * (scale * (2 * kLog2e)), splat<Vec>(30.f))).minus_one;
      x[i] = Vec(Bits(m / (m + 2.f)) | sign);
    }
  }

  // For positive normal numbers.
  static FCE_INLINE Split<Vec> split(Vec x) {
    const IntVec exponent = (IntVec(x) - kSqrtHalfBits) >> 23;
    return {Vec(Bits(x) - (Bits(exponent) << 23)), __builtin_convertvector(exponent, Vec)};
  }

 private:
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  static constexpr float kRounder = 12582912.f + 127.f;

  static FCE_INLINE Vec power_of_two(Vec shifted) { return Vec(Bits(shifted) << 23); }

  // 1 + f * this is a minimax fit of 2^f on [-1/2, 1/2], to 1e-7.
  static FCE_INLINE Vec slope_of_exp2(Vec f) {
    const Vec high = 0.055507336f + f * (0.009671513f + f * 0.0013264728f);
    return 0.693147f + f * (0.24022242f + f * high);
  }
};

// For merging the segments of a row, and the ranks.
template <>
struct Math<float> {
  using Int = int32_t;
  static FCE_INLINE float max(float a, float b) { return b > a ? b : a; }
  static FCE_INLINE float abs(float x) { return __builtin_fabsf(x); }
  static FCE_INLINE float exp2(float t) { return Math<Vec>::exp2(splat<Vec>(t))[0]; }
  static FCE_INLINE float divide(float a, float b) { return a / b; }

  static FCE_INLINE Split<float> split(float x) {
    const Split<Vec> parts = Math<Vec>::split(splat<Vec>(x));
    return {parts.mantissa[0], parts.exponent[0]};
  }
};

FCE_INLINE Vec max_of_lanes(Vec v) {
  return across_lanes(v, [](Vec a, Vec b) { return Math<Vec>::max(a, b); });
}

FCE_INLINE float sum_of_lanes(Vec v) {
  return across_lanes(v, [](Vec a, Vec b) { return a + b; })[0];
}

}  // namespace
}  // namespace fused_ce

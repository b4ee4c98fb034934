// Elementary functions of vectors, only as general as the kernels need.
#pragma once

#include "cpu/wide.h"
#include "functions.h"

namespace fused_ce {
namespace {

// Each drops a NaN in `b`. The sum of exponentials still carries it.
constexpr auto larger = [](Vec a, Vec b) FCE_LAMBDA -> Vec {
#if defined(__AVX512F__)
  return _mm512_max_ps(b, a);
#elif defined(__AVX2__)
  return _mm256_max_ps(b, a);
#else
  return b > a ? b : a;
#endif
};

constexpr auto smaller = [](Vec a, Vec b) FCE_LAMBDA -> Vec {
#if defined(__AVX512F__)
  return _mm512_min_ps(b, a);
#elif defined(__AVX2__)
  return _mm256_min_ps(b, a);
#else
  return b < a ? b : a;
#endif
};

constexpr auto plus = [](Vec a, Vec b) FCE_LAMBDA { return a + b; };

// For F that is Vec or a Wide.
template <class F, Accuracy A>
struct VectorMath {
  using Int = IntVec;

  static FCE_INLINE F max(F a, F b) { return each(larger, a, b); }
  static FCE_INLINE F min(F a, F b) { return each(smaller, a, b); }
  static FCE_INLINE F divide(F a, F b) { return a / b; }

  static FCE_INLINE F abs(F x) {
    return each([](Vec v) FCE_LAMBDA { return Vec(Bits(v) & 0x7fffffffu); }, x);
  }

  // For t < 127. Exactly 0 from -127 down, NaN for NaN, and in float32 exactly 1 at 0.
  static FCE_INLINE F exp2(F t) {
#ifdef __AVX512F__
    const auto fraction = [](Vec v) FCE_LAMBDA -> Vec {
      return _mm512_reduce_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    };
    const auto scale = [](Vec v, Vec f, Vec near_one) FCE_LAMBDA -> Vec {
      const __mmask16 live = _mm512_cmp_ps_mask(v, splat<Vec>(-125.f), _CMP_NLT_UQ);
      return _mm512_maskz_scalef_ps(live, near_one, v - f);
    };
    const F f = each(fraction, t);
    return each(scale, t, f, exp2_of_fraction(f));
#else
    t = max(t, splat<F>(-127.f));  // whose power of two has all bits clear
    const F shifted = t + kRounder, f = t - (shifted - kRounder);
    return exp2_of_fraction(f) * power_of_two(shifted);
#endif
  }

  // 2^t, for |t| < 127.
  static FCE_INLINE Ratio<F> exp2_ratio(F t) {
    const F shifted = t + kRounder, f = t - (shifted - kRounder), power = power_of_two(shifted);
    // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], to 1e-8.
    const F high = 0.0096182376f + f * (0.0013390735f + f * 0.00015403512f);
    const F fraction = f * (0.69314718f + f * (0.24022649f + f * (0.055503573f + f * high)));
    return {power * fraction + power, power * fraction + (power - 1.f)};
  }

  // x becomes tanh(scale * x). It keeps its relative accuracy near 0, and so suits any cap.
  // Each element chooses its form for itself, so that its bits do not depend on its neighbours.
  template <int N>
  static FCE_INLINE void tanh(F (&x)[N], float scale, float /*cap*/) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) {
      // Most logits are below the cap, where a minimax polynomial needs no division.
      const F y = x[i] * scale, s = y * y;
      const F high = 0.021486656f + s * (-0.0079461044f + s * (0.002301363f + s * -0.00035845153f));
      x[i] = y + y * s * (-0.33333295f + s * (0.13332345f + s * (-0.053879802f + s * high)));
      if (any_greater(fold(s, larger), splat<Vec>(1.f))) {
        const F decay = VectorMath<F, Accuracy::kFloat32>::exp2(abs(y) * (-2 * kLog2e));
        const auto signed_as = [](Vec size, Vec sign) FCE_LAMBDA {
          return Vec(Bits(size) | (Bits(sign) & 0x80000000u));
        };
        x[i] = select(s > 1.f, each(signed_as, 1.f - 2.f * decay / (1.f + decay), y), x[i]);
      }
    }
  }

  // For positive normal numbers.
  static FCE_INLINE Split<F> split(F x) {
    const auto exponent = [](Vec v) FCE_LAMBDA { return (IntVec(v) - kSqrtHalfBits) >> 23; };
    return {each([&](Vec v) FCE_LAMBDA { return Vec(Bits(v) - (Bits(exponent(v)) << 23)); }, x),
            each([&](Vec v) FCE_LAMBDA { return __builtin_convertvector(exponent(v), Vec); }, x)};
  }

 private:
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  static constexpr float kRounder = 12582912.f + 127.f;

  static FCE_INLINE F power_of_two(F shifted) {
    return each([](Vec v) FCE_LAMBDA { return Vec(Bits(v) << 23); }, shifted);
  }

  // Minimax fits of 2^f on [-1/2, 1/2]: to 1e-7, or to a fiftieth of bfloat16's last place.
  static FCE_INLINE F exp2_of_fraction(F f) {
    if constexpr (A == Accuracy::kBFloat16) {
      return 0.99992807f + f * (0.69326099f + f * (0.24261112f + f * 0.055171667f));
    }
    const F high = 0.055507336f + f * (0.009671513f + f * 0.0013264728f);
    return 1.f + f * (0.693147f + f * (0.24022242f + f * high));
  }
};

template <>
struct Math<Vec> : VectorMath<Vec, Accuracy::kFloat32> {};

template <Accuracy A>
struct Math<Wide<A>> : VectorMath<Wide<A>, A> {};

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

FCE_INLINE Vec max_of_lanes(Vec v) { return across_lanes(v, larger); }
FCE_INLINE float sum_of_lanes(Vec v) { return across_lanes(v, plus)[0]; }

}  // namespace
}  // namespace fused_ce

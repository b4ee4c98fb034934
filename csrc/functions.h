// Elementary functions of F, which is float in a CUDA thread and one or several SIMD vectors on
// the CPU. So conditions are selects.
#pragma once

#include "problem.h"

namespace fused_ce {
// Unnamed, so that code built for one instruction set never stands in for another's at link time.
namespace {

// Each platform specialises this, in cpu/math.h and cuda/math.cuh.
template <class F>
struct Math;

template <class F>
using Int = typename Math<F>::Int;

// Maxima start here, not at -inf, so that `u - max` is never inf - inf.
constexpr float kLowest = -3.40282347e38f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
constexpr float kLn2 = 0.69314718f, kLog2e = 1.44269504f;
constexpr int32_t kSqrtHalfBits = 0x3f3504f3;

// A positive number and its excess over 1, each accurate in its own right.
template <class F>
struct Ratio {
  F value, minus_one;
};

// mantissa * 2^exponent, with the mantissa from sqrt(1/2) to sqrt(2).
template <class F>
struct Split {
  F mantissa, exponent;
};

// exponent * ln 2 + rest. Kept apart, a large exponent can cancel exactly.
template <class F>
struct Logarithm {
  F exponent, rest;

  FCE_INLINE F value() const { return exponent * kLn2 + rest; }
};

template <class F>
FCE_INLINE F splat(float x) {
  return x - F{};
}

// The conditional operator, which no class can overload. A CUDA thread may skip the other side.
#ifdef __CUDACC__
#define FCE_SELECT(condition, a, b) ((condition) ? (a) : (b))
#else
#define FCE_SELECT(condition, a, b) select(condition, a, b)
#endif

template <class Condition, class F>
FCE_INLINE F select(Condition condition, F a, F b) {
  return condition ? a : b;
}

template <class F>
FCE_INLINE auto within(F x, float bound) {
  return Math<F>::abs(x) < bound;
}

// exp(x) - 1 for |x| < 1/4.
template <class F>
FCE_INLINE F expm1_small(F x) {
  const F tail = 1.f / 24 + x * (1.f / 120 + x * (1.f / 720 + x * (1.f / 5040)));
  return x + x * x * (0.5f + x * (1.f / 6 + x * tail));
}

// log(1 + x) for x in (-0.3, 0.42), as 2 atanh(x / (2 + x)).
template <class F>
FCE_INLINE F log1p_small(F x) {
  const F w = Math<F>::divide(x, 2.f + x), w2 = w * w;
  return w * (2.f + w2 * (2.f / 3 + w2 * (2.f / 5 + w2 * (2.f / 7 + w2 * (2.f / 9)))));
}

// For a normal number.
template <class F>
FCE_INLINE Logarithm<F> log_of(const Ratio<F>& x) {
  const Split<F> split = Math<F>::split(x.value);
  const F rest = FCE_SELECT(split.exponent == 0.f, x.minus_one, split.mantissa - 1.f);
  return {split.exponent, log1p_small(rest)};
}

}  // namespace
}  // namespace fused_ce

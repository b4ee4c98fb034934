// Elementary functions for one thread, on the GPU's approximate exponential and reciprocal.
#pragma once

#include "cuda/intrinsics.cuh"
#include "functions.h"

namespace fused_ce {
namespace {

FCE_INLINE float widen(float x) { return x; }
FCE_INLINE float widen(BFloat16 x) { return cuda::as_float(uint32_t{x.bits} << 16); }
FCE_INLINE float widen(Half x) { return cuda::half_to_float(x.bits); }

template <class T>
FCE_INLINE T narrow(float x) {
  if constexpr (sizeof(T) == 4) return x;
  else return T{uint16_t(cuda::round_pair(T{}, x, 0.f))};
}

template <>
struct Math<float> {
  using Int = int;
  static FCE_INLINE float max(float a, float b) { return fmaxf(a, b); }
  static FCE_INLINE float min(float a, float b) { return fminf(a, b); }
  static FCE_INLINE float abs(float x) { return fabsf(x); }
  static FCE_INLINE float divide(float a, float b) { return a * cuda::fast_reciprocal(b); }
  static FCE_INLINE float exp2(float x) { return cuda::fast_exp2(x); }

  static FCE_INLINE Ratio<float> exp2_ratio(float t) {
    const float value = exp2(t), x = t * kLn2;
    return {value, abs(x) < 0.25f ? expm1_small(x) : value - 1.f};
  }

  static FCE_INLINE Split<float> split(float x) {
    const uint32_t exponent_bits = (cuda::as_bits(x) - kSqrtHalfBits) & 0xff800000u;
    return {cuda::as_float(cuda::as_bits(x) - exponent_bits), float(int(exponent_bits)) * 0x1p-23f};
  }

  // x becomes tanh(scale * x). The cap multiplies the error, which rules out tanh.approx's 2^-11.
  template <int N>
  static FCE_INLINE void tanh(float (&x)[N], float scale, float cap) {
    if (cap <= 50.f) {
      FCE_UNROLL
      for (int i = 0; i < N; ++i) x[i] = rough_tanh(x[i], scale);
    } else {
      FCE_UNROLL
      for (int i = 0; i < N; ++i) {
        const float y = x[i] * scale, y2 = y * y;
        // A minimax fit on [-1/2, 1/2], to a relative 2e-8.
        const float series =
            -0.333331439f + y2 * (0.133258781f + y2 * (-0.053045422f + y2 * 0.0172413183f));
        const float rough = rough_tanh(y, 1.f);
        x[i] = y2 < 0.25f ? y + y * y2 * series : rough;
      }
    }
  }

 private:
  // It errs by about 1e-7 even near 0, where a large cap keeps all the logits.
  static FCE_INLINE float rough_tanh(float x, float scale) {
    const float e = exp2(abs(x) * (scale * (-2 * kLog2e)));
    const float reciprocal = cuda::fast_reciprocal(1.f + e);
    return copysignf(fmaf(-e, reciprocal, reciprocal), x);
  }
};

}  // namespace
}  // namespace fused_ce

// One kernel call, as plain pointers and strides. Shared by the CPU and CUDA kernels.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define FCE_INLINE __device__ __forceinline__
#define FCE_UNROLL _Pragma("unroll")
#define FCE_NO_UNROLL _Pragma("unroll 1")
#define FCE_LAMBDA
#else
#define FCE_INLINE inline __attribute__((always_inline))
#define FCE_UNROLL _Pragma("GCC unroll 16")
#define FCE_NO_UNROLL
#define FCE_LAMBDA __attribute__((always_inline))
#endif

namespace fused_ce {

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
enum class DType { kFloat32, kBFloat16, kHalf };

FCE_INLINE int bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// What the inner loop sums. This is the only compile-time option.
enum class Kind {
  kPlain,       // cross-entropy with index targets
  kGeneral,     // the same plus any of smoothing, probability targets and a soft cap
  kToken,       // log-likelihood, entropy, logsumexp and prediction
  kDivergence,  // KL(teacher || student), from two sets of logits
  kMixture,     // each side's KL from their mixture, given the normalisers that kDivergence saved
};

// An (outer, inner, classes) tensor. Position i is (i / inner, i % inner). Strides count elements.
struct Operand {
  void* data;
  DType dtype;
  int64_t outer_stride, inner_stride, class_stride;
};

// Adjacent numbers in any of the dtypes.
struct Numbers {
  void* data;
  DType dtype;
};

struct Problem {
  Kind kind;
  int64_t outer, inner, positions;
  int classes;
  bool dense;  // every class has a share of the target: it is smoothed, or holds probabilities

  Operand logits;
  Operand soft_target;  // probability targets or teacher logits; may be null
  Operand gradient;     // may be null in forward, and may be the logits themselves

  const int64_t* target;       // null when there are no index targets
  const float* weight;         // indexed by the class in the whole vocabulary; may be null
  const float* sample_weight;  // one per position; may be null
  int64_t ignore_index;
  int64_t class_offset, total_classes;  // where these columns lie in the whole vocabulary

  // Kernels work on u = x, or u = tanh(tanh_scale * x) under a soft cap. The logit is z = gain * u.
  float scale, gain, tanh_scale;
  float gain_log2e;                       // gain * log2(e)
  float confidence, smoothing_per_class;  // 1 - smoothing, and smoothing / total_classes
  float z_loss;
  float max_lag;  // 1 / gain: how far a running maximum may trail the true one

  // Divergences only. The mixture is beta * teacher + (1 - beta) * student.
  float teacher_tanh_scale, teacher_gain_log2e, teacher_max_lag;
  float gain_ratio;  // the teacher's over the student's
  float beta, one_minus_beta;

  float* stats;          // rows of `positions`: all that backward needs besides the inputs
  float* teacher_stats;  // a divergence's other three rows
  Numbers values;        // (positions), or (3, positions) for kToken; null when reducing
  int64_t* prediction;   // kToken only
  Numbers total;         // the reduced loss; null when not reducing
  float* mean_divisor;   // if set, receives the mean's own denominator, which then divides `total`
  const float* denominator;  // divides the gradient, and `total` if the last is null

  Numbers upstream;         // shaped like `values`, or one number; if null, `host_upstream`
  int64_t upstream_stride;  // 0 for one number
  float host_upstream;
  // If set, `upstream` is a guess. It is rounded to this dtype, as the real one will be, and is
  // copied here, because a loss scale changes.
  Numbers saved_guess;
  Numbers expected_upstream;  // if equal to the upstream number, `gradient` is already right
  Numbers seen_upstream;      // if set, receives that number, as the next step's guess
};

// Whether lanes run along a row. Otherwise the positions are adjacent in memory, as in NCHW.
inline bool classes_are_adjacent(const Problem& p) {
  return p.logits.class_stride == 1 && (!p.soft_target.data || p.soft_target.class_stride == 1);
}

// The sums behind a reduced loss.
template <class F>
struct alignas(2 * sizeof(F)) Totals {
  F loss, weight;
};

// Calls f with the run-time kind as a compile-time constant.
template <class F>
inline auto with_kind(Kind kind, F f) {
  switch (kind) {
    case Kind::kPlain:
      return f(std::integral_constant<Kind, Kind::kPlain>{});
    case Kind::kGeneral:
      return f(std::integral_constant<Kind, Kind::kGeneral>{});
    case Kind::kToken:
      return f(std::integral_constant<Kind, Kind::kToken>{});
    case Kind::kDivergence:
      return f(std::integral_constant<Kind, Kind::kDivergence>{});
    default:
      return f(std::integral_constant<Kind, Kind::kMixture>{});
  }
}

// Calls f(T{}) for the run-time dtype.
template <class F>
FCE_INLINE auto with_dtype(DType dtype, F f) {
  if (dtype == DType::kFloat32) return f(float{});
  if (dtype == DType::kBFloat16) return f(BFloat16{});
  return f(Half{});
}

}  // namespace fused_ce

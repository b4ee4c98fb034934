// The statistics of a set of classes, and how they combine. docs/mathematics.md derives them.
// F is float in a CUDA thread and a SIMD vector on the CPU, so conditions are selects.
#pragma once

#include "problem.h"

namespace fused_ce {
// Unnamed, so that code built for one instruction set never stands in for another's at link time.
namespace {

// Each platform specialises this with Int, max, exp2, tanh and log.
template <class F>
struct Math;

template <class F>
using Int = typename Math<F>::Int;

// Maxima start here, not at -inf, so that `u - max` is never inf - inf.
constexpr float kLowest = -3.40282347e38f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");

template <class F>
FCE_INLINE F splat(float x) {
  return x - F{};
}

template <class F>
FCE_INLINE auto within(F x, float bound) {
  return (x < bound) & (x > -bound);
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
  const F w = x / (2.f + x), w2 = w * w;
  return w * (2.f + w2 * (2.f / 3 + w2 * (2.f / 5 + w2 * (2.f / 7 + w2 * (2.f / 9)))));
}

// With d = u - max and e = exp(gain * d); a prime marks the teacher's.
enum Slot {
  kSum = 0,            // sum of e
  kMass = 1,           // kGeneral: sum of a, the target's weighted probabilities
  kGap = 2,            // kGeneral: sum of -a * d
  kEntropySum = 1,     // kToken: sum of -e * d
  kTeacherSum = 1,     // kDivergence: sum of e'
  kLogRatioSum = 2,    // kDivergence: sum of e' * (d' - d)
  kSumDifference = 3,  // kDivergence: sum of e - e', kept apart because it cancels
};

template <Kind K>
constexpr int kSlots = K == Kind::kPlain     ? 1
                       : K == Kind::kToken   ? 2
                       : K == Kind::kGeneral ? 3
                                             : 4;

template <class F>
struct Sums {
  F at[4];
};

template <class F>
struct Stats {
  F max, teacher_max;
  Sums<F> sums;
  F argmax_value;  // kToken: the largest raw logit, since a soft cap can round two to one value
  Int<F> argmax;   // kToken: the first column that holds it
};

// One class at one position.
template <class F>
struct Element {
  F x, u;
  F soft_target;  // kGeneral: a, without the index target's share. kDivergence: the teacher's
                  // logit.
};

// With -0, GCC stores vectors. With 0 it would clear the struct by a slow string instruction.
template <class F>
FCE_INLINE Sums<F> no_sums() {
  const F zero = splat<F>(-0.f);
  return {{zero, zero, zero, zero}};
}

template <class F>
FCE_INLINE Stats<F> no_stats() {
  return {splat<F>(kLowest), splat<F>(kLowest), no_sums<F>(), splat<F>(-kInfinity), Int<F>{}};
}

template <Kind K>
FCE_INLINE bool is_capped(const Problem& p) {
  return (K == Kind::kGeneral || K == Kind::kToken) && p.tanh_scale != 0.f;
}

template <Kind K>
FCE_INLINE bool has_soft_target(const Problem& p) {
  return K == Kind::kDivergence || (K == Kind::kGeneral && p.soft_target.data);
}

// Whether every class has a share of the target.
template <Kind K>
FCE_INLINE bool is_dense(const Problem& p) {
  return K == Kind::kGeneral && (p.soft_target.data != nullptr || p.smoothing_per_class != 0.f);
}

template <Kind K, class F>
FCE_INLINE F soft_cap(const Problem& p, F x) {
  return is_capped<K>(p) ? Math<F>::tanh(x * p.tanh_scale) : x;
}

// Builds N elements. `read_soft_target` and `read_weight` fill an F[N], and run only when needed.
template <Kind K, class F, int N, class ReadSoftTarget, class ReadWeight>
FCE_INLINE void make_elements(const Problem& p, const F (&x)[N], ReadSoftTarget read_soft_target,
                              ReadWeight read_weight, Element<F> (&out)[N]) {
  F soft_target[N] = {};
  if (has_soft_target<K>(p)) read_soft_target(soft_target);
  if (is_dense<K>(p)) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i)
      soft_target[i] = p.confidence * soft_target[i] + p.smoothing_per_class;
    if (p.weight) {
      F weight[N];
      read_weight(weight);
      FCE_UNROLL
      for (int i = 0; i < N; ++i) soft_target[i] *= weight[i];
    }
  }
  FCE_UNROLL
  for (int i = 0; i < N; ++i) out[i] = {x[i], x[i], soft_target[i]};
  if (is_capped<K>(p)) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) out[i].u = soft_cap<K>(p, x[i]);
  }
}

template <class F>
FCE_INLINE F scaled_exp(const Problem& p, F d) {
  return Math<F>::exp2(d * p.gain_log2e);
}

// The same sums against maxima that are higher by -d and -teacher_d.
template <Kind K, class F>
FCE_INLINE Sums<F> shift(const Problem& p, const Sums<F>& s, F d, F teacher_d, F e) {
  Sums<F> out = s;
  out.at[kSum] = e * s.at[kSum];
  if constexpr (K == Kind::kGeneral) {
    out.at[kGap] = s.at[kGap] - s.at[kMass] * d;
  } else if constexpr (K == Kind::kToken) {
    out.at[kEntropySum] = e > 0.f ? e * (s.at[kEntropySum] - s.at[kSum] * d) : F{};
  } else if constexpr (K == Kind::kDivergence) {
    const F teacher_e = scaled_exp(p, teacher_d), delta = teacher_d - d,
            log_ratio = delta * -p.gain;
    out.at[kTeacherSum] = teacher_e * s.at[kTeacherSum];
    out.at[kLogRatioSum] = out.at[kTeacherSum] > 0.f
                               ? teacher_e * (s.at[kLogRatioSum] + s.at[kTeacherSum] * delta)
                               : F{};
    out.at[kSumDifference] =
        within(log_ratio, 0.25f)
            ? teacher_e * (s.at[kSumDifference] + s.at[kSum] * expm1_small(log_ratio))
            : out.at[kSum] - out.at[kTeacherSum];
  }
  return out;
}

// An element is a set of one class whose maximum is itself. Adding -0 compiles to nothing.
template <Kind K, class F>
FCE_INLINE Sums<F> terms(const Problem& p, const Stats<F>& s, const Element<F>& element) {
  const F one = splat<F>(1.f), zero = splat<F>(-0.f), d = element.u - s.max;
  const F second = K == Kind::kGeneral ? element.soft_target : K == Kind::kToken ? zero : one;
  return shift<K>(p, Sums<F>{{one, second, zero, zero}}, d, element.soft_target - s.teacher_max,
                  scaled_exp(p, d));
}

template <Kind K, class F>
FCE_INLINE void add(Sums<F>& sums, const Sums<F>& more) {
  FCE_UNROLL
  for (int i = 0; i < kSlots<K>; ++i) sums.at[i] += more.at[i];
}

// Moves `s` to maxima that are at least its own, and returns the factor applied to its sum.
template <Kind K, class F>
FCE_INLINE F rescale(const Problem& p, Stats<F>& s, F max, F teacher_max) {
  // An overflow to -inf here would turn a mass of 0 into NaN.
  const F d = K == Kind::kGeneral ? Math<F>::max(s.max - max, splat<F>(kLowest)) : s.max - max;
  const F e = scaled_exp(p, d);
  s.sums = shift<K>(p, s.sums, d, s.teacher_max - teacher_max, e);
  s.max = max;
  s.teacher_max = teacher_max;
  return e;
}

// Columns must come in rising order. NaN counts as the largest, as in torch.argmax.
template <class F>
FCE_INLINE void track_argmax(Stats<F>& s, F x, Int<F> column) {
  const F key = x == x ? x : splat<F>(kInfinity);
  s.argmax = key > s.argmax_value ? column : s.argmax;
  s.argmax_value = Math<F>::max(s.argmax_value, key);
}

template <class F>
FCE_INLINE void merge_argmax(Stats<F>& s, F argmax_value, Int<F> index) {
  s.argmax =
      ((argmax_value > s.argmax_value) | ((argmax_value == s.argmax_value) & (index < s.argmax)))
          ? index
          : s.argmax;
  s.argmax_value = Math<F>::max(s.argmax_value, argmax_value);
}

// Statistics under construction. The sums are compensated (Kahan): behind a confident prediction,
// thousands of terms are each too small to change the sum, yet together they are the whole loss.
template <Kind K, class F>
struct OnlineSoftmax {
  Stats<F> stats = no_stats<F>();
  Sums<F> compensation = no_sums<F>();

  FCE_INLINE void raise_max(const Problem& p, F max, F teacher_max) {
    if constexpr (K == Kind::kDivergence) {
      compensation.at[kTeacherSum] *= scaled_exp(p, stats.teacher_max - teacher_max);
    }
    const F e = rescale<K>(p, stats, max, teacher_max);
    compensation.at[kSum] *= e;
    if constexpr (K == Kind::kToken) compensation.at[kEntropySum] *= e;
  }

  FCE_INLINE void accumulate(const Sums<F>& more) {
    FCE_UNROLL
    for (int i = 0; i < kSlots<K>; ++i) {
      const F before = stats.sums.at[i];
      // The last two slots may be infinite, where compensation would give NaN.
      if (i < 2) {
        const F term = more.at[i] + compensation.at[i];
        stats.sums.at[i] = before + term;
        compensation.at[i] = term - (stats.sums.at[i] - before);
      } else {
        stats.sums.at[i] = before + more.at[i];
      }
    }
  }

  // Takes in the first `count` elements, which lie in adjacent columns.
  template <int N>
  FCE_INLINE void add_elements(const Problem& p, const Element<F> (&elements)[N], int column,
                               int count = N) {
    F max = stats.max, teacher_max = stats.teacher_max;
    FCE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i >= count) break;
      max = Math<F>::max(max, elements[i].u);
      if constexpr (K == Kind::kDivergence)
        teacher_max = Math<F>::max(teacher_max, elements[i].soft_target);
      if constexpr (K == Kind::kToken) track_argmax(stats, elements[i].x, Int<F>{} + (column + i));
    }
    raise_max(p, max, teacher_max);
    Sums<F> tile = terms<K>(p, stats, elements[0]);
    FCE_UNROLL
    for (int i = 1; i < N; ++i) {
      if (i >= count) break;
      add<K>(tile, terms<K>(p, stats, elements[i]));
    }
    accumulate(tile);
  }

  FCE_INLINE void merge(const Problem& p, Stats<F> part) {
    raise_max(p, Math<F>::max(stats.max, part.max),
              Math<F>::max(stats.teacher_max, part.teacher_max));
    rescale<K>(p, part, stats.max, stats.teacher_max);
    accumulate(part.sums);
    if constexpr (K == Kind::kToken) merge_argmax(stats, part.argmax_value, part.argmax);
  }
};

}  // namespace
}  // namespace fused_ce

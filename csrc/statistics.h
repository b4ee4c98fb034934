// The statistics of a set of classes, and how they combine. docs/mathematics.md derives them.
#pragma once

#include "functions.h"

namespace fused_ce {
namespace {

// With d = u - max and e = exp(gain * d); a prime marks the teacher's.
enum Slot {
  kSum = 0,             // sum of e
  kMass = 1,            // kGeneral: sum of a, the target's weighted probabilities
  kGap = 2,             // kGeneral: sum of -a * d
  kEntropySum = 1,      // kToken: sum of -e * d
  kTeacherSum = 1,      // kDivergence: sum of e'
  kLogRatioSum = 2,     // kDivergence: sum of e' * (gain_ratio * d' - d)
  kSumDifference = 3,   // kDivergence: sum of e - e', kept apart because it cancels
  kStudentKl = 0,       // kMixture: KL(student || mixture), times the sum of e
  kTeacherKl = 1,       // kMixture: KL(teacher || mixture), times the same
  kSavedSum = 2,        // kMixture: the sum of e, which is only carried along
  kSavedTeacherSum = 3  // kMixture: likewise
};

// How many of them are summed.
template <Kind K>
constexpr int kSlots = K == Kind::kPlain        ? 1
                       : K == Kind::kGeneral    ? 3
                       : K == Kind::kDivergence ? 4
                                                : 2;

template <Kind K>
constexpr bool kHasTeacher = K == Kind::kDivergence || K == Kind::kMixture;

// kMixture is given its maxima.
template <Kind K>
constexpr bool kFindsMax = K != Kind::kMixture;

template <class F>
struct Sums {
  F at[4];
};

template <class F>
struct Stats {
  F max, teacher_max;
  Sums<F> sums;
  F argmax_value;    // kToken: the largest raw logit, since a soft cap can round two to one value
  Int<F> argmax;     // kToken: the first column that holds it
  F log2_sum_ratio;  // kMixture: of the student's sum to the teacher's
};

// One class at one position.
template <class F>
struct Element {
  F x, u;
  F soft_target;  // kGeneral: a, without the index target's share. Divergences: the teacher's u.
  // Is added to e's exponent, and fuses with a multiplication there. -inf at an index target keeps
  // it out of the sums of e: beside its term, those of a confident row's other classes would be
  // rounded away, and they are the whole loss.
  F omission = splat<F>(-0.f);

  template <class Condition>
  FCE_INLINE void omit_if(Condition is_target) {
    omission = FCE_SELECT(is_target, splat<F>(-kInfinity), F{});
  }
};

// With -0, GCC stores vectors. With 0 it would clear the struct by a slow string instruction.
template <class F>
FCE_INLINE Sums<F> no_sums() {
  const F zero = splat<F>(-0.f);
  return {{zero, zero, zero, zero}};
}

template <class F>
FCE_INLINE Stats<F> no_stats() {
  return {splat<F>(kLowest),    splat<F>(kLowest), no_sums<F>(),
          splat<F>(-kInfinity), Int<F>{},          splat<F>(-0.f)};
}

template <Kind K>
FCE_INLINE bool is_capped(const Problem& p) {
  return K != Kind::kPlain && p.tanh_scale != 0.f;
}

template <Kind K>
FCE_INLINE bool is_teacher_capped(const Problem& p) {
  return kHasTeacher<K> && p.teacher_tanh_scale != 0.f;
}

template <Kind K>
FCE_INLINE bool has_soft_target(const Problem& p) {
  return kHasTeacher<K> || (K == Kind::kGeneral && p.soft_target.data);
}

template <Kind K>
FCE_INLINE bool is_dense(const Problem& p) {
  return K == Kind::kGeneral && p.dense;
}

// From raw logits to u.
template <Kind K, class F, int N>
FCE_INLINE void soft_cap(const Problem& p, F (&x)[N]) {
  if (is_capped<K>(p)) Math<F>::tanh(x, p.tanh_scale, p.gain);
}

// Builds N elements. `read_soft_target` and `read_weight` fill an F[N], and run only when needed.
template <Kind K, class F, int N, class ReadSoftTarget, class ReadWeight>
FCE_INLINE void make_elements(const Problem& p, const F (&x)[N], ReadSoftTarget read_soft_target,
                              ReadWeight read_weight, Element<F> (&out)[N]) {
  F soft_target[N] = {};
  if constexpr (kHasTeacher<K>) read_soft_target(soft_target);
  if (is_dense<K>(p)) {
    if (has_soft_target<K>(p)) read_soft_target(soft_target);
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
  if (is_teacher_capped<K>(p)) {
    Math<F>::tanh(soft_target, p.teacher_tanh_scale, p.gain * p.gain_ratio);
  }
  F u[N];
  FCE_UNROLL
  for (int i = 0; i < N; ++i) u[i] = x[i];
  soft_cap<K>(p, u);
  FCE_UNROLL
  for (int i = 0; i < N; ++i) out[i] = {x[i], u[i], soft_target[i]};
}

template <class F>
FCE_INLINE F scaled_exp(const Problem& p, F d) {
  return Math<F>::exp2(d * p.gain_log2e);
}

template <class F>
FCE_INLINE F teacher_exp(const Problem& p, F teacher_d) {
  return Math<F>::exp2(teacher_d * p.teacher_gain_log2e);
}

// log(e' / e) / gain. It is exact for equal gains and close arguments.
template <class F>
FCE_INLINE F teacher_lead(const Problem& p, F d, F teacher_d) {
  return p.gain_ratio * teacher_d - d;
}

// The same sums against maxima that are higher by -d and -teacher_d.
template <Kind K, class F>
FCE_INLINE Sums<F> shift(const Problem& p, const Sums<F>& s, F d, F teacher_d, F e) {
  Sums<F> out = s;
  out.at[kSum] = e * s.at[kSum];
  if constexpr (K == Kind::kGeneral) {
    out.at[kGap] = s.at[kGap] - s.at[kMass] * d;
  } else if constexpr (K == Kind::kToken) {
    out.at[kEntropySum] = FCE_SELECT(e > 0.f, e * (s.at[kEntropySum] - s.at[kSum] * d), F{});
  } else if constexpr (K == Kind::kDivergence) {
    const F teacher_e = teacher_exp(p, teacher_d);
    const F lead = teacher_lead(p, d, teacher_d), log_ratio = lead * -p.gain;
    out.at[kTeacherSum] = teacher_e * s.at[kTeacherSum];
    out.at[kLogRatioSum] =
        FCE_SELECT(out.at[kTeacherSum] > 0.f,
                   teacher_e * (s.at[kLogRatioSum] + s.at[kTeacherSum] * lead), F{});
    out.at[kSumDifference] =
        FCE_SELECT(within(log_ratio, 0.25f),
                   teacher_e * (s.at[kSumDifference] + s.at[kSum] * expm1_small(log_ratio)),
                   out.at[kSum] - out.at[kTeacherSum]);
  }
  return out;
}

// In a mixture, a probability counts as at least 2^-60 of the other side's.
constexpr float kLog2RatioLimit = 60.f;

// With s and t the student's and the teacher's probability of a class, and m the mixture's.
template <class F>
struct Mixture {
  F log2_teacher;    // log2(t / s)
  Ratio<F> teacher;  // t / s
  Ratio<F> mixture;  // m / s
  Logarithm<F> log_mixture;

  // The argument is NaN where neither side allows the class, and the limit replaces that too.
  FCE_INLINE Mixture(const Problem& p, F log2_ratio)
      : log2_teacher(Math<F>::min(Math<F>::max(splat<F>(-kLog2RatioLimit), log2_ratio),
                                  splat<F>(kLog2RatioLimit))),
        teacher(Math<F>::exp2_ratio(log2_teacher)),
        mixture{p.one_minus_beta + p.beta * teacher.value, p.beta * teacher.minus_one},
        log_mixture(log_of(mixture)) {}
};

// m - s - s log(m / s), and the same for t. Neither is ever negative, so no two classes cancel.
template <class F>
FCE_INLINE Sums<F> mixture_terms(const Problem& p, const Stats<F>& s, const Element<F>& element) {
  const F d = element.u - s.max, teacher_d = element.soft_target - s.teacher_max;
  const Mixture<F> m(p, teacher_lead(p, d, teacher_d) * p.gain_log2e + s.log2_sum_ratio);
  // Where the ratio is limited, e rises to match, so that their product is still the teacher's.
  const F floor = teacher_d * p.teacher_gain_log2e + (s.log2_sum_ratio - kLog2RatioLimit);
  const F e = Math<F>::exp2(Math<F>::max(floor, d * p.gain_log2e));
  const Logarithm<F> over_teacher = {m.log_mixture.exponent - m.log2_teacher, m.log_mixture.rest};
  return {{e * (m.mixture.minus_one - m.log_mixture.value()),
           e * (m.teacher.minus_one * -p.one_minus_beta - m.teacher.value * over_teacher.value())}};
}

// An element is a set of one class whose maximum is itself. Adding -0 compiles to nothing.
template <Kind K, class F>
FCE_INLINE Sums<F> terms(const Problem& p, const Stats<F>& s, const Element<F>& element) {
  if constexpr (K == Kind::kMixture) return mixture_terms(p, s, element);
  const F one = splat<F>(1.f), zero = splat<F>(-0.f), d = element.u - s.max;
  const F second = K == Kind::kGeneral ? element.soft_target : K == Kind::kToken ? zero : one;
  return shift<K>(p, Sums<F>{{one, second, zero, zero}}, d, element.soft_target - s.teacher_max,
                  Math<F>::exp2(d * p.gain_log2e + element.omission));
}

template <Kind K, class F>
FCE_INLINE void add(Sums<F>& sums, const Sums<F>& more) {
  FCE_UNROLL
  for (int i = 0; i < kSlots<K>; ++i) sums.at[i] += more.at[i];
}

// Moves `s` to maxima that are at least its own, and returns the factor applied to its sum.
template <Kind K, class F>
FCE_INLINE F rescale(const Problem& p, Stats<F>& s, F max, F teacher_max) {
  if constexpr (!kFindsMax<K>) return splat<F>(1.f);
  // An overflow to -inf here would turn a mass of 0 into NaN.
  const F d = K == Kind::kGeneral ? Math<F>::max(s.max - max, splat<F>(kLowest)) : s.max - max;
  const F e = scaled_exp(p, d);
  s.sums = shift<K>(p, s.sums, d, s.teacher_max - teacher_max, e);
  s.max = max;
  s.teacher_max = teacher_max;
  return e;
}

// NaN counts as the largest, as in torch.argmax.
template <class F>
FCE_INLINE F argmax_key(F x) {
  return Math<F>::min(splat<F>(kInfinity), x);
}

// Columns must come in rising order.
template <class F>
FCE_INLINE void track_argmax(Stats<F>& s, F x, Int<F> column) {
  const F key = argmax_key(x);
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

// Statistics under construction, whose error does not grow with the number of classes.
// - The sums are compensated (Kahan): behind a likely class, thousands of terms are each too small
//   to change the sum, yet together they count.
// - The maxima trail the peaks by up to one nat. Each rescaling rounds the sums, and logits that
//   rise slowly would otherwise take thousands; this way, each also shrinks the earlier errors.
template <Kind K, class F>
struct OnlineSoftmax {
  Stats<F> stats = no_stats<F>();
  Sums<F> compensation = no_sums<F>();
  F peak = splat<F>(kLowest), teacher_peak = splat<F>(kLowest);

  FCE_INLINE void observe(const Element<F>& element) {
    if constexpr (kFindsMax<K>) peak = Math<F>::max(peak, element.u);
    if constexpr (K == Kind::kDivergence) {
      teacher_peak = Math<F>::max(teacher_peak, element.soft_target);
    }
  }

  // Both sides catch up together, so that close distributions keep close values of d.
  FCE_INLINE auto is_behind(const Problem& p) const {
    const auto student = peak - stats.max > p.max_lag;
    if constexpr (K != Kind::kDivergence) return student;
    else return student | (teacher_peak - stats.teacher_max > p.teacher_max_lag);
  }

  FCE_INLINE void raise_max(const Problem& p, F max, F teacher_max) {
    const F teacher_d = stats.teacher_max - teacher_max, e = rescale<K>(p, stats, max, teacher_max);
    compensation.at[kSum] *= e;
    if constexpr (K == Kind::kToken) compensation.at[kEntropySum] *= e;
    if constexpr (K == Kind::kDivergence) {
      const F teacher_e = teacher_exp(p, teacher_d);
      compensation.at[kTeacherSum] *= teacher_e;
      compensation.at[kLogRatioSum] *= teacher_e;
      compensation.at[kSumDifference] *= e * teacher_e;  // it must outweigh neither sum
    }
  }

  FCE_INLINE void catch_up_where_behind(const Problem& p) {
    const auto behind = is_behind(p);
    raise_max(p, behind ? peak : stats.max, behind ? teacher_peak : stats.teacher_max);
  }

  FCE_INLINE void accumulate(const Sums<F>& more) {
    FCE_UNROLL
    for (int i = 0; i < kSlots<K>; ++i) {
      const F before = stats.sums.at[i], term = more.at[i] + compensation.at[i];
      const F after = stats.sums.at[i] = before + term, lost = term - (after - before);
      // Compensation would turn an infinite sum into NaN.
      const bool may_be_infinite = i == (K == Kind::kGeneral ? kGap : kLogRatioSum);
      compensation.at[i] = !may_be_infinite ? lost : within(lost, kInfinity) ? lost : F{};
    }
  }

  // Takes in the first `count` elements, which lie in adjacent columns. A single one may come out
  // of order.
  template <int N>
  FCE_INLINE void add_elements(const Problem& p, const Element<F> (&elements)[N], int column,
                               int count = N) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i >= count) break;
      observe(elements[i]);
      if constexpr (K == Kind::kToken) {
        if (N == 1) merge_argmax(stats, argmax_key(elements[i].x), Int<F>{} + column);
        else track_argmax(stats, elements[i].x, Int<F>{} + (column + i));
      }
    }
    catch_up_where_behind(p);
    Sums<F> tile = terms<K>(p, stats, elements[0]);
    FCE_UNROLL
    for (int i = 1; i < N; ++i) {
      if (i >= count) break;
      add<K>(tile, terms<K>(p, stats, elements[i]));
    }
    accumulate(tile);
  }

  // After the last element.
  FCE_INLINE const Stats<F>& finish(const Problem& p) {
    raise_max(p, peak, teacher_peak);
    return stats;
  }

  // Takes in finished statistics, and leaves these finished.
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

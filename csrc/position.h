// From one position's statistics to its loss and its gradient. docs/mathematics.md derives both.
#pragma once

#include "statistics.h"

namespace fused_ce {
namespace {

// Where a position starts in each operand.
struct Place {
  int64_t outer, inner;

  FCE_INLINE Place(const Problem& p, int64_t position)
      : outer(p.outer == 1 ? 0 : position / p.inner), inner(position - outer * p.inner) {}

  FCE_INLINE int64_t offset(const Operand& operand) const {
    return outer * operand.outer_stride + inner * operand.inner_stride;
  }

  template <class T>
  FCE_INLINE T* in(const Operand& operand) const {
    return static_cast<T*>(operand.data) + offset(operand);
  }
};

template <class F>
struct Label {
  Int<F> kept;
  Int<F> column;    // of the index target; -1 if it is not among these columns
  F weight;         // the target's class weight
  F sample_weight;  // multiplies the loss, the gradient and the share of the mean's denominator

  FCE_INLINE F share() const { return weight * sample_weight; }

  // The index target's part of a.
  FCE_INLINE F target_mass(const Problem& p) const {
    return (column >= 0) | (weight != weight) ? p.confidence * weight : F{};
  }
};

FCE_INLINE bool is_bad_target(const Problem& p, int64_t target) {
  return target != p.ignore_index && uint64_t(target) >= uint64_t(p.total_classes);
}

// With no index targets, a value that is not ignored.
FCE_INLINE int64_t read_target(const Problem& p, int64_t position) {
  return p.target ? p.target[position] : ~p.ignore_index;
}

FCE_INLINE float read_sample_weight(const Problem& p, int64_t position) {
  return p.sample_weight ? p.sample_weight[position] : 1.f;
}

// A target out of range reads nothing and makes the loss NaN. A divergence's is only a mask.
template <Kind K>
FCE_INLINE Label<float> make_label(const Problem& p, int64_t target, float sample_weight) {
  if (target == p.ignore_index) return {0, -1, 0.f, 0.f};
  if (kHasTeacher<K> || !p.target) return {1, -1, 1.f, sample_weight};
  if (is_bad_target(p, target)) return {1, -1, kNaN, sample_weight};
  const int64_t column = target - p.class_offset;
  return {1, uint64_t(column) < uint64_t(p.classes) ? int(column) : -1,
          p.weight ? p.weight[target] : 1.f, sample_weight};
}

template <Kind K>
FCE_INLINE Label<float> read_label(const Problem& p, int64_t position) {
  return make_label<K>(p, read_target(p, position), read_sample_weight(p, position));
}

// Token statistics cover ignored positions too.
template <Kind K>
constexpr bool kReadsIgnored = K == Kind::kToken;

// Only cross-entropy has a reduced loss whose gradient forward may write.
template <Kind K>
constexpr bool kIsCrossEntropy = K == Kind::kPlain || K == Kind::kGeneral;

template <Kind K>
constexpr int kValues = K == Kind::kToken ? 3 : 1;

// The saved statistics, by row.
//   cross-entropy: max, sum, mass, gap (both with the index target's share)
//   kToken:        max, sum, entropy sum, 0
//   divergences:   max, sum and KL from the mixture, of the student and then of the teacher
template <Kind K>
constexpr int kSavedRows = kHasTeacher<K> ? 6 : 4;

template <Kind K>
FCE_INLINE float* saved_row(const Problem& p, int row) {
  return kHasTeacher<K> && row >= 3 ? p.teacher_stats + (row - 3) * p.positions
                                    : p.stats + row * p.positions;
}

template <Kind K, class F>
struct Result {
  F saved[kSavedRows<K>];
  F values[kValues<K>];
};

// A row of only -inf has a sum of 0, and no distribution.
template <class F>
FCE_INLINE F log_of_sum(F sum) {
  return sum > 0.f ? Math<F>::log(sum) : splat<F>(kNaN);
}

// NaN unless both sides have a distribution.
template <class F>
FCE_INLINE F log_of_sum_ratio(F sum, F teacher_sum) {
  return log_of_sum(teacher_sum > 0.f ? sum / teacher_sum : F{});
}

// The statistics before any class is read. `read` gives the position's value in a saved row.
template <Kind K, class F, class Read>
FCE_INLINE Stats<F> initial_stats(const Problem& p, Read read) {
  Stats<F> s = no_stats<F>();
  if constexpr (K == Kind::kMixture) {
    s.max = read(saved_row<K>(p, 0));
    s.sums.at[kSavedSum] = read(saved_row<K>(p, 1));
    s.teacher_max = read(saved_row<K>(p, 3));
    s.sums.at[kSavedTeacherSum] = read(saved_row<K>(p, 4));
    s.log2_sum_ratio = kLog2e * log_of_sum_ratio(s.sums.at[kSavedSum], s.sums.at[kSavedTeacherSum]);
  }
  return s;
}

// Only rounding can make a divergence negative. NaN stays.
template <class F>
FCE_INLINE F not_negative(F x) {
  return x < 0.f ? F{} : x;
}

template <class F>
FCE_INLINE Result<Kind::kDivergence, F> divergence_result(const Problem& p, const Stats<F>& s) {
  const F teacher_sum = s.sums.at[kTeacherSum], difference = s.sums.at[kSumDifference];
  const F excess = difference / teacher_sum;
  const auto close = within(excess, 0.25f);
  // Then equal distributions save equal sums, to the bit.
  const F sum = close ? teacher_sum + difference : s.sums.at[kSum];
  const F log_ratio = close ? log1p_small(excess) : log_of_sum_ratio(sum, teacher_sum);
  const F kl = not_negative(p.gain * s.sums.at[kLogRatioSum] / teacher_sum + log_ratio);
  return {{s.max, sum, F{}, s.teacher_max, teacher_sum, kl}, {kl}};
}

template <class F>
FCE_INLINE Result<Kind::kMixture, F> mixture_result(const Problem& p, const Stats<F>& s) {
  const F sum = s.sums.at[kSavedSum];
  const F per_sum = s.log2_sum_ratio == s.log2_sum_ratio ? 1.f / sum : splat<F>(kNaN);
  const F student = not_negative(s.sums.at[kStudentKl] * per_sum);
  const F teacher = not_negative(s.sums.at[kTeacherKl] * per_sum);
  return {{s.max, sum, student, s.teacher_max, s.sums.at[kSavedTeacherSum], teacher},
          {p.one_minus_beta * student + p.beta * teacher}};
}

// From a whole row's sums.
template <Kind K, class F>
FCE_INLINE Result<K, F> cross_entropy_result(const Problem& p, F max, F sum, F mass, F gap) {
  const F log_sum = log_of_sum(sum), logsumexp = p.gain * max + log_sum;
  F loss = mass * log_sum + p.gain * gap;
  if (p.z_loss != 0.f) loss += p.z_loss * logsumexp * logsumexp;
  return {{max, sum, mass, gap}, {loss}};
}

// An ignored position leaves only zeros.
template <Kind K, class F>
FCE_INLINE Result<K, F> weighted(Result<K, F> result, const Label<F>& label) {
  FCE_UNROLL
  for (int row = 0; row < kSavedRows<K>; ++row) {
    result.saved[row] = label.kept != 0 ? result.saved[row] : F{};
  }
  result.values[0] = label.kept != 0 ? result.values[0] * label.sample_weight : F{};
  return result;
}

// `target_logit` is the raw logit in the label's column.
template <Kind K, class F>
FCE_INLINE Result<K, F> finalize(const Problem& p, const Stats<F>& s, const Label<F>& label,
                                 F target_logit) {
  if constexpr (K == Kind::kDivergence) {
    return weighted(divergence_result(p, s), label);
  } else if constexpr (K == Kind::kMixture) {
    return weighted(mixture_result(p, s), label);
  } else {
    F at_target[] = {target_logit};
    soft_cap<K>(p, at_target);
    F mass = label.target_mass(p), gap = label.column >= 0 ? mass * (s.max - at_target[0]) : F{};
    if (is_dense<K>(p)) {
      mass += s.sums.at[kMass];
      gap += s.sums.at[kGap];
    }
    const F sum = s.sums.at[kSum];
    const Result<K, F> result = cross_entropy_result<K>(p, s.max, sum, mass, gap);
    if constexpr (K == Kind::kToken) {
      const F log_sum = log_of_sum(sum), entropy_sum = s.sums.at[kEntropySum];
      return {{s.max, sum, entropy_sum, F{}},
              {label.kept != 0 ? -result.values[0] : F{}, log_sum + p.gain * entropy_sum / sum,
               p.gain * s.max + log_sum}};
    } else {
      return weighted(result, label);
    }
  }
}

// What the gradient of each class at one position needs.
template <class F>
struct Coefficients {
  Int<F> active;  // 0 where the gradient is zero whatever the logits hold
  Int<F> column;
  F max, teacher_max;
  F of_exp;          // multiplies e
  F of_target;       // is subtracted in `column`
  F of_soft_target;  // multiplies a (kGeneral) or e' (kDivergence)
  F of_log;          // multiplies e * d (kToken) or e * log(mixture / student) (kMixture)
  F log2_sum_ratio;  // kMixture
};

// The gradients of a position's values, and what divides them.
template <Kind K, class F>
struct Upstream {
  F at[kValues<K>];
  float denominator;
};

template <Kind K, class F>
FCE_INLINE Coefficients<F> gradient_coefficients(const Problem& p, const F (&saved)[kSavedRows<K>],
                                                 const Label<F>& label,
                                                 const Upstream<K, F>& upstream) {
  const F max = saved[0], sum = saved[1];
  F g = upstream.at[0] * p.scale;
  if (p.denominator) g = g / upstream.denominator;
  if constexpr (K != Kind::kToken) g *= label.sample_weight;
  if constexpr (K == Kind::kDivergence) {
    return {label.kept, label.column, max, saved[3], g / sum, F{}, g / saved[4], F{}, F{}};
  } else if constexpr (K == Kind::kMixture) {
    const F log_ratio = log_of_sum_ratio(sum, saved[4]);
    const float share = p.one_minus_beta == 0.f ? 1.f : p.one_minus_beta;
    const F of_log = log_ratio == log_ratio ? g * -share / sum : splat<F>(kNaN);
    return {label.kept, label.column, max,    saved[3],          of_log * saved[2],
            F{},        F{},          of_log, kLog2e * log_ratio};
  } else if constexpr (K == Kind::kToken) {
    const F of_target = label.kept != 0 ? -g * label.target_mass(p) : F{};
    const F of_log = upstream.at[1] * (-p.scale * p.gain) / sum;
    const Int<F> active = (label.kept != 0) | (upstream.at[1] != 0.f) | (upstream.at[2] != 0.f);
    const F of_exp = (of_target + upstream.at[2] * p.scale + of_log * saved[2]) / sum;
    return {active, label.column, max, F{}, of_exp, of_target, F{}, of_log, F{}};
  } else {
    F mass = saved[2];
    if (p.z_loss != 0.f) mass += 2.f * p.z_loss * (p.gain * max + log_of_sum(sum));
    return {label.kept, label.column, max, F{}, g * mass / sum, g * label.target_mass(p),
            g,          F{},          F{}};
  }
}

// The gradient before the index target's share and the soft cap's derivative.
template <Kind K, class F>
FCE_INLINE F dense_gradient(const Problem& p, const Coefficients<F>& c, const Element<F>& element) {
  const F d = element.u - c.max, teacher_d = element.soft_target - c.teacher_max;
  const F e = scaled_exp(p, d);
  F of_exp = c.of_exp;
  if constexpr (K == Kind::kToken) of_exp += c.of_log * (e > 0.f ? d : F{});
  if constexpr (K == Kind::kMixture) {
    const F log2_ratio = teacher_lead(p, d, teacher_d) * p.gain_log2e + c.log2_sum_ratio;
    // In reverse KL the mixture is the teacher.
    if (p.one_minus_beta == 0.f) of_exp += c.of_log * kLn2 * (e > 0.f ? log2_ratio : F{});
    else of_exp += c.of_log * Mixture<F>(p, log2_ratio).log_mixture.value();
  }
  F gradient = e * of_exp;
  if constexpr (K == Kind::kDivergence) gradient -= c.of_soft_target * teacher_exp(p, teacher_d);
  if constexpr (K == Kind::kGeneral) gradient -= c.of_soft_target * element.soft_target;
  return gradient;
}

template <class F>
FCE_INLINE F less_target(const Coefficients<F>& c, F gradient, Int<F> column) {
  return column == c.column ? gradient - c.of_target : gradient;
}

template <class F>
FCE_INLINE F through_cap(F gradient, const Element<F>& element) {
  return gradient * (1.f - element.u * element.u);
}

// The gradient by the raw logit. With MayBeTarget false the caller knows that `column` is not the
// target.
template <Kind K, bool MayBeTarget = true, class F>
FCE_INLINE F gradient_of(const Problem& p, const Coefficients<F>& c, const Element<F>& element,
                         Int<F> column) {
  F gradient = dense_gradient<K>(p, c, element);
  if constexpr (MayBeTarget && !kHasTeacher<K>) gradient = less_target(c, gradient, column);
  return is_capped<K>(p) ? through_cap(gradient, element) : gradient;
}

template <Kind K>
FCE_INLINE void write_result(const Problem& p, int64_t position, const Result<K, float>& result) {
  FCE_UNROLL
  for (int row = 0; row < kSavedRows<K>; ++row) saved_row<K>(p, row)[position] = result.saved[row];
  FCE_UNROLL
  for (int row = 0; row < kValues<K>; ++row) {
    if (p.values) p.values[row * p.positions + position] = result.values[row];
  }
}

FCE_INLINE bool gradient_is_written(const Problem& p) {
  return p.expected_upstream && *p.expected_upstream == *p.upstream;
}

FCE_INLINE void write_total(const Problem& p, const Totals<double>& totals) {
  if (p.mean_divisor) *p.mean_divisor = float(totals.weight);
  const double divisor = p.mean_divisor ? totals.weight : p.denominator ? *p.denominator : 1.;
  *p.total = float(totals.loss / divisor);
}

}  // namespace
}  // namespace fused_ce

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
  Int<F> column;  // of the index target; -1 if it is not among these columns
  F weight;       // this position's share of the mean's denominator
  F target_mass;  // the index target's share of a
};

FCE_INLINE bool is_bad_target(const Problem& p, int64_t target) {
  return target != p.ignore_index && uint64_t(target) >= uint64_t(p.total_classes);
}

// A target out of range reads nothing and makes the loss NaN.
FCE_INLINE Label<float> read_label(const Problem& p, int64_t position) {
  if (!p.target) return {1, -1, 1.f, 0.f};
  const int64_t target = p.target[position];
  if (target == p.ignore_index) return {0, -1, 0.f, 0.f};
  if (is_bad_target(p, target)) return {1, -1, kNaN, kNaN};
  const float weight = p.weight ? p.weight[target] : 1.f;
  const int64_t column = target - p.class_offset;
  if (uint64_t(column) >= uint64_t(p.classes)) return {1, -1, weight, 0.f};
  return {1, int(column), weight, p.confidence * weight};
}

// Token statistics cover ignored positions too.
template <Kind K>
constexpr bool kReadsIgnored = K == Kind::kToken;

// Only cross-entropy has a reduced loss whose gradient forward may write.
template <Kind K>
constexpr bool kIsCrossEntropy = K == Kind::kPlain || K == Kind::kGeneral;

template <Kind K>
constexpr int kValues = K == Kind::kToken ? 3 : 1;

// The rows of Problem::stats.
//   cross-entropy: max, sum, mass, gap (both with the index target's share)
//   kToken:        max, sum, entropy_sum, 0
//   kDivergence:   max, sum, teacher_max, teacher_sum
constexpr int kSavedRows = 4;

template <class F>
struct Result {
  F saved[kSavedRows];
  F values[3];
};

// A row of only -inf has a sum of 0, and no distribution.
template <class F>
FCE_INLINE F log_of_sum(F sum) {
  return sum > 0.f ? Math<F>::log(sum) : splat<F>(kNaN);
}

// `target_logit` is the raw logit in the label's column.
template <Kind K, class F>
FCE_INLINE Result<F> finalize(const Problem& p, const Stats<F>& s, const Label<F>& label,
                              F target_logit) {
  const F sum = s.sums.at[kSum];
  if constexpr (K == Kind::kDivergence) {
    const F teacher_sum = s.sums.at[kTeacherSum],
            relative_difference = s.sums.at[kSumDifference] / teacher_sum;
    const F log_ratio = within(relative_difference, 0.25f) ? log1p_small(relative_difference)
                                                           : log_of_sum(sum / teacher_sum);
    const F divergence = p.gain * s.sums.at[kLogRatioSum] / teacher_sum + log_ratio;
    return {{s.max, sum, s.teacher_max, teacher_sum}, {divergence < 0.f ? F{} : divergence}};
  } else {
    const auto kept = label.kept != 0;
    const F log_sum = log_of_sum(sum), logsumexp = p.gain * s.max + log_sum;
    F mass = label.target_mass;
    F gap = label.column >= 0 ? label.target_mass * (s.max - soft_cap<K>(p, target_logit)) : F{};
    if (is_dense<K>(p)) {
      mass += s.sums.at[kMass];
      gap += s.sums.at[kGap];
    }
    F loss = mass * log_sum + p.gain * gap;
    if (p.z_loss != 0.f) loss += p.z_loss * logsumexp * logsumexp;
    if constexpr (K == Kind::kToken) {
      const F entropy_sum = s.sums.at[kEntropySum];
      return {{s.max, sum, entropy_sum, F{}},
              {kept ? -loss : F{}, log_sum + p.gain * entropy_sum / sum, logsumexp}};
    } else {
      return {{kept ? s.max : F{}, kept ? sum : F{}, kept ? mass : F{}, kept ? gap : F{}},
              {kept ? loss : F{}}};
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
  F of_entropy;      // multiplies e * d (kToken)
};

template <Kind K, class F>
FCE_INLINE Coefficients<F> gradient_coefficients(const Problem& p, const F (&saved)[kSavedRows],
                                                 const Label<F>& label, const F (&upstream)[3]) {
  const F max = saved[0], sum = saved[1];
  F g = upstream[0] * p.scale;
  if (p.denominator) g = g / *p.denominator;
  if constexpr (K == Kind::kDivergence) {
    return {label.kept, label.column, max, saved[2], g / sum, F{}, g / saved[3], F{}};
  } else if constexpr (K == Kind::kToken) {
    const F of_target = label.kept != 0 ? -g * label.target_mass : F{};
    const F of_entropy = upstream[1] * (-p.scale * p.gain) / sum;
    const Int<F> active = (label.kept != 0) | (upstream[1] != 0.f) | (upstream[2] != 0.f);
    const F of_exp = (of_target + upstream[2] * p.scale + of_entropy * saved[2]) / sum;
    return {active, label.column, max, F{}, of_exp, of_target, F{}, of_entropy};
  } else {
    F mass = saved[2];
    if (p.z_loss != 0.f) mass += 2.f * p.z_loss * (p.gain * max + log_of_sum(sum));
    return {label.kept, label.column, max, F{}, g * mass / sum, g * label.target_mass, g, F{}};
  }
}

template <class F>
FCE_INLINE F with_target(const Coefficients<F>& s, F gradient, Int<F> column) {
  return column == s.column ? gradient - s.of_target : gradient;
}

// The gradient by the raw logit. With MayBeTarget false the caller knows that `column` is not the
// target.
template <Kind K, bool MayBeTarget = true, class F>
FCE_INLINE F gradient_of(const Problem& p, const Coefficients<F>& s, const Element<F>& element,
                         Int<F> column) {
  const F d = element.u - s.max, e = scaled_exp(p, d);
  F gradient = e * (K == Kind::kToken ? s.of_exp + s.of_entropy * (e > 0.f ? d : F{}) : s.of_exp);
  if constexpr (K == Kind::kDivergence) {
    return gradient - s.of_soft_target * scaled_exp(p, element.soft_target - s.teacher_max);
  }
  if constexpr (K == Kind::kGeneral) gradient -= s.of_soft_target * element.soft_target;
  if constexpr (MayBeTarget) gradient = with_target(s, gradient, column);
  return is_capped<K>(p) ? gradient * (1.f - element.u * element.u) : gradient;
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

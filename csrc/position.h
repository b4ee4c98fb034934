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
  F hit;          // the index target's share of a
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
  return {1, int(column), weight, p.keep * weight};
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
//   kToken:        max, sum, depth, 0
//   kDivergence:   max, sum, other_max, other_sum
constexpr int kSavedRows = 4;

template <class F>
struct Outcome {
  F saved[kSavedRows];
  F values[3];
};

// A row of only -inf has a sum of 0, and no distribution.
template <class F>
FCE_INLINE F log_of_sum(F sum) {
  return sum > 0.f ? Math<F>::log(sum) : splat<F>(kNaN);
}

// `picked` is the raw logit in the label's column.
template <Kind K, class F>
FCE_INLINE Outcome<F> conclude(const Problem& p, const Stats<F>& s, const Label<F>& label,
                               F picked) {
  const F sum = s.sums.at[kSum];
  if constexpr (K == Kind::kDivergence) {
    const F other_sum = s.sums.at[kOtherSum], excess = s.sums.at[kExcess] / other_sum;
    const F log_ratio = within(excess, 0.25f) ? log1p_small(excess) : log_of_sum(sum / other_sum);
    const F divergence = p.gain * s.sums.at[kCross] / other_sum + log_ratio;
    return {{s.max, sum, s.other_max, other_sum}, {divergence < 0.f ? F{} : divergence}};
  } else {
    const auto kept = label.kept != 0;
    const F log_sum = log_of_sum(sum), logsumexp = p.gain * s.max + log_sum;
    F mass = label.hit;
    F gap = label.column >= 0 ? label.hit * (s.max - squash<K>(p, picked)) : F{};
    if (is_dense<K>(p)) {
      mass += s.sums.at[kMass];
      gap += s.sums.at[kGap];
    }
    F loss = mass * log_sum + p.gain * gap;
    if (p.z_loss != 0.f) loss += p.z_loss * logsumexp * logsumexp;
    if constexpr (K == Kind::kToken) {
      const F depth = s.sums.at[kDepth];
      return {{s.max, sum, depth, F{}},
              {kept ? -loss : F{}, log_sum + p.gain * depth / sum, logsumexp}};
    } else {
      return {{kept ? s.max : F{}, kept ? sum : F{}, kept ? mass : F{}, kept ? gap : F{}},
              {kept ? loss : F{}}};
    }
  }
}

// What the gradient of each class at one position needs.
template <class F>
struct Slope {
  Int<F> active;  // 0 where the gradient is zero whatever the logits hold
  Int<F> column;
  F max, other_max;
  F soft;   // multiplies e
  F hit;    // is subtracted in `column`
  F other;  // multiplies a (kGeneral), e * d (kToken) or e' (kDivergence)
};

template <Kind K, class F>
FCE_INLINE Slope<F> make_slope(const Problem& p, const F (&saved)[kSavedRows],
                               const Label<F>& label, const F (&upstream)[3]) {
  const F max = saved[0], sum = saved[1];
  F g = upstream[0] * p.scale;
  if (p.denominator) g = g / *p.denominator;
  if constexpr (K == Kind::kDivergence) {
    return {label.kept, label.column, max, saved[2], g / sum, F{}, g / saved[3]};
  } else if constexpr (K == Kind::kToken) {
    const F pull = label.kept != 0 ? -g * label.hit : F{};
    const F tilt = upstream[1] * (-p.scale * p.gain) / sum;
    const Int<F> active = (label.kept != 0) | (upstream[1] != 0.f) | (upstream[2] != 0.f);
    const F soft = (pull + upstream[2] * p.scale + tilt * saved[2]) / sum;
    return {active, label.column, max, F{}, soft, pull, tilt};
  } else {
    F mass = saved[2];
    if (p.z_loss != 0.f) mass += 2.f * p.z_loss * (p.gain * max + log_of_sum(sum));
    return {label.kept, label.column, max, F{}, g * mass / sum, g * label.hit, g};
  }
}

template <class F>
FCE_INLINE F with_hit(const Slope<F>& s, F gradient, Int<F> column) {
  return column == s.column ? gradient - s.hit : gradient;
}

// The gradient by the raw logit. With Hit false the caller knows that `column` is not the target.
template <Kind K, bool Hit = true, class F>
FCE_INLINE F gradient_of(const Problem& p, const Slope<F>& s, const Element<F>& element,
                         Int<F> column) {
  const F d = element.u - s.max, e = decay(p, d);
  F gradient = e * (K == Kind::kToken ? s.soft + s.other * (e > 0.f ? d : F{}) : s.soft);
  if constexpr (K == Kind::kDivergence) {
    return gradient - s.other * decay(p, element.other - s.other_max);
  }
  if constexpr (K == Kind::kGeneral) gradient -= s.other * element.other;
  if constexpr (Hit) gradient = with_hit(s, gradient, column);
  return is_capped<K>(p) ? gradient * (1.f - element.u * element.u) : gradient;
}

FCE_INLINE bool guessed_right(const Problem& p) { return p.guess && *p.guess == *p.upstream; }

FCE_INLINE void write_total(const Problem& p, const Totals<double>& totals) {
  if (p.kept_weight) *p.kept_weight = float(totals.weight);
  const double divisor = p.kept_weight ? totals.weight : p.denominator ? *p.denominator : 1.;
  *p.total = float(totals.loss / divisor);
}

}  // namespace
}  // namespace fused_ce

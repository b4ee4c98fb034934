// From one position's statistics to its loss and its gradient. docs/mathematics.md derives both.
#pragma once

#include "statistics.h"

namespace fused_ce {
namespace {

FCE_INLINE float read_number(const Numbers& from, int64_t index) {
  return with_dtype(from.dtype, [&](auto element) FCE_LAMBDA {
    return widen(static_cast<const decltype(element)*>(from.data)[index]);
  });
}

FCE_INLINE void write_number(const Numbers& to, int64_t index, float value) {
  with_dtype(to.dtype, [&](auto element) FCE_LAMBDA {
    static_cast<decltype(element)*>(to.data)[index] = narrow<decltype(element)>(value);
  });
}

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

// The loops leave this column out of the sums of e. -1 if there is no index target among these
// columns.
template <Kind K>
FCE_INLINE int target_column(const Problem& p, int64_t target) {
  if (kHasTeacher<K> || !p.target || target == p.ignore_index) return -1;
  const uint64_t column = uint64_t(target) - uint64_t(p.class_offset);
  return column < uint64_t(p.classes) ? int(column) : -1;
}

// A target out of range reads nothing and makes the loss NaN. A divergence's is only a mask.
template <Kind K>
FCE_INLINE Label<float> make_label(const Problem& p, int64_t target, float sample_weight) {
  if (target == p.ignore_index) return {0, -1, 0.f, 0.f};
  if (kHasTeacher<K> || !p.target) return {1, -1, 1.f, sample_weight};
  if (is_bad_target(p, target)) return {1, -1, kNaN, sample_weight};
  return {1, target_column<K>(p, target), p.weight ? p.weight[target] : 1.f, sample_weight};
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

// The rows of token statistics' values, and of their upstream gradient. Other losses have one.
enum ValueRow { kLossRow = 0, kLogProbRow = 0, kEntropyRow = 1, kLogsumexpRow = 2 };

// The saved statistics, by row.
//   cross-entropy: max, excess, mass, gap (both with the index target's share)
//   kToken:        max, excess, entropy sum, 0
//   divergences:   max, sum and KL from the mixture, of the student and then of the teacher
// The excess is the sum less the maximum's own term, which is 1.
enum SavedRow {
  kMaxRow = 0,
  kExcessRow = 1,
  kMassRow = 2,
  kGapRow = 3,
  kEntropySumRow = 2,
  kSumRow = 1,
  kFromMixtureRow = 2,
  kTeacherMaxRow = 3,
  kTeacherSumRow = 4
};

template <Kind K>
constexpr int kSavedRows = kHasTeacher<K> ? 6 : 4;

template <Kind K>
FCE_INLINE float* saved_row(const Problem& p, int row) {
  const bool teachers = kHasTeacher<K> && row >= kTeacherMaxRow;
  return teachers ? p.teacher_stats + (row - kTeacherMaxRow) * p.positions
                  : p.stats + row * p.positions;
}

template <Kind K, class F>
struct Result {
  F saved[kSavedRows<K>];
  F values[kValues<K>];
};

// A row of only -inf has a sum of 0, and no distribution.
template <class F>
FCE_INLINE F log_of_sum(F excess) {
  return excess > -1.f ? log_of(Ratio<F>{1.f + excess, excess}).value() : splat<F>(kNaN);
}

// NaN unless both sides have a distribution.
template <class F>
FCE_INLINE F log_of_sum_ratio(F sum, F teacher_sum) {
  const F ratio = teacher_sum > 0.f ? sum / teacher_sum : F{};
  return ratio > 0.f ? log_of(Ratio<F>{ratio, ratio - 1.f}).value() : splat<F>(kNaN);
}

// The statistics before any class is read. `read` gives the position's value in a saved row.
template <Kind K, class F, class Read>
FCE_INLINE Stats<F> initial_stats(const Problem& p, Read read) {
  Stats<F> s = no_stats<F>();
  if constexpr (K == Kind::kMixture) {
    s.max = read(saved_row<K>(p, kMaxRow));
    s.sums.at[kSavedSum] = read(saved_row<K>(p, kSumRow));
    s.teacher_max = read(saved_row<K>(p, kTeacherMaxRow));
    s.sums.at[kSavedTeacherSum] = read(saved_row<K>(p, kTeacherSumRow));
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
FCE_INLINE Result<K, F> cross_entropy_result(const Problem& p, F max, F excess, F mass, F gap) {
  const F log_sum = log_of_sum(excess), logsumexp = p.gain * max + log_sum;
  F loss = mass * log_sum + p.gain * gap;
  if (p.z_loss != 0.f) loss += p.z_loss * logsumexp * logsumexp;
  return {{max, excess, mass, gap}, {loss}};
}

// An ignored position leaves only zeros.
template <Kind K, class F>
FCE_INLINE Result<K, F> weighted(Result<K, F> result, const Label<F>& label) {
  FCE_UNROLL
  for (int row = 0; row < kSavedRows<K>; ++row) {
    result.saved[row] = label.kept != 0 ? result.saved[row] : F{};
  }
  result.values[kLossRow] = label.kept != 0 ? result.values[kLossRow] * label.sample_weight : F{};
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
    // Put the omitted target back. At the maximum its term is exactly 1, so the excess is just the
    // other classes' sum, with all its digits.
    const F u = label.column >= 0 ? at_target[0] : splat<F>(-kInfinity);
    const Sums<F> own = terms<K>(p, s, Element<F>{target_logit, u, F{}});
    const F excess = s.sums.at[kSum] + (own.at[kSum] - 1.f);

    F mass = label.target_mass(p), gap = label.column >= 0 ? mass * (s.max - at_target[0]) : F{};
    if (is_dense<K>(p)) {
      mass += s.sums.at[kMass];
      gap += s.sums.at[kGap];
    }
    const Result<K, F> result = cross_entropy_result<K>(p, s.max, excess, mass, gap);
    if constexpr (K == Kind::kToken) {
      const F log_sum = log_of_sum(excess);
      const F entropy_sum = s.sums.at[kEntropySum] + own.at[kEntropySum];
      return {{s.max, excess, entropy_sum, F{}},
              {label.kept != 0 ? -result.values[kLossRow] : F{},
               log_sum + p.gain * entropy_sum / (1.f + excess), p.gain * s.max + log_sum}};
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
  F of_exp;                    // multiplies e
  F of_target, of_target_low;  // are subtracted in `column`, in turn
  F of_soft_target;            // multiplies a (kGeneral) or e' (kDivergence)
  F of_log;                    // multiplies e * d (kToken) or e * log(mixture / student) (kMixture)
  F log2_sum_ratio;            // kMixture
  F nearly_all;                // kMixture: an e above this is the whole sum, but for rounding
};

// For a gradient of (own + others) * softmax - own * onehot. At a confident target, of_exp and
// `own` nearly cancel. So where they are close, `own` is split in two: of_exp itself, which cancels
// exactly, and their difference, which the excess gives with all its digits.
template <class F>
FCE_INLINE void set_softmax_and_target(Coefficients<F>& c, F own, F others, F excess) {
  const F per_sum = 1.f / (1.f + excess), difference = (own * excess - others) * per_sum;
  c.of_exp = (own + others) * per_sum;
  const auto close = Math<F>::abs(difference) < 0.5f * Math<F>::abs(own);
  c.of_target = close ? c.of_exp : own;
  c.of_target_low = close ? difference : F{};
}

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
  F g = upstream.at[kLossRow] * p.scale / upstream.denominator;
  // If every sample weight is 0, so is the mean's divisor, and g is infinite.
  if constexpr (K != Kind::kToken) g = label.sample_weight != 0.f ? g * label.sample_weight : F{};
  const F zero = splat<F>(-0.f);  // see no_sums
  Coefficients<F> c = {label.kept, label.column, saved[kMaxRow], zero, zero, zero,
                       zero,       zero,         zero,           zero, zero};
  if constexpr (kHasTeacher<K>) c.teacher_max = saved[kTeacherMaxRow];
  if constexpr (K == Kind::kDivergence) {
    c.of_exp = g / saved[kSumRow];
    c.of_soft_target = g / saved[kTeacherSumRow];
  } else if constexpr (K == Kind::kMixture) {
    const F log_ratio = log_of_sum_ratio(saved[kSumRow], saved[kTeacherSumRow]);
    const float share = p.one_minus_beta == 0.f ? 1.f : p.one_minus_beta;
    c.of_log = log_ratio == log_ratio ? g * -share / saved[kSumRow] : splat<F>(kNaN);
    c.of_exp = c.of_log * saved[kFromMixtureRow];
    c.log2_sum_ratio = kLog2e * log_ratio;
    c.nearly_all = saved[kSumRow] * 0.9999998f;
  } else if constexpr (K == Kind::kToken) {
    const F of_entropy = upstream.at[kEntropyRow], of_logsumexp = upstream.at[kLogsumexpRow];
    c.active = (label.kept != 0) | (of_entropy != 0.f) | (of_logsumexp != 0.f);
    c.of_log = of_entropy * (-p.scale * p.gain) / (1.f + saved[kExcessRow]);
    const F own = label.kept != 0 ? -g * label.target_mass(p) : F{};
    const F others = of_logsumexp * p.scale + c.of_log * saved[kEntropySumRow];
    set_softmax_and_target(c, own, others, saved[kExcessRow]);
  } else {
    const F own = label.target_mass(p), excess = saved[kExcessRow];
    F others = saved[kMassRow] - own;
    if (p.z_loss != 0.f) others += 2.f * p.z_loss * (p.gain * c.max + log_of_sum(excess));
    set_softmax_and_target(c, g * own, g * others, excess);
    c.of_soft_target = g;
  }
  return c;
}

// The gradient before the index target's share and the soft cap's derivative.
template <Kind K, class F>
FCE_INLINE F dense_gradient(const Problem& p, const Coefficients<F>& c, const Element<F>& element) {
  const F d = element.u - c.max, teacher_d = element.soft_target - c.teacher_max;
  const F e = scaled_exp(p, d);
  F of_exp = c.of_exp;
  if constexpr (K == Kind::kToken) of_exp += c.of_log * FCE_SELECT(e > 0.f, d, F{});
  if constexpr (K == Kind::kMixture) {
    const F log2_ratio = teacher_lead(p, d, teacher_d) * p.gain_log2e + c.log2_sum_ratio;
    if (p.one_minus_beta == 0.f) {  // in reverse KL the mixture is the teacher
      of_exp += c.of_log * kLn2 * FCE_SELECT(e > 0.f, log2_ratio, F{});
      // A certain class's log-ratio is the divergence, however large: only their rounding is left.
      of_exp = FCE_SELECT(e > c.nearly_all, 0.f * of_exp, of_exp);
    } else {
      of_exp += c.of_log * Mixture<F>(p, log2_ratio).log_mixture.value();
    }
  }
  F gradient = e * of_exp;
  if constexpr (K == Kind::kDivergence) gradient -= c.of_soft_target * teacher_exp(p, teacher_d);
  if constexpr (K == Kind::kGeneral) gradient -= c.of_soft_target * element.soft_target;
  return gradient;
}

template <class F>
FCE_INLINE F less_target(const Coefficients<F>& c, F gradient, Int<F> column) {
  return column == c.column ? gradient - c.of_target - c.of_target_low : gradient;
}

template <class F>
FCE_INLINE F through_cap(F gradient, F u) {
  return gradient * (1.f - u * u);
}

// From dense_gradient's to the gradient by the raw logit. With MayBeTarget false the caller knows
// that `column` is not the target.
template <Kind K, bool MayBeTarget = true, class F>
FCE_INLINE F finish_gradient(const Problem& p, const Coefficients<F>& c, F u, F gradient,
                             Int<F> column) {
  if constexpr (MayBeTarget && !kHasTeacher<K>) gradient = less_target(c, gradient, column);
  return is_capped<K>(p) ? through_cap(gradient, u) : gradient;
}

template <Kind K, bool MayBeTarget = true, class F>
FCE_INLINE F gradient_of(const Problem& p, const Coefficients<F>& c, const Element<F>& element,
                         Int<F> column) {
  return finish_gradient<K, MayBeTarget>(p, c, element.u, dense_gradient<K>(p, c, element), column);
}

template <Kind K>
FCE_INLINE void write_result(const Problem& p, int64_t position, const Result<K, float>& result) {
  FCE_UNROLL
  for (int row = 0; row < kSavedRows<K>; ++row) saved_row<K>(p, row)[position] = result.saved[row];
  FCE_UNROLL
  for (int row = 0; row < kValues<K>; ++row) {
    if (p.values.data) write_number(p.values, row * p.positions + position, result.values[row]);
  }
}

FCE_INLINE float read_upstream(const Problem& p, int64_t index) {
  const float value = p.upstream.data ? read_number(p.upstream, index) : p.host_upstream;
  if (!p.saved_guess.data) return value;
  return with_dtype(p.saved_guess.dtype, [&](auto element) FCE_LAMBDA {
    return widen(narrow<decltype(element)>(value));
  });
}

// The start of backward. Returns whether two-pass mode has written the gradient already.
FCE_INLINE bool guess_was_right(const Problem& p, bool is_first_thread) {
  if (!p.expected_upstream.data && !p.seen_upstream.data) return false;
  const float upstream = read_number(p.upstream, 0);
  if (p.seen_upstream.data && is_first_thread) write_number(p.seen_upstream, 0, upstream);
  return p.expected_upstream.data && read_number(p.expected_upstream, 0) == upstream;
}

// A position's share of the mean's divisor, for a gradient that cannot wait for the total.
FCE_INLINE float share_of(const Problem& p, int64_t target, int64_t position) {
  return make_label<Kind::kPlain>(p, target, read_sample_weight(p, position)).share();
}

FCE_INLINE void write_total(const Problem& p, const Totals<double>& totals) {
  if (p.mean_divisor) *p.mean_divisor = float(totals.weight);
  if (p.saved_guess.data) write_number(p.saved_guess, 0, read_upstream(p, 0));
  const double divisor = p.mean_divisor ? totals.weight : p.denominator ? *p.denominator : 1.;
  write_number(p.total, 0, float(totals.loss / divisor));
}

}  // namespace
}  // namespace fused_ce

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
  kSum = 0,       // sum of e
  kMass = 1,      // kGeneral: sum of a, the target's weighted probabilities
  kGap = 2,       // kGeneral: sum of -a * d
  kDepth = 1,     // kToken: sum of -e * d
  kOtherSum = 1,  // kDivergence: sum of e'
  kCross = 2,     // kDivergence: sum of e' * (d' - d)
  kExcess = 3,    // kDivergence: sum of e - e', kept apart because it cancels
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
  F max, other_max;
  Sums<F> sums;
  F peak;        // kToken: the largest raw logit, since a soft cap can round two to one value
  Int<F> index;  // kToken: the first column that holds it
};

// One class at one position.
template <class F>
struct Element {
  F x, u;
  F other;  // kGeneral: a, without the index target's share. kDivergence: the teacher's logit.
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
  return (K == Kind::kGeneral || K == Kind::kToken) && p.squeeze != 0.f;
}

template <Kind K>
FCE_INLINE bool has_other(const Problem& p) {
  return K == Kind::kDivergence || (K == Kind::kGeneral && p.other.data);
}

// Whether every class has a share of the target.
template <Kind K>
FCE_INLINE bool is_dense(const Problem& p) {
  return K == Kind::kGeneral && (p.other.data != nullptr || p.spread != 0.f);
}

template <Kind K, class F>
FCE_INLINE F squash(const Problem& p, F x) {
  return is_capped<K>(p) ? Math<F>::tanh(x * p.squeeze) : x;
}

// Builds N elements. `read_other` and `read_weight` fill an F[N], and run only when needed.
template <Kind K, class F, int N, class ReadOther, class ReadWeight>
FCE_INLINE void make_elements(const Problem& p, const F (&x)[N], ReadOther read_other,
                              ReadWeight read_weight, Element<F> (&out)[N]) {
  F other[N] = {};
  if (has_other<K>(p)) read_other(other);
  if (is_dense<K>(p)) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) other[i] = p.keep * other[i] + p.spread;
    if (p.weight) {
      F weight[N];
      read_weight(weight);
      FCE_UNROLL
      for (int i = 0; i < N; ++i) other[i] *= weight[i];
    }
  }
  FCE_UNROLL
  for (int i = 0; i < N; ++i) out[i] = {x[i], x[i], other[i]};
  if (is_capped<K>(p)) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) out[i].u = squash<K>(p, x[i]);
  }
}

template <class F>
FCE_INLINE F decay(const Problem& p, F d) {
  return Math<F>::exp2(d * p.rate);
}

// The same sums against maxima that are higher by -d and -other_d.
template <Kind K, class F>
FCE_INLINE Sums<F> shift(const Problem& p, const Sums<F>& s, F d, F other_d, F e) {
  Sums<F> out = s;
  out.at[kSum] = e * s.at[kSum];
  if constexpr (K == Kind::kGeneral) {
    out.at[kGap] = s.at[kGap] - s.at[kMass] * d;
  } else if constexpr (K == Kind::kToken) {
    out.at[kDepth] = e > 0.f ? e * (s.at[kDepth] - s.at[kSum] * d) : F{};
  } else if constexpr (K == Kind::kDivergence) {
    const F other_e = decay(p, other_d), delta = other_d - d, log_ratio = delta * -p.gain;
    out.at[kOtherSum] = other_e * s.at[kOtherSum];
    out.at[kCross] =
        out.at[kOtherSum] > 0.f ? other_e * (s.at[kCross] + s.at[kOtherSum] * delta) : F{};
    out.at[kExcess] = within(log_ratio, 0.25f)
                          ? other_e * (s.at[kExcess] + s.at[kSum] * expm1_small(log_ratio))
                          : out.at[kSum] - out.at[kOtherSum];
  }
  return out;
}

// An element is a set of one class whose maximum is itself. Adding -0 compiles to nothing.
template <Kind K, class F>
FCE_INLINE Sums<F> terms(const Problem& p, const Stats<F>& s, const Element<F>& element) {
  const F one = splat<F>(1.f), zero = splat<F>(-0.f), d = element.u - s.max;
  const F second = K == Kind::kGeneral ? element.other : K == Kind::kToken ? zero : one;
  return shift<K>(p, Sums<F>{{one, second, zero, zero}}, d, element.other - s.other_max,
                  decay(p, d));
}

template <Kind K, class F>
FCE_INLINE void add(Sums<F>& sums, const Sums<F>& more) {
  FCE_UNROLL
  for (int i = 0; i < kSlots<K>; ++i) sums.at[i] += more.at[i];
}

// Moves `s` to maxima that are at least its own, and returns the factor applied to its sum.
template <Kind K, class F>
FCE_INLINE F rebase(const Problem& p, Stats<F>& s, F max, F other_max) {
  // An overflow to -inf here would turn a mass of 0 into NaN.
  const F d = K == Kind::kGeneral ? Math<F>::max(s.max - max, splat<F>(kLowest)) : s.max - max;
  const F e = decay(p, d);
  s.sums = shift<K>(p, s.sums, d, s.other_max - other_max, e);
  s.max = max;
  s.other_max = other_max;
  return e;
}

// Columns must come in rising order. NaN counts as the largest, as in torch.argmax.
template <class F>
FCE_INLINE void track_peak(Stats<F>& s, F x, Int<F> column) {
  const F key = x == x ? x : splat<F>(kInfinity);
  s.index = key > s.peak ? column : s.index;
  s.peak = Math<F>::max(s.peak, key);
}

template <class F>
FCE_INLINE void merge_peak(Stats<F>& s, F peak, Int<F> index) {
  s.index = ((peak > s.peak) | ((peak == s.peak) & (index < s.index))) ? index : s.index;
  s.peak = Math<F>::max(s.peak, peak);
}

// Statistics under construction. The sums are compensated (Kahan): behind a confident prediction,
// thousands of terms are each too small to change the sum, yet together they are the whole loss.
template <Kind K, class F>
struct Running {
  Stats<F> stats = no_stats<F>();
  Sums<F> lost = no_sums<F>();

  FCE_INLINE void raise(const Problem& p, F max, F other_max) {
    if constexpr (K == Kind::kDivergence) {
      lost.at[kOtherSum] *= decay(p, stats.other_max - other_max);
    }
    const F e = rebase<K>(p, stats, max, other_max);
    lost.at[kSum] *= e;
    if constexpr (K == Kind::kToken) lost.at[kDepth] *= e;
  }

  FCE_INLINE void accumulate(const Sums<F>& more) {
    FCE_UNROLL
    for (int i = 0; i < kSlots<K>; ++i) {
      const F before = stats.sums.at[i];
      // The last two slots may be infinite, where compensation would give NaN.
      if (i < 2) {
        const F term = more.at[i] + lost.at[i];
        stats.sums.at[i] = before + term;
        lost.at[i] = term - (stats.sums.at[i] - before);
      } else {
        stats.sums.at[i] = before + more.at[i];
      }
    }
  }

  // Takes in the first `count` elements, which lie in adjacent columns.
  template <int N>
  FCE_INLINE void absorb(const Problem& p, const Element<F> (&elements)[N], int column,
                         int count = N) {
    F max = stats.max, other_max = stats.other_max;
    FCE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i >= count) break;
      max = Math<F>::max(max, elements[i].u);
      if constexpr (K == Kind::kDivergence) other_max = Math<F>::max(other_max, elements[i].other);
      if constexpr (K == Kind::kToken) track_peak(stats, elements[i].x, Int<F>{} + (column + i));
    }
    raise(p, max, other_max);
    Sums<F> tile = terms<K>(p, stats, elements[0]);
    FCE_UNROLL
    for (int i = 1; i < N; ++i) {
      if (i >= count) break;
      add<K>(tile, terms<K>(p, stats, elements[i]));
    }
    accumulate(tile);
  }

  FCE_INLINE void merge(const Problem& p, Stats<F> part) {
    raise(p, Math<F>::max(stats.max, part.max), Math<F>::max(stats.other_max, part.other_max));
    rebase<K>(p, part, stats.max, stats.other_max);
    accumulate(part.sums);
    if constexpr (K == Kind::kToken) merge_peak(stats, part.peak, part.index);
  }
};

}  // namespace
}  // namespace fused_ce

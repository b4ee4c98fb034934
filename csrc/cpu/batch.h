// The per-position work around the loops over classes, with one position in each lane.
#pragma once

#include "cpu/kernels.h"
#include "cpu/math.h"
#include "position.h"

namespace fused_ce::cpu {
namespace {

constexpr int kMaxGroups = kMaxBatch / kLanes;

FCE_INLINE int at_most(int a, int b) { return a < b ? a : b; }

// Calls f(group, offset, count) for each vector of `total` items. Only the last has a variable
// count.
template <class F>
FCE_INLINE void for_each_vector(int total, F f) {
  int group = 0;
  for (; (group + 1) * kLanes <= total; ++group) f(group, group * kLanes, kLanes);
  if (group * kLanes < total) f(group, group * kLanes, total % kLanes);
}

// The vectors of a Wide hold more classes of the same positions, so they share these two.
template <class F>
FCE_INLINE Stats<F> maxima_of(const Stats<Vec>& s) {
  return {s.max, s.teacher_max, no_sums<F>(), F{}, IntVec{}, s.log2_sum_ratio};
}

template <class F>
FCE_INLINE Coefficients<F> widened(const Coefficients<Vec>& c) {
  return {c.active,        c.column,         c.max,    c.teacher_max,    c.of_exp,    c.of_target,
          c.of_target_low, c.of_soft_target, c.of_log, c.log2_sum_ratio, c.nearly_all};
}

template <class F>
FCE_INLINE Sums<Vec> folded(const Sums<F>& sums) {
  const auto& [a, b, c, d] = sums.at;
  return {{fold(a, plus), fold(b, plus), fold(c, plus), fold(d, plus)}};
}

// Reads lane `i % kLanes` of a field, or sets it, without a trip through a register.
template <class S, class V>
FCE_INLINE S& lane(V& vector, int i) {
  return reinterpret_cast<S*>(&vector)[unsigned(i) % kLanes];
}

FCE_INLINE Vec load_numbers(const Numbers& from, int64_t offset, int count) {
  return with_dtype(from.dtype, [&]<class T>(T) FCE_LAMBDA {
    return load(static_cast<const T*>(from.data) + offset, count);
  });
}

FCE_INLINE void store_numbers(const Numbers& to, int64_t offset, Vec values, int count) {
  with_dtype(to.dtype, [&]<class T>(T)
                           FCE_LAMBDA { store(static_cast<T*>(to.data) + offset, values, count); });
}

FCE_INLINE Vec load_soft_target(const Problem& p, int64_t offset, int count) {
  return load_numbers({p.soft_target.data, p.soft_target.dtype}, offset, count);
}

// The fast path of read_label, for a whole vector of positions. It takes only unweighted targets
// that are ignored or among these columns, and returns whether they were.
template <Kind K>
FCE_INLINE bool read_plain_labels(const Problem& p, int64_t first, Label<Vec>& out) {
  if (kHasTeacher<K> || !p.target || p.weight || p.sample_weight) return false;
  using Targets = uint64_t __attribute__((vector_size(8 * kLanes)));
  Targets targets;
  std::memcpy(&targets, p.target + first, sizeof targets);
  // By halves, since only AVX-512 compares 64-bit lanes well.
  const auto words = [&](int64_t from, int shift) FCE_LAMBDA {
    return __builtin_convertvector((targets - uint64_t(from)) >> shift, Bits);
  };
  const Bits column = words(p.class_offset, 0);
  const IntVec here = (words(p.class_offset, 32) == 0) & (column < uint32_t(p.classes));
  const IntVec kept = (words(p.ignore_index, 0) | words(p.ignore_index, 32)) != 0;
  const Vec one = kept ? splat<Vec>(1.f) : Vec{};
  out = {kept, kept ? IntVec(column) : IntVec{} - 1, one, one};
  return !any_greater(here ? Vec{} : one, Vec{});
}

template <Kind K, class T>
struct Positions {
  const Problem& p;
  const Batch batch;
  const Place place;
  Label<Vec> labels[kMaxGroups];

  FCE_INLINE Positions(const Problem& shared, Batch batch)
      : p(shared), batch(batch), place(shared, batch.first) {
    const Problem p = shared;  // which no store can change, as in kernels.cpp
    labels[(batch.count - 1) / kLanes] = {IntVec{}, IntVec{} - 1, Vec{}, Vec{}};
    int i = 0;
    while (i + kLanes <= batch.count &&
           read_plain_labels<K>(p, batch.first + i, labels[i / kLanes])) {
      i += kLanes;
    }
    for (; i < batch.count; ++i) {
      const Label<float> label = read_label<K>(p, batch.first + i);
      Label<Vec>& group = labels[unsigned(i) / kLanes];
      lane<int>(group.kept, i) = label.kept;
      lane<int>(group.column, i) = label.column;
      lane<float>(group.weight, i) = label.weight;
      lane<float>(group.sample_weight, i) = label.sample_weight;
    }
  }

  FCE_INLINE bool is_read(int i) {
    return kReadsIgnored<K> || lane<int>(labels[unsigned(i) / kLanes].kept, i);
  }

  FCE_INLINE int column(int i) { return lane<int>(labels[unsigned(i) / kLanes].column, i); }

  // Writes the saved statistics and the values.
  Totals<double> finalize_all(const OnlineSoftmax<K, Vec>* online) {
    const Problem p = this->p;
    const int groups = (batch.count + kLanes - 1) / kLanes;
    Vec target_logit[kMaxGroups];
    target_logit[groups - 1] = Vec{};
    const T* logits = place.in<T>(p.logits);
    for (int i = 0; i < batch.count; ++i, logits += p.logits.inner_stride) {
      lane<float>(target_logit[unsigned(i) / kLanes], i) =
          column(i) >= 0 ? widen(logits[column(i) * p.logits.class_stride]) : 0.f;
    }
    Totals<Vec> totals = {};
    for (int g = 0; g < groups; ++g) {
      const int count = at_most(kLanes, batch.count - g * kLanes);
      const int64_t first = batch.first + g * kLanes;
      const Result<K, Vec> result = finalize<K>(p, online[g].stats, labels[g], target_logit[g]);
      for (int row = 0; row < kSavedRows<K>; ++row) {
        store(saved_row<K>(p, row) + first, result.saved[row], count);
      }
      for (int row = 0; p.values.data && row < kValues<K>; ++row) {
        store_numbers(p.values, row * p.positions + first, result.values[row], count);
      }
      for (int i = 0; K == Kind::kToken && i < count; ++i) {
        p.prediction[first + i] = online[g].stats.argmax[i];
      }
      totals.loss += result.values[kLossRow];
      totals.weight += labels[g].share();
    }
    return {sum_of_lanes(totals.loss), sum_of_lanes(totals.weight)};
  }

  void make_coefficients(Coefficients<Vec>* groups) {
    const float one_upstream = read_upstream(p, 0);
    for (int g = 0; g * kLanes < batch.count; ++g) {
      const int count = at_most(kLanes, batch.count - g * kLanes);
      const int64_t first = batch.first + g * kLanes;
      Vec saved[kSavedRows<K>];
      Upstream<K, Vec> upstream;
      upstream.denominator = p.denominator ? *p.denominator : 1.f;
      for (int row = 0; row < kSavedRows<K>; ++row) {
        saved[row] = load(saved_row<K>(p, row) + first, count);
      }
      for (int row = 0; row < kValues<K>; ++row) {
        upstream.at[row] = p.upstream_stride
                               ? load_numbers(p.upstream, row * p.positions + first, count)
                               : splat<Vec>(one_upstream);
      }
      groups[g] = gradient_coefficients<K>(p, saved, labels[g], upstream);
    }
  }
};

}  // namespace
}  // namespace fused_ce::cpu

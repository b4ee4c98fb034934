// The statistics of rows of a few vectors. Alone, such a row would spend its time waiting for two
// reductions across lanes, so a group of rows shares them.
#pragma once

#include "cpu/rows.h"

namespace fused_ce::cpu {
namespace {

// Short enough that sums in runs of eight need no compensation. Each row is read twice, which
// rules out the costly soft cap.
template <Kind K>
FCE_INLINE bool has_short_rows(const Problem& p) {
  return K != Kind::kToken && kFindsMax<K> && p.classes <= kShortRowVectors * kLanes &&
         !is_capped<K>(p) && !is_teacher_capped<K>(p);
}

// Fills one lane of `s` for each of `rows` rows from `place`.
template <Kind K, class T>
FCE_INLINE void short_row_stats(const Problem& p, Place place, int rows, Label<Vec>& labels,
                                Stats<Vec>& s) {
  // Calls use(element, live) along row i, where live(v, fill) replaces the lanes past the row's
  // end.
  const auto for_each_element = [&](int i, auto use) FCE_LAMBDA {
    if (i >= rows || !lane<int>(labels.kept, i)) return;
    Place at = place;
    at.inner += i;
    const Row<K, T> row(p, at);
    const float* omissions = kOmissions.window(lane<int>(labels.column, i));
    for_each_vector(p.classes, [&](int, int column, int count) FCE_LAMBDA {
      Element<Vec> element = row.element(column, count);
      row.omit(element, omissions + column);
      use(element, [&](Vec v, float fill) FCE_LAMBDA { return first_lanes(v, count, fill); });
    });
  };

  // Find each row's maximum, lane by lane, and then across the lanes of all rows at once.
  Vec maxima[kLanes], teacher_maxima[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    Vec max = splat<Vec>(kLowest), teacher_max = max;
    for_each_element(i, [&](const Element<Vec>& e, auto live) FCE_LAMBDA {
      max = Math<Vec>::max(max, live(e.u, kLowest));
      teacher_max = Math<Vec>::max(teacher_max, live(e.soft_target, kLowest));
    });
    maxima[i] = max;
    if constexpr (K == Kind::kDivergence) teacher_maxima[i] = teacher_max;
  }
  s.max = across_each(maxima, larger);
  if constexpr (K == Kind::kDivergence) s.teacher_max = across_each(teacher_maxima, larger);

  // Read the rows again, and sum their terms in the same way.
  Vec sums[kSlots<K>][kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const Stats<Vec> row = {splat<Vec>(lane<float>(s.max, i)),
                            splat<Vec>(lane<float>(s.teacher_max, i))};
    Sums<Vec> total = no_sums<Vec>(), recent = total;
    int vectors = 0;
    for_each_element(i, [&](const Element<Vec>& e, auto live) FCE_LAMBDA {
      const Sums<Vec> more = terms<K>(p, row, e);
      FCE_UNROLL
      for (int slot = 0; slot < kSlots<K>; ++slot) recent.at[slot] += live(more.at[slot], 0.f);
      if (++vectors % 8 == 0) add<K>(total, std::exchange(recent, no_sums<Vec>()));
    });
    add<K>(total, recent);
    FCE_UNROLL
    for (int slot = 0; slot < kSlots<K>; ++slot) sums[slot][i] = total.at[slot];
  }
  FCE_UNROLL
  for (int slot = 0; slot < kSlots<K>; ++slot) {
    s.sums.at[slot] = across_each(sums[slot], plus);
  }
}

}  // namespace
}  // namespace fused_ce::cpu

// Loops for classes that are adjacent in memory: lanes run along one row.
#pragma once

#include "cpu/batch.h"

namespace fused_ce::cpu {
namespace {

// Where forward leaves a row's exponentials, so that its gradient needs no new ones.
struct Exponentials {
  float* values;
  float* maxima;         // the running maximum that each tile's values are relative to
  const char* gradient;  // fetched meanwhile, so that the second pass finds it in cache
};

// Zeros around one -inf. A window on them holds the omissions of a run of columns, so leaving the
// target out takes neither a comparison nor a branch.
struct Omissions {
  static constexpr unsigned kLongestRun = kShortRowVectors * kLanes;
  alignas(64) float at[2 * kLongestRun] = {};

  constexpr Omissions() { at[kLongestRun] = -kInfinity; }

  // For a target at this place in the run, or outside it.
  FCE_INLINE const float* window(unsigned place) const {
    return at + (place < kLongestRun ? kLongestRun - place : 0);
  }
};
constexpr Omissions kOmissions;

template <Kind K, class T>
struct Row {
  // Vectors between checks of the maximum: as many as stay in registers.
  static constexpr int kVectors =
      K == Kind::kMixture ? 2 : (K == Kind::kPlain ? 8 : 4) / (kLanes == 16 ? 1 : 2);
  static constexpr int kTile = kVectors * kLanes;
  // Hardware prefetch stops at page ends, and falls behind a loop that also computes.
  static constexpr int kPrefetchBytes = 4096;

  const Problem& p;
  const T* logits;
  int64_t soft_target_offset;

  FCE_INLINE Row(const Problem& p, const Place& place)
      : p(p), logits(place.in<T>(p.logits)), soft_target_offset(place.offset(p.soft_target)) {}

  FCE_INLINE Element<Vec> element(int column, int count) const {
    Element<Vec> out[1];
    make_elements<K>(
        p, {load(logits + column, count)},
        [&](Vec* to) FCE_LAMBDA { *to = load_soft_target(p, soft_target_offset + column, count); },
        [&](Vec* to) FCE_LAMBDA { *to = load(p.weight + p.class_offset + column, count); }, out);
    return out[0];
  }

  // Whether full vectors come in load_pair's order, as they may where columns' numbers seldom
  // count.
  FCE_INLINE bool is_paired() const {
    constexpr bool kGains = kHasTeacher<K> && std::is_same_v<T, BFloat16>;
    return K == Kind::kPlain || (kGains && p.soft_target.dtype == p.logits.dtype);
  }

  // Two full vectors.
  FCE_INLINE void read_pair(int column, Element<Vec>* out) const {
    if (is_paired()) {
      Vec x[2];
      load_pair(logits + column, x);
      const auto read_teacher = [&](Vec* to) FCE_LAMBDA {
        load_pair(static_cast<const T*>(p.soft_target.data) + soft_target_offset + column, to);
      };
      Element<Vec> pair[2];
      make_elements<K>(p, x, read_teacher, [](Vec*) {}, pair);
      for (int i = 0; i < 2; ++i) out[i] = pair[i];
    } else {
      for (int i = 0; i < 2; ++i) out[i] = element(column + i * kLanes, kLanes);
    }
  }

  static FCE_INLINE void omit(Element<Vec>& element, const float* omissions) {
    if constexpr (!kHasTeacher<K>) element.omission = load(omissions);
  }

  template <int Count>
  FCE_INLINE void prefetch(int column) const {
    FCE_UNROLL
    for (size_t byte = 0; byte < Count * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(logits + column) + kPrefetchBytes + byte);
    }
    if (!has_soft_target<K>(p)) return;
    const int width = bytes_of(p.soft_target.dtype);
    const char* soft_target =
        static_cast<const char*>(p.soft_target.data) + (soft_target_offset + column) * width;
    FCE_UNROLL
    for (int byte = 0; byte < Count * 4; byte += 64)
      __builtin_prefetch(soft_target + kPrefetchBytes + byte);
  }

  // A store that misses the cache holds up every later one.
  static FCE_INLINE void prefetch_gradient(const T* tile) {
    FCE_UNROLL
    for (size_t byte = 0; byte < kTile * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(tile) + kPrefetchBytes + byte, 1);
    }
  }

  // Segments start with their partial tile, so that a short row never rescales its sums.
  static FCE_INLINE int lead_of(int length) { return unsigned(length - 1) % kTile + 1; }

  // For kMixture, whose maxima are known.
  FCE_INLINE Stats<float> sum_terms(int64_t position, int begin, int end) const {
    constexpr int kRun = 16 * kLanes;  // is summed without compensation
    OnlineSoftmax<K, Vec> online = {initial_stats<K, Vec>(
        p, [&](const float* row) FCE_LAMBDA { return splat<Vec>(row[position]); })};
    for (int run = begin; run < end; run += kRun) {
      Sums<Vec> sums = no_sums<Vec>();
      for_each_vector(at_most(kRun, end - run), [&](int, int offset, int count) FCE_LAMBDA {
        prefetch<kLanes>(run + offset);
        add<K>(sums, first_terms(terms<K>(p, online.stats, element(run + offset, count)), count));
      });
      online.accumulate(sums);
    }
    return sum_lanes(online.stats);
  }

  static FCE_INLINE Sums<Vec> first_terms(Sums<Vec> sums, int count) {
    FCE_UNROLL
    for (int slot = 0; slot < kSlots<K>; ++slot) {
      sums.at[slot] = first_lanes(sums.at[slot], count, 0.f);
    }
    return sums;
  }

  // Of lanes that share their maxima.
  static FCE_INLINE Stats<float> sum_lanes(const Stats<Vec>& s) {
    Stats<float> out = {s.max[0], s.teacher_max[0], {}, -kInfinity, 0};
    FCE_UNROLL
    for (int slot = 0; slot < kSlots<K>; ++slot) out.sums.at[slot] = sum_of_lanes(s.sums.at[slot]);
    if constexpr (K == Kind::kToken) {
      for (int i = 0; i < kLanes; ++i) merge_argmax(out, s.argmax_value[i], s.argmax[i]);
    }
    return out;
  }

  FCE_INLINE Stats<float> compute_stats(int64_t position, int begin, int end, int omitted) const {
    if constexpr (kFindsMax<K>) return scan<false>(begin, end, omitted, nullptr);
    else return sum_terms(position, begin, end);
  }

  // Whether a peak in any lane is more than this far above its maximum.
  static FCE_INLINE bool exceeds(const OnlineSoftmax<K, Vec>& o, float lag, float teacher_lag) {
    return any_greater(o.peak - o.stats.max, splat<Vec>(lag)) ||
           (K == Kind::kDivergence &&
            any_greater(o.teacher_peak - o.stats.teacher_max, splat<Vec>(teacher_lag)));
  }

  template <bool Keep>
  FCE_INLINE Stats<float> scan(int begin, int end, int omitted, Exponentials* kept) const {
    OnlineSoftmax<K, Vec> online;
    Stats<Vec>& s = online.stats;
    const auto keep = [&](int column, const Sums<Vec>& sums) FCE_LAMBDA {
      if constexpr (Keep) store(kept->values + column, sums.at[kSum]);
    };

    // Read the partial tile, and start all lanes from its maximum.
    const int lead = lead_of(end - begin);
    Element<Vec> first[kVectors];
    prefetch<kLanes>(begin);
    for_each_vector(lead, [&](int i, int offset, int count) FCE_LAMBDA {
      const Element<Vec> e = first[i] = element(begin + offset, count);
      s.max = Math<Vec>::max(s.max, first_lanes(e.u, count, kLowest));
      if constexpr (K == Kind::kDivergence) {
        s.teacher_max = Math<Vec>::max(s.teacher_max, first_lanes(e.soft_target, count, kLowest));
      }
      if constexpr (K == Kind::kToken) {
        track_argmax(s, first_lanes(e.x, count, -kInfinity), lane_numbers() + (begin + offset));
      }
    });
    online.peak = s.max = max_of_lanes(s.max);
    if constexpr (K == Kind::kDivergence) {
      online.teacher_peak = s.teacher_max = max_of_lanes(s.teacher_max);
    }
    const auto catch_up = [&]() FCE_LAMBDA {
      online.raise_max(p, max_of_lanes(online.peak), max_of_lanes(online.teacher_peak));
    };
    // Sum its terms.
    const float* lead_omissions = kOmissions.window(omitted - begin);
    for_each_vector(lead, [&](int i, int offset, int count) FCE_LAMBDA {
      omit(first[i], lead_omissions + offset);
      const Sums<Vec> sums = terms<K>(p, s, first[i]);
      keep(begin + offset, sums);
      add<K>(s.sums, first_terms(sums, count));
    });
    if constexpr (Keep) *kept->maxima++ = s.max[0];

    const unsigned after_lead = omitted - (begin + lead);
    unsigned target_place = is_paired() ? place_in_pairs<T>(after_lead) : after_lead;
    for (int column = begin + lead; column < end; column += kTile, target_place -= kTile) {
      prefetch<kTile>(column);
      FCE_UNROLL
      for (size_t byte = 0; Keep && byte < kTile * sizeof(T); byte += 64) {
        __builtin_prefetch(kept->gradient + column * sizeof(T) + byte, 1, 2);
      }
      // Read a whole tile into registers.
      Element<Vec> tile[kVectors];
      FCE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i % 2 == 0) read_pair(column + i * kLanes, tile + i);
        online.observe(tile[i]);
        if constexpr (K == Kind::kToken) {
          track_argmax(s, tile[i].x, lane_numbers() + (column + i * kLanes));
        }
      }
      // Raise the maximum if the tile has left it too far behind.
      if (__builtin_expect(exceeds(online, p.max_lag, p.teacher_max_lag), 0)) catch_up();
      // Sum the tile's terms, and add that to the compensated sums.
      const float* omissions = kOmissions.window(target_place);
      Sums<Vec> total;
      FCE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        omit(tile[i], omissions + i * kLanes);
        const Sums<Vec> sums = terms<K>(p, s, tile[i]);
        keep(column + i * kLanes, sums);
        if (i == 0) total = sums;
        else add<K>(total, sums);
      }
      online.accumulate(total);
      if constexpr (Keep) *kept->maxima++ = s.max[0];
    }
    // Move to the true maximum, and add up the lanes.
    if (exceeds(online, 0.f, 0.f)) catch_up();
    return sum_lanes(s);
  }

  FCE_INLINE Stats<float> compute_stats_and_keep(int omitted, Exponentials kept) const {
    OnlineSoftmax<K, float> online;
    for (int begin = 0;; begin += kSegment) {
      const Stats<float> part =
          scan<true>(begin, at_most(begin + kSegment, p.classes), omitted, &kept);
      if (p.classes <= kSegment) return part;
      online.merge(p, part);
      if (begin + kSegment >= p.classes) return online.stats;
    }
  }

  // Calls write_others, which treats the target as any other class, then puts the target right.
  // That one is computed first, since the gradient may overwrite the logits.
  template <class WriteOthers>
  FCE_INLINE void around_target(const Coefficients<Vec>& coeffs, T* out, int begin, int end,
                                WriteOthers write_others) const {
    const int column = coeffs.column[0];
    const bool here = !kHasTeacher<K> && column >= begin && column < end;
    // Not the target's column in every lane: for AVX-512, GCC 12 miscompiles a select whose
    // condition it knows to be true.
    const IntVec columns = lane_numbers() + column;
    const Vec g = here ? gradient_of<K>(p, coeffs, element(column, 1), columns) : Vec{};
    write_others();
    if (here) store(out + column, g, 1);
  }

  template <bool MayBeTarget>
  FCE_INLINE void write_vector(const Coefficients<Vec>& coeffs, T* out, int column,
                               int count) const {
    const Element<Vec> e = element(column, count);
    store(out + column, gradient_of<K, MayBeTarget>(p, coeffs, e, lane_numbers() + column), count);
  }

  FCE_INLINE void write_pair(const Coefficients<Vec>& coeffs, T* out, int column) const {
    if (is_paired()) {
      Element<Vec> e[2];
      read_pair(column, e);
      store_pair(out + column, gradient_of<K, false>(p, coeffs, e[0], IntVec{}),
                 gradient_of<K, false>(p, coeffs, e[1], IntVec{}));
    } else {
      write_vector<false>(coeffs, out, column, kLanes);
      write_vector<false>(coeffs, out, column + kLanes, kLanes);
    }
  }

  FCE_INLINE void write_gradient(const Coefficients<Vec>& coeffs, T* out, int begin,
                                 int end) const {
    if (!kHasTeacher<K> && end - begin < 2 * kTile) {
      prefetch<1>(begin);
      return for_each_vector(end - begin, [&](int, int offset, int count) FCE_LAMBDA {
        write_vector<true>(coeffs, out, begin + offset, count);
      });
    }
    around_target(coeffs, out, begin, end, [&]() FCE_LAMBDA {
      int column = begin;
      for (; column + kTile <= end; column += kTile) {
        prefetch<kTile>(column);
        prefetch_gradient(out + column);
        FCE_UNROLL
        for (int i = 0; i < kTile; i += 2 * kLanes) write_pair(coeffs, out, column + i);
      }
      for_each_vector(end - column, [&](int, int offset, int count) FCE_LAMBDA {
        write_vector<false>(coeffs, out, column + offset, count);
      });
    });
  }

  // Walks the tiles as compute_stats_and_keep did.
  FCE_INLINE void write_gradient(const Coefficients<Vec>& coeffs, T* out, Exponentials kept) const {
    float max = kNaN;
    Vec factor = {};
    const auto begin_tile = [&]() FCE_LAMBDA {
      if (!(*kept.maxima++ == max)) {
        max = kept.maxima[-1];
        factor = coeffs.of_exp * scaled_exp(p, max - coeffs.max);
      }
    };
    const auto scaled = [&](int column) FCE_LAMBDA { return load(kept.values + column) * factor; };
    around_target(coeffs, out, 0, p.classes, [&]() FCE_LAMBDA {
      for (int begin = 0; begin < p.classes; begin += kSegment) {
        const int end = at_most(begin + kSegment, p.classes), lead = lead_of(end - begin);
        begin_tile();
        for_each_vector(lead, [&](int, int offset, int count) FCE_LAMBDA {
          store(out + begin + offset, scaled(begin + offset), count);
        });
        for (int tile = begin + lead; tile < end; tile += kTile) {
          begin_tile();
          prefetch_gradient(out + tile);
          FCE_UNROLL
          for (int i = 0; i < kTile; i += 2 * kLanes) {
            store_pair(out + tile + i, scaled(tile + i), scaled(tile + i + kLanes));
          }
        }
      }
    });
  }
};

// Puts one row's statistics in its lane.
template <Kind K>
FCE_INLINE void set_lane(Stats<Vec>& group, int i, const Stats<float>& s) {
  if constexpr (kFindsMax<K>) lane<float>(group.max, i) = s.max;
  if constexpr (K == Kind::kDivergence) lane<float>(group.teacher_max, i) = s.teacher_max;
  FCE_UNROLL
  for (int slot = 0; slot < kSlots<K>; ++slot)
    lane<float>(group.sums.at[slot], i) = s.sums.at[slot];
  if constexpr (K == Kind::kToken) lane<int>(group.argmax, i) = s.argmax;
}

// One row's coefficients, in every lane.
FCE_INLINE Coefficients<Vec> broadcast_lane(Coefficients<Vec>& group, int i) {
  const auto all = [&](Vec& field) FCE_LAMBDA { return splat<Vec>(lane<float>(field, i)); };
  // A NaN from upstream may have any bits; see store_pair.
  const auto factor = [&](Vec& field) FCE_LAMBDA {
    return all(field) == all(field) ? all(field) : splat<Vec>(kNaN);
  };
  return {IntVec{},
          IntVec{} + lane<int>(group.column, i),
          all(group.max),
          all(group.teacher_max),
          factor(group.of_exp),
          all(group.of_target),
          all(group.of_target_low),
          factor(group.of_soft_target),
          factor(group.of_log),
          all(group.log2_sum_ratio),
          all(group.nearly_all)};
}

}  // namespace
}  // namespace fused_ce::cpu

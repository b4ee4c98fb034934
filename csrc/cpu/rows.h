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

constexpr int kTile = kWideLanes;

// Whether a loop may leave out most of its kind's work: a soft cap with no dense target sums what
// the plain loss does, and a mixture's first read needs only each side's sum.
template <Kind K>
FCE_INLINE bool is_lean(const Problem& p) {
  if constexpr (K == Kind::kDivergence) return !p.values.data && !p.total.data;
  return K == Kind::kGeneral && !p.dense;
}

template <Kind K, bool Lean, class F>
FCE_INLINE Sums<F> loop_terms(const Problem& p, const Stats<F>& s, const Element<F>& element) {
  if constexpr (!Lean) return terms<K>(p, s, element);
  Sums<F> sums = no_sums<F>();
  sums.at[kSum] = terms<Kind::kPlain>(p, s, element).at[kSum];
  if constexpr (K == Kind::kDivergence) {
    sums.at[kTeacherSum] = teacher_exp(p, element.soft_target - s.teacher_max);
    sums.at[kSumDifference] = sums.at[kSum] - sums.at[kTeacherSum];
  }
  return sums;
}

template <Kind K, class T>
struct Row {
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

  // A whole tile, in load_pair's order.
  template <class F>
  FCE_INLINE Element<F> tile(int column) const {
    const auto read_soft_target = [&](F* to) FCE_LAMBDA {
      *to = with_dtype(p.soft_target.dtype, [&]<class S>(S) FCE_LAMBDA {
        return load_wide<F, T>(static_cast<const S*>(p.soft_target.data) + soft_target_offset +
                               column);
      });
    };
    const auto read_weight = [&](F* to) FCE_LAMBDA {
      *to = load_wide<F, T>(p.weight + p.class_offset + column);
    };
    Element<F> out[1];
    make_elements<K>(p, {load_wide<F, T>(logits + column)}, read_soft_target, read_weight, out);
    return out[0];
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
    if (is_lean<K>(p)) return scan<true, false>(position, begin, end, omitted, nullptr);
    return scan<false, false>(position, begin, end, omitted, nullptr);
  }

  // Whether a peak in any lane is more than this far above its maximum.
  static FCE_INLINE bool exceeds(const OnlineSoftmax<K, Vec>& o, float lag, float teacher_lag) {
    return any_greater(o.peak - o.stats.max, splat<Vec>(lag)) ||
           (K == Kind::kDivergence &&
            any_greater(o.teacher_peak - o.stats.teacher_max, splat<Vec>(teacher_lag)));
  }

  // The partial tile, a vector at a time. It starts all lanes from its maximum.
  template <bool Lean, bool Keep>
  FCE_INLINE void scan_lead(OnlineSoftmax<K, Vec>& online, int begin, int lead, int omitted,
                            Exponentials* kept) const {
    Stats<Vec>& s = online.stats;
    Element<Vec> first[kWide];
    prefetch<kLanes>(begin);
    for_each_vector(lead, [&](int i, int offset, int count) FCE_LAMBDA {
      const Element<Vec> e = first[i] = element(begin + offset, count);
      online.observe(
          {e.x, first_lanes(e.u, count, kLowest), first_lanes(e.soft_target, count, kLowest)});
      if constexpr (K == Kind::kToken) {
        track_argmax(s, first_lanes(e.x, count, -kInfinity), lane_numbers() + (begin + offset));
      }
    });
    if constexpr (kFindsMax<K>) online.peak = s.max = max_of_lanes(online.peak);
    if constexpr (K == Kind::kDivergence) {
      online.teacher_peak = s.teacher_max = max_of_lanes(online.teacher_peak);
    }
    const float* omissions = kOmissions.window(omitted - begin);
    for_each_vector(lead, [&](int i, int offset, int count) FCE_LAMBDA {
      omit(first[i], omissions + offset);
      const Sums<Vec> sums = loop_terms<K, Lean>(p, s, first[i]);
      if constexpr (Keep) store(kept->values + begin + offset, sums.at[kSum]);
      add<K>(s.sums, first_terms(sums, count));
    });
    if constexpr (Keep) *kept->maxima++ = s.max[0];
  }

  // Few tiles hold a new largest logit, so only those are searched for its column.
  static FCE_INLINE void search(Stats<Vec>& s, Vec& largest, const Wide<>& x, int column) {
    if (__builtin_expect(!any_greater(fold(argmax_key(x), larger), largest), 1)) return;
    FCE_UNROLL
    for (int i = 0; i < kWide; ++i) track_argmax(s, x.at[i], elements_in_pairs<T>(i) + column);
    largest = max_of_lanes(s.argmax_value);
  }

  template <bool Lean, bool Keep>
  FCE_INLINE Stats<float> scan(int64_t position, int begin, int end, int omitted,
                               Exponentials* kept) const {
    constexpr int kRun = 4 * kTile;  // is summed without compensation
    OnlineSoftmax<K, Vec> online = {initial_stats<K, Vec>(
        p, [&](const float* row) FCE_LAMBDA { return splat<Vec>(row[position]); })};
    Stats<Vec>& s = online.stats;
    const auto catch_up = [&]() FCE_LAMBDA {
      online.raise_max(p, max_of_lanes(online.peak), max_of_lanes(online.teacher_peak));
    };
    const int lead = lead_of(end - begin);
    scan_lead<Lean, Keep>(online, begin, lead, omitted, kept);

    Vec largest = splat<Vec>(-kInfinity);
    unsigned target_place = place_in_pairs<T>(omitted - (begin + lead));
    for (int run = begin + lead; run < end; run += kRun) {
      Sums<Vec> total = no_sums<Vec>();
      const int run_end = at_most(run + kRun, end);
      for (int column = run; column < run_end; column += kTile, target_place -= kTile) {
        prefetch<kTile>(column);
        FCE_UNROLL
        for (size_t byte = 0; Keep && byte < kTile * sizeof(T); byte += 64) {
          __builtin_prefetch(kept->gradient + column * sizeof(T) + byte, 1, 2);
        }
        // Read a tile, and raise the maximum if the tile has left it too far behind.
        Element<Wide<>> e = tile<Wide<>>(column);
        online.observe({Vec{}, fold(e.u, larger), fold(e.soft_target, larger)});
        if constexpr (K == Kind::kToken) search(s, largest, e.x, column);
        if (kFindsMax<K> && __builtin_expect(exceeds(online, p.max_lag, p.teacher_max_lag), 0)) {
          online.accumulate(std::exchange(total, no_sums<Vec>()));
          catch_up();
        }
        // Sum its terms, without the target's.
        if constexpr (!kHasTeacher<K>) {
          e.omission = load_wide<Wide<>, float>(kOmissions.window(target_place));
        }
        const Sums<Wide<>> sums = loop_terms<K, Lean>(p, maxima_of<Wide<>>(s), e);
        add<K>(total, folded(sums));
        if constexpr (Keep) {
          store_wide(kept->values + column, sums.at[kSum]);
          *kept->maxima++ = s.max[0];
        }
      }
      online.accumulate(total);
    }
    // Move to the true maximum, and add up the lanes.
    if (kFindsMax<K> && exceeds(online, 0.f, 0.f)) catch_up();
    return sum_lanes(s);
  }

  FCE_INLINE Stats<float> compute_stats_and_keep(int omitted, Exponentials kept) const {
    OnlineSoftmax<K, float> online;
    for (int begin = 0;; begin += kSegment) {
      const Stats<float> part =
          scan<false, true>(0, begin, at_most(begin + kSegment, p.classes), omitted, &kept);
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

  // Returns the first column that is left. With no dense target, nothing cancels in the gradient.
  template <bool Lean>
  FCE_INLINE int write_tiles(const Coefficients<Vec>& c, T* out, int column, int end) const {
    constexpr Kind kAlgebra = Lean ? Kind::kPlain : K;
    constexpr bool kIsCoarse = kAlgebra == Kind::kPlain && std::is_same_v<T, BFloat16>;
    using F = Wide<kIsCoarse ? Accuracy::kBFloat16 : Accuracy::kFloat32>;
    const Coefficients<F> wide = widened<F>(c);
    for (; column + kTile <= end; column += kTile) {
      prefetch<kTile>(column);
      prefetch_gradient(out + column);
      const Element<F> e = tile<F>(column);
      const F dense = dense_gradient<kAlgebra>(p, wide, e);
      store_wide(out + column, finish_gradient<K, false>(p, wide, e.u, dense, IntVec{}));
    }
    return column;
  }

  FCE_INLINE void write_gradient(const Coefficients<Vec>& coeffs, T* out, int begin,
                                 int end) const {
    if (!kHasTeacher<K> && p.classes < 2 * kTile) {
      prefetch<1>(begin);
      return for_each_vector(end - begin, [&](int, int offset, int count) FCE_LAMBDA {
        write_vector<true>(coeffs, out, begin + offset, count);
      });
    }
    around_target(coeffs, out, begin, end, [&]() FCE_LAMBDA {
      const int rest = K == Kind::kGeneral && is_lean<K>(p)
                           ? write_tiles<true>(coeffs, out, begin, end)
                           : write_tiles<false>(coeffs, out, begin, end);
      for_each_vector(end - rest, [&](int, int offset, int count) FCE_LAMBDA {
        write_vector<false>(coeffs, out, rest + offset, count);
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
          store_wide(out + tile, load_wide<Wide<>, float>(kept.values + tile) * factor);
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

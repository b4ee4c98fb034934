// Loops for positions that are adjacent in memory (NCHW): each lane is one position.
#pragma once

#include "cpu/batch.h"

namespace fused_ce::cpu {
namespace {

template <Kind K, class T>
struct Planes {
  // Planes are often a power of two apart and so share cache sets. A few at a time, each for the
  // whole batch, keeps the reads sequential and within the cache's ways.
  static constexpr int kTile = kWide;

  const Problem& p;
  const T* logits;
  int64_t soft_target_offset;

  FCE_INLINE Planes(const Problem& p, const Place& place)
      : p(p), logits(place.in<T>(p.logits)), soft_target_offset(place.offset(p.soft_target)) {}

  // How far to prefetch: a tile of planes on, and from the last planes into the next batch.
  FCE_INLINE int64_t ahead(int column, const Operand& operand) const {
    if (column + kTile < p.classes) return kTile * operand.class_stride;
    return kMaxBatch - (p.classes > kTile ? p.classes - kTile : 0) * operand.class_stride;
  }

  FCE_INLINE Element<Vec> element(int column, int offset, int count) const {
    const T* from = logits + column * p.logits.class_stride + offset;
    __builtin_prefetch(from + ahead(column, p.logits), 0, 2);
    Element<Vec> out[1];
    make_elements<K>(
        p, {load(from, count)},
        [&](Vec* to) FCE_LAMBDA {
          *to = load_soft_target(
              p, soft_target_offset + column * p.soft_target.class_stride + offset, count);
        },
        [&](Vec* to) FCE_LAMBDA { *to = splat<Vec>(p.weight[p.class_offset + column]); }, out);
    return out[0];
  }

  // Calls f(F, column, group, offset, count) for each vector of positions, with F a Wide for each
  // tile of planes, and Vec for each plane that is left.
  template <class Visit>
  static FCE_INLINE void for_each_tile(int positions, int column, int end, Visit f) {
    const auto sweep = [&](auto kind) FCE_LAMBDA {
      for_each_vector(positions, [&](int group, int offset, int count)
                                     FCE_LAMBDA { f(kind, column, group, offset, count); });
    };
    for (; column + kTile <= end; column += kTile) sweep(Wide<>{});
    for (; column < end; ++column) sweep(Vec{});
  }

  template <class F>
  FCE_INLINE Element<F> tile(int column, int offset, int count) const {
    Element<F> out;
    FCE_UNROLL
    for (int i = 0; i < kVectorsIn<F>; ++i) {
      const Element<Vec> e = element(column + i, offset, count);
      vector_of(out.x, i) = e.x;
      vector_of(out.u, i) = e.u;
      vector_of(out.soft_target, i) = e.soft_target;
    }
    return out;
  }

  template <class F>
  static FCE_INLINE auto is_column(IntVec target, int first) {
    if constexpr (std::is_same_v<F, Vec>) return target == first;
    else return generate<Mask>([&](int i) FCE_LAMBDA { return target == first + i; });
  }

  FCE_INLINE void compute_stats(int positions, const Label<Vec>* labels,
                                OnlineSoftmax<K, Vec>* groups) const {
    for_each_tile(positions, 0, p.classes,
                  [&]<class F>(F, int column, int group, int offset, int count) FCE_LAMBDA {
                    OnlineSoftmax<K, Vec>& online = groups[group];
                    Element<F> e = tile<F>(column, offset, count);
                    FCE_UNROLL
                    for (int i = 0; i < kVectorsIn<F>; ++i) {
                      if constexpr (K == Kind::kToken) {
                        track_argmax(online.stats, vector_of(e.x, i), IntVec{} + (column + i));
                      }
                    }
                    if constexpr (!kHasTeacher<K>)
                      e.omit_if(is_column<F>(labels[group].column, column));
                    online.observe({Vec{}, fold(e.u, larger), fold(e.soft_target, larger)});
                    online.catch_up_where_behind(p);
                    online.accumulate(folded(terms<K>(p, maxima_of<F>(online.stats), e)));
                  });
    for (int group = 0; group * kLanes < positions; ++group) groups[group].finish(p);
  }

  FCE_INLINE void write_gradient(const Coefficients<Vec>* groups, int positions, T* out, int begin,
                                 int end) const {
    for_each_tile(positions, begin, end,
                  [&]<class F>(F, int column, int group, int offset, int count) FCE_LAMBDA {
                    const Coefficients<Vec>& c = groups[group];
                    Element<F> e = tile<F>(column, offset, count);
                    F dense = dense_gradient<K>(p, widened<F>(c), e);
                    FCE_UNROLL
                    for (int i = 0; i < kVectorsIn<F>; ++i) {
                      T* to = out + (column + i) * p.gradient.class_stride + offset;
                      __builtin_prefetch(to + ahead(column + i, p.gradient), 1, 2);
                      const Vec g = finish_gradient<K>(p, c, vector_of(e.u, i), vector_of(dense, i),
                                                       IntVec{} + (column + i));
                      store(to, c.active != 0 ? g : Vec{}, count);
                    }
                  });
  }
};

}  // namespace
}  // namespace fused_ce::cpu

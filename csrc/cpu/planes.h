// Loops for positions that are adjacent in memory (NCHW): each lane is one position.
#pragma once

#include "cpu/batch.h"

namespace fused_ce::cpu {
namespace {

template <Kind K, class T>
struct Planes {
  // Planes are often a power of two apart and so share cache sets. A few at a time, each for the
  // whole batch, keeps the reads sequential and within the cache's ways.
  static constexpr int kTile = 4;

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

  template <int N>
  FCE_INLINE void add_tile(int column, int positions, const Label<Vec>* labels,
                           OnlineSoftmax<K, Vec>* online) const {
    for_each_vector(positions, [&](int group, int offset, int count) FCE_LAMBDA {
      Element<Vec> tile[N];
      FCE_UNROLL
      for (int i = 0; i < N; ++i) {
        tile[i] = element(column + i, offset, count);
        if constexpr (!kHasTeacher<K>) tile[i].omit_if(labels[group].column == column + i);
      }
      online[group].add_elements(p, tile, column);
    });
  }

  FCE_INLINE void compute_stats(int positions, const Label<Vec>* labels,
                                OnlineSoftmax<K, Vec>* online) const {
    int column = 0;
    // A mixture has no rescaling for a tile to share.
    for (; kFindsMax<K> && column + kTile <= p.classes; column += kTile) {
      add_tile<kTile>(column, positions, labels, online);
    }
    for (; column < p.classes; ++column) add_tile<1>(column, positions, labels, online);
    for (int group = 0; group * kLanes < positions; ++group) online[group].finish(p);
  }

  FCE_INLINE void write_gradient(const Coefficients<Vec>* groups, int positions, T* out, int begin,
                                 int end) const {
    for (int column = begin; column < end; ++column) {
      T* plane = out + column * p.gradient.class_stride;
      for_each_vector(positions, [&](int group, int offset, int count) FCE_LAMBDA {
        const Coefficients<Vec>& coeffs = groups[group];
        __builtin_prefetch(plane + offset + ahead(column, p.gradient), 1, 2);
        const Vec g = gradient_of<K>(p, coeffs, element(column, offset, count), IntVec{} + column);
        store(plane + offset, coeffs.active != 0 ? g : Vec{}, count);
      });
    }
  }
};

}  // namespace
}  // namespace fused_ce::cpu

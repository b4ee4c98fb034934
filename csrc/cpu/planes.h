// Sweeps for positions that are adjacent in memory (NCHW): each lane is one position.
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
  int64_t other_offset;

  FCE_INLINE Planes(const Problem& p, const Place& place)
      : p(p), logits(place.in<T>(p.logits)), other_offset(place.offset(p.other)) {}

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
          *to = load_other(p, other_offset + column * p.other.class_stride + offset, count);
        },
        [&](Vec* to) FCE_LAMBDA { *to = splat<Vec>(p.weight[p.class_offset + column]); }, out);
    return out[0];
  }

  template <int N>
  FCE_INLINE void measure_tile(int column, int positions, Running<K, Vec>* running) const {
    for_each_vector(positions, [&](int group, int offset, int count) FCE_LAMBDA {
      Element<Vec> tile[N];
      FCE_UNROLL
      for (int i = 0; i < N; ++i) tile[i] = element(column + i, offset, count);
      running[group].absorb(p, tile, column);
    });
  }

  FCE_INLINE void measure(int positions, Running<K, Vec>* running) const {
    int column = 0;
    for (; column + kTile <= p.classes; column += kTile) {
      measure_tile<kTile>(column, positions, running);
    }
    for (; column < p.classes; ++column) measure_tile<1>(column, positions, running);
  }

  FCE_INLINE void write_gradient(const Slope<Vec>* slopes, int positions, T* out, int begin,
                                 int end) const {
    for (int column = begin; column < end; ++column) {
      T* plane = out + column * p.gradient.class_stride;
      for_each_vector(positions, [&](int group, int offset, int count) FCE_LAMBDA {
        const Slope<Vec>& slope = slopes[group];
        __builtin_prefetch(plane + offset + ahead(column, p.gradient), 1, 2);
        const Vec g = gradient_of<K>(p, slope, element(column, offset, count), IntVec{} + column);
        store(plane + offset, slope.active != 0 ? g : Vec{}, count);
      });
    }
  }
};

}  // namespace
}  // namespace fused_ce::cpu

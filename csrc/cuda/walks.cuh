// Kernels in which one thread walks all the classes of one position: for positions that are
// adjacent in memory (NCHW), and for short rows staged in shared memory.
#pragma once

#include "cuda/reduce.cuh"

namespace fused_ce::cuda {
namespace {

template <Kind K, class T>
struct Walk {
  // Classes loaded before the first is used.
  static constexpr int kTile = K == Kind::kPlain ? 8 : 4;

  const Problem& p;
  const T* logits;
  int64_t soft_target_offset;
  Slice slice;

  // Elements from `count` on are not read, and hold no meaning.
  FCE_INLINE void read(int column, int count, Element<float> (&out)[kTile]) const {
    const auto gather = [&](const auto* from, int64_t stride, float* to) {
      from += column * stride;
      FCE_UNROLL
      for (int i = 0; i < kTile; ++i, from += stride) {
        to[i] = widen(i < count ? *from : std::decay_t<decltype(*from)>{});
      }
    };
    const auto read_soft_target = [&](float* to) {
      with_dtype(p.soft_target.dtype, [&](auto element) {
        const auto* soft_target = static_cast<const decltype(element)*>(p.soft_target.data);
        gather(soft_target + soft_target_offset, p.soft_target.class_stride, to);
      });
    };
    float x[kTile];
    gather(logits, p.logits.class_stride, x);
    make_elements<K>(
        p, x, read_soft_target, [&](float* to) { gather(p.weight + p.class_offset, 1, to); }, out);
  }

  // Calls f(column, count); only the last tile has a variable count.
  template <class F>
  FCE_INLINE void for_each_tile(F f) const {
    int column = slice.begin;
    FCE_NO_UNROLL
    for (; column + kTile <= slice.end; column += kTile) f(column, kTile);
    if (column < slice.end) f(column, slice.end - column);
  }

  FCE_INLINE Stats<float> compute_stats(const Stats<float>& start) const {
    OnlineSoftmax<K, float> online = {start};
    for_each_tile([&](int column, int count) {
      Element<float> tile[kTile];
      read(column, count, tile);
      online.add_elements(p, tile, column, count);
    });
    return online.finish(p);
  }

  // Ignored positions store their zeros in step with their neighbours, so that stores coalesce.
  FCE_INLINE void write_gradient(const Coefficients<float>& coeffs, T* gradient) const {
    for_each_tile([&](int column, int count) {
      Element<float> tile[kTile] = {};
      if (coeffs.active) read(column, count, tile);
      T* to = gradient + column * p.gradient.class_stride;
      FCE_UNROLL
      for (int i = 0; i < kTile; ++i, to += p.gradient.class_stride) {
        const float value = gradient_of<K>(p, coeffs, tile[i], column + i);
        if (i < count) *to = narrow<T>(coeffs.active ? value : 0.f);
      }
    });
  }
};

// This block's rows of a packed operand, and their place in shared memory at the same alignment.
template <class T>
struct Stage {
  T* global;
  T* shared;
  int count;

  FCE_INLINE Stage(const Problem& p, const Operand& operand, int first_vector) {
    const int64_t first = int64_t{blockIdx.x} * blockDim.x, left = p.positions - first;
    global = static_cast<T*>(operand.data) + first * p.classes;
    shared = reinterpret_cast<T*>(dynamic_shared() + first_vector) + skew_of(global) / sizeof(T);
    count = int(left < blockDim.x ? left : blockDim.x) * p.classes;
  }

  FCE_INLINE void copy(T* to, const T* from) const {
    const int head = head_of(global) < count ? head_of(global) : count;
    const int tail = count - (count - head) % kWidth<T>, thread = threadIdx.x;
    for (int i = head + thread * kWidth<T>; i < tail; i += kSmallBlock * kWidth<T>) {
      store16(to + i, load16(from + i));
    }
    if (thread < head) to[thread] = from[thread];
    if (tail + thread < count) to[tail + thread] = from[tail + thread];
  }
};

template <Kind K, class T, Pass P>
FCE_KERNEL(kSmallBlock, 8)
walks_kernel(const Problem p, const Shape shape, Workspace workspace) {
  if (P == Pass::kBackward && gradient_is_written(p)) return;
  const Position<K, T> position(p, 0);
  const T* logits = position.place.template in<T>(p.logits);
  if (shape.staged) {
    const Stage<T> stage(p, p.logits, 0);
    stage.copy(stage.shared, stage.global);
    sync_block();
    logits = stage.shared + threadIdx.x * p.classes;
  }
  const Walk<K, T> walk = {p, logits, position.place.offset(p.soft_target), Slice(p, shape)};

  Coefficients<float> coeffs;
  if constexpr (P == Pass::kBackward) {
    coeffs = position.saved_coefficients();
  } else {
    Stats<float> stats = position.start();
    if (position.is_read()) stats = walk.compute_stats(stats);
    if (P == Pass::kForward && shape.slices > 1) return position.write_slice(stats, workspace);
    const Label<float> label = position.label();
    const T target_logit = position.logit_at_target(label, logits);
    const auto upstream = P == Pass::kTwoPass ? position.upstream() : Upstream<K, float>{};
    const Result<K, float> result = finalize<K>(p, stats, label, widen(target_logit));
    position.write(result, label, stats.argmax, 1, workspace);
    if constexpr (P == Pass::kTwoPass) {
      coeffs = gradient_coefficients<K>(p, result.saved, label, upstream);
    }
  }

  if constexpr (P != Pass::kForward) {
    const Stage<T> stage(p, p.gradient, shape.stash_vectors);
    T* gradient = shape.staged ? stage.shared + threadIdx.x * p.classes
                               : position.place.template in<T>(p.gradient);
    if (position.exists) walk.write_gradient(coeffs, gradient);
    if (shape.staged) {
      sync_block();
      stage.copy(stage.global, stage.shared);
    }
  }
}

}  // namespace
}  // namespace fused_ce::cuda

// Kernels in which one thread walks all the classes of one position: for positions that are
// adjacent in memory (NCHW), and for short rows.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/stage.cuh"

namespace fused_ce::cuda {
namespace {

template <Kind K, class T>
struct Walk {
  // Classes loaded before the first is used.
  static constexpr int kTile = K == Kind::kPlain ? 8 : 4;

  const Problem& p;
  Classes<T> logits;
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
    gather(logits.first, logits.stride, x);
    make_elements<K>(
        p, x, read_soft_target, [&](float* to) { gather(p.weight + p.class_offset, 1, to); }, out);
  }

  // Calls f(column, count). Only cross-entropy is worth a second copy of the code for full tiles.
  template <class F>
  FCE_INLINE void for_each_tile(F f) const {
    int column = slice.begin;
    if constexpr (kIsCrossEntropy<K>) {
      FCE_NO_UNROLL
      for (; column + kTile <= slice.end; column += kTile) f(column, kTile);
      if (column < slice.end) f(column, slice.end - column);
    } else {
      FCE_NO_UNROLL
      for (; column < slice.end; column += kTile) f(column, slice.end - column);
    }
  }

  FCE_INLINE Stats<float> compute_stats(const Stats<float>& start, int omitted) const {
    OnlineSoftmax<K, float> online = {start};
    for_each_tile([&](int column, int count) {
      Element<float> tile[kTile];
      read(column, count, tile);
      FCE_UNROLL
      for (int i = 0; !kHasTeacher<K> && i < kTile; ++i) tile[i].omit_if(omitted - column == i);
      online.add_elements(p, tile, column, count);
    });
    return online.finish(p);
  }

  // Ignored positions store their zeros in step with their neighbours, so that stores coalesce.
  FCE_INLINE void write_gradient(const Coefficients<float>& coeffs, Classes<T> gradient) const {
    for_each_tile([&](int column, int count) {
      Element<float> tile[kTile] = {};
      if (coeffs.active) read(column, count, tile);
      T* to = gradient.first + column * gradient.stride;
      FCE_UNROLL
      for (int i = 0; i < kTile; ++i, to += gradient.stride) {
        const float value = gradient_of<K>(p, coeffs, tile[i], column + i);
        if (i < count) *to = narrow<T>(coeffs.active ? value : 0.f);
      }
    });
  }
};

template <Kind K, class T, Pass P>
FCE_KERNEL(kSmallBlock, 8)
walks_kernel(const Problem p, const Shape shape, Workspace workspace) {
  if (P == Pass::kBackward && guess_was_right(p, is_first_thread())) return;
  const Position<K, T> position(p, 0);
  if (P != Pass::kBackward) position.assert_target();
  Classes<T> logits = position.classes_in(p.logits);
  // The block copies its logits to shared memory, if that widens the loads.
  if (shape.staged) {
    Stage<T>(p, p.logits, 0).load();
    sync_block();
    logits = Stage<T>::own_classes(p, p.logits, 0);
  }
  const Walk<K, T> walk = {p, logits, position.place.offset(p.soft_target), slice_of<P>(p, shape)};

  // Get the gradient's coefficients from the saved statistics, or from a first walk, which also
  // gives the result.
  Coefficients<float> coeffs;
  if constexpr (P == Pass::kBackward) {
    coeffs = position.saved_coefficients();
  } else {
    Stats<float> stats = position.start();
    if (position.is_read()) stats = walk.compute_stats(stats, position.column());
    if (P == Pass::kForward && shape.slices > 1) return position.write_slice(stats, workspace);
    const Label<float> label = position.label();
    const T target_logit = position.logit_at_target(label, logits);
    Upstream<K, float> upstream = {};
    if (P == Pass::kTwoPass) upstream = position.upstream(workspace.divisor_parts);
    const Result<K, float> result = finalize<K>(p, stats, label, widen(target_logit));
    position.write(result, label, stats.argmax, 1, workspace);
    if constexpr (P == Pass::kTwoPass) {
      coeffs =
          gradient_coefficients<K>(p, result.saved, label, with_whole_divisor(upstream, workspace));
    }
  }

  // Walk again to write the gradient, and copy it out if it was staged.
  if constexpr (P != Pass::kForward) {
    const Classes<T> gradient = shape.staged
                                    ? Stage<T>::own_classes(p, p.gradient, shape.gradient_stage)
                                    : position.classes_in(p.gradient);
    if (position.exists) walk.write_gradient(coeffs, gradient);
    if (shape.staged) {
      sync_block();
      Stage<T>(p, p.gradient, shape.gradient_stage).store();
    }
  }
}

}  // namespace
}  // namespace fused_ce::cuda

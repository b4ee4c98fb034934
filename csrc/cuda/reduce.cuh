// Combines values across threads, always in the same order, and writes a position's results.
#pragma once

#include "cuda/access.cuh"
#include "cuda/shape.h"
#include "position.h"

namespace fused_ce::cuda {
namespace {

struct Workspace {
  Stats<float>* slices;   // (positions, slices)
  Totals<float>* totals;  // one per block
};

// All threads of the warp call this; each run of `width` lanes gets its own result.
template <Kind K>
FCE_INLINE Stats<float> merge_lanes(const Problem& p, Stats<float> s, int width) {
  // Agreeing on the maximum first costs one exponential, not one per step.
  float max = s.max, teacher_max = s.teacher_max;
  for (int distance = width / 2; distance > 0; distance /= 2) {
    max = fmaxf(max, shuffle_xor(max, distance));
    if (K == Kind::kDivergence)
      teacher_max = fmaxf(teacher_max, shuffle_xor(teacher_max, distance));
  }
  rescale<K>(p, s, max, teacher_max);
  for (int distance = width / 2; distance > 0; distance /= 2) {
    FCE_UNROLL
    for (int i = 0; i < kSlots<K>; ++i) s.sums.at[i] += shuffle_xor(s.sums.at[i], distance);
    if constexpr (K == Kind::kToken) {
      const float argmax_value = shuffle_xor(s.argmax_value, distance);
      merge_argmax(s, argmax_value, shuffle_xor(s.argmax, distance));
    }
  }
  return s;
}

// All threads of the block call this, once. A group wider than a warp is the whole block.
// The barrier also puts every read before it ahead of an in-place gradient written after it.
template <Kind K>
FCE_INLINE Stats<float> merge_group(const Problem& p, Stats<float> s, int group) {
  s = merge_lanes<K>(p, s, group < kWarp ? group : kWarp);
  if (group <= kWarp) {
    sync_warp();
    return s;
  }
  FCE_SHARED Stats<float> warps[kMaxThreads / kWarp];
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = s;
  sync_block();
  const int count = group / kWarp;
  return merge_lanes<K>(p, warps[threadIdx.x & (count - 1)], count);
}

// All threads of the block call this, once. Thread 0 gets the sum.
template <class F>
FCE_INLINE Totals<F> sum_block(Totals<F> t) {
  FCE_SHARED Totals<F> warps[kMaxThreads / kWarp];
  FCE_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    t.loss += shuffle_xor(t.loss, distance);
    t.weight += shuffle_xor(t.weight, distance);
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = t;
  sync_block();
  for (unsigned warp = 1; threadIdx.x == 0 && warp < blockDim.x / kWarp; ++warp) {
    t.loss += warps[warp].loss;
    t.weight += warps[warp].weight;
  }
  return t;
}

// The position that this thread works on. Threads past the last one stay for the barriers, and
// touch no memory.
template <Kind K, class T>
struct Position {
  const Problem& p;
  const int64_t index;
  const int lane;  // within the group
  const bool exists;
  const Place place;
  const Label<float> label;

  FCE_INLINE Position(const Problem& p, int group_shift)
      : p(p),
        index(int64_t{blockIdx.x} * (blockDim.x >> group_shift) + (threadIdx.x >> group_shift)),
        lane(threadIdx.x & ((1 << group_shift) - 1)),
        exists(index < p.positions),
        place(p, index),
        label(exists ? read_label(p, index) : Label<float>{0, -1, 0.f, 0.f}) {}

  FCE_INLINE bool is_read() const { return kReadsIgnored<K> ? exists : label.kept; }
  FCE_INLINE bool is_leader() const { return exists && lane == 0; }

  // The raw logit at the target, from this position's `logits`.
  FCE_INLINE float logit_at_target(const T* logits) const {
    return label.column >= 0 ? widen(logits[label.column * p.logits.class_stride]) : 0.f;
  }

  FCE_INLINE void write_slice(const Stats<float>& stats, const Workspace& workspace) const {
    if (is_leader()) workspace.slices[index * gridDim.y + blockIdx.y] = stats;
  }

  // All threads of the block call this, once.
  FCE_INLINE void write(const Result<float>& result, int prediction, int group,
                        const Workspace& workspace) const {
    Totals<float> totals = {};
    if (is_leader()) {
      FCE_ASSERT((!p.target || !is_bad_target(p, p.target[index])) && "target out of bounds");
      FCE_UNROLL
      for (int row = 0; row < kSavedRows; ++row) {
        p.stats[row * p.positions + index] = result.saved[row];
      }
      FCE_UNROLL
      for (int row = 0; row < kValues<K>; ++row) {
        if (p.values) p.values[row * p.positions + index] = result.values[row];
      }
      if (K == Kind::kToken) p.prediction[index] = prediction;
      totals = {result.values[0], label.weight};
    }
    if (K == Kind::kToken || !p.total) return;
    if (group <= kWarp) totals = sum_block(totals);
    if (threadIdx.x == 0) workspace.totals[blockIdx.x] = totals;
  }

  FCE_INLINE Coefficients<float> coefficients(const float (&saved)[kSavedRows]) const {
    if (!exists) return {};
    float upstream[3] = {};
    FCE_UNROLL
    for (int row = 0; row < kValues<K>; ++row) {
      upstream[row] = p.upstream[(row * p.positions + index) * p.upstream_stride];
    }
    return gradient_coefficients<K>(p, saved, label, upstream);
  }

  FCE_INLINE Coefficients<float> saved_coefficients() const {
    float saved[kSavedRows] = {};
    FCE_UNROLL
    for (int row = 0; row < kSavedRows; ++row) {
      if (exists) saved[row] = p.stats[row * p.positions + index];
    }
    return coefficients(saved);
  }
};

// The columns of this block.
struct Slice {
  int begin, end;

  FCE_INLINE Slice(const Problem& p, const Shape& shape)
      : begin(blockIdx.y * shape.slice_classes),
        end(begin + shape.slice_classes < p.classes ? begin + shape.slice_classes : p.classes) {}
};

// One warp per position.
template <Kind K, class T>
FCE_KERNEL(kSmallBlock, 1)
merge_slices(const Problem p, int slices, Workspace workspace) {
  const Position<K, T> position(p, 5);
  const bool has_slice = position.exists && position.lane < slices;
  const Stats<float> stats = merge_lanes<K>(
      p, has_slice ? workspace.slices[position.index * slices + position.lane] : no_stats<float>(),
      kWarp);
  const float target_logit = position.logit_at_target(position.place.template in<T>(p.logits));
  position.write(finalize<K>(p, stats, position.label, target_logit), stats.argmax, kWarp,
                 workspace);
}

// One block.
FCE_KERNEL(kMaxThreads, 1) sum_totals(const Problem p, unsigned count, Workspace workspace) {
  Totals<double> totals = {};
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    const Totals<float> part = workspace.totals[i];
    totals.loss += part.loss;
    totals.weight += part.weight;
  }
  totals = sum_block(totals);
  if (threadIdx.x == 0) write_total(p, totals);
}

}  // namespace
}  // namespace fused_ce::cuda

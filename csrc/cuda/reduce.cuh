// Combines values across threads, always in the same order, and writes a position's results.
#pragma once

#include "cuda/access.cuh"
#include "cuda/shape.h"
#include "position.h"

namespace fused_ce::cuda {
namespace {

struct Workspace {
  Totals<float>* totals;  // one per block; first, since it has the stricter alignment
  Stats<float>* slices;   // (positions, slices)
  float* divisor_parts;   // one for each lane of a warp, if two-pass mode has to count the divisor
};

// All threads of the warp call this; each run of `width` lanes gets its own result.
template <Kind K>
FCE_INLINE Stats<float> merge_lanes(const Problem& p, Stats<float> s, int width) {
  // Agreeing on the maximum first costs one exponential, not one per step.
  float max = s.max, teacher_max = s.teacher_max;
  FCE_NO_UNROLL
  for (int distance = width / 2; kFindsMax<K> && distance > 0; distance /= 2) {
    max = fmaxf(max, shuffle_xor(max, distance));
    if (K == Kind::kDivergence) {
      teacher_max = fmaxf(teacher_max, shuffle_xor(teacher_max, distance));
    }
  }
  rescale<K>(p, s, max, teacher_max);
  FCE_NO_UNROLL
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
  FCE_NO_UNROLL
  for (unsigned warp = 1; threadIdx.x == 0 && warp < blockDim.x / kWarp; ++warp) {
    t.loss += warps[warp].loss;
    t.weight += warps[warp].weight;
  }
  return t;
}

// One position's elements.
template <class T>
struct Classes {
  T* first;
  int64_t stride;
};

// The position that this thread works on. Threads past the last one stay for the barriers, and
// touch no memory.
//
// A thread stalls where it first uses a loaded value. So only the target is read here, since it
// says whether to read the row; the rest is read in one go, and used after other work.
template <Kind K, class T>
struct Position {
  const Problem& p;
  const int64_t index;
  const int lane;  // within the group
  const bool exists;
  const Place place;
  const int64_t target;

  FCE_INLINE Position(const Problem& p, int group_shift)
      : p(p),
        index(int64_t{blockIdx.x} * (blockDim.x >> group_shift) + (threadIdx.x >> group_shift)),
        lane(threadIdx.x & ((1 << group_shift) - 1)),
        exists(index < p.positions),
        place(p, index),
        target(exists ? read_target(p, index) : p.ignore_index) {}

  FCE_INLINE bool is_read() const { return kReadsIgnored<K> ? exists : target != p.ignore_index; }
  FCE_INLINE bool is_leader() const { return exists && lane == 0; }

  FCE_INLINE int column() const { return target_column<K>(p, target); }

  FCE_INLINE Stats<float> start() const {
    return initial_stats<K, float>(p, [&](const float* row) { return exists ? row[index] : 1.f; });
  }

  FCE_INLINE Label<float> label() const {
    return make_label<K>(p, target, exists ? read_sample_weight(p, index) : 0.f);
  }

  FCE_INLINE Classes<T> classes_in(const Operand& operand) const {
    return {place.in<T>(operand), operand.class_stride};
  }

  FCE_INLINE T logit_at_target(const Label<float>& label, Classes<T> logits) const {
    return label.column >= 0 ? logits.first[label.column * logits.stride] : T{};
  }

  // Of a divisor in parts it has only this lane's, until `with_whole_divisor`.
  FCE_INLINE Upstream<K, float> upstream(const float* divisor_parts) const {
    const float* divisor = divisor_parts ? divisor_parts + threadIdx.x % kWarp : p.denominator;
    Upstream<K, float> out = {{}, divisor ? *divisor : 1.f};
    FCE_UNROLL
    for (int row = 0; row < kValues<K>; ++row) {
      if (exists) out.at[row] = read_upstream(p, (row * p.positions + index) * p.upstream_stride);
    }
    return out;
  }

  // Before anything else, since on Turing all that lives across an assertion is spilled.
  FCE_INLINE void assert_target() const {
    FCE_ASSERT((kHasTeacher<K> || !p.target || !is_leader() || !is_bad_target(p, target)) &&
               "target out of bounds");
  }

  FCE_INLINE void write_slice(const Stats<float>& stats, const Workspace& workspace) const {
    if (is_leader()) workspace.slices[index * gridDim.y + blockIdx.y] = stats;
  }

  // All threads of the block call this, once.
  FCE_INLINE void write(const Result<K, float>& result, const Label<float>& label, int prediction,
                        int group, const Workspace& workspace) const {
    Totals<float> totals = {};
    if (is_leader()) {
      write_result(p, index, result);
      if (K == Kind::kToken) p.prediction[index] = prediction;
      totals = {result.values[kLossRow], label.share()};
    }
    if (K == Kind::kToken || !p.total.data) return;
    if (group <= kWarp) totals = sum_block(totals);
    if (threadIdx.x == 0) workspace.totals[blockIdx.x] = totals;
  }

  FCE_INLINE Coefficients<float> saved_coefficients() const {
    float saved[kSavedRows<K>] = {};
    FCE_UNROLL
    for (int row = 0; row < kSavedRows<K>; ++row) {
      if (exists) saved[row] = saved_row<K>(p, row)[index];
    }
    const Label<float> own = label();
    return gradient_coefficients<K>(p, saved, own, upstream(nullptr));
  }
};

// All threads of the warp call this.
template <Kind K>
FCE_INLINE Upstream<K, float> with_whole_divisor(Upstream<K, float> upstream,
                                                 const Workspace& workspace) {
  FCE_NO_UNROLL
  for (int distance = kWarp / 2; workspace.divisor_parts && distance > 0; distance /= 2) {
    upstream.denominator += shuffle_xor(upstream.denominator, distance);
  }
  return upstream;
}

FCE_INLINE bool is_first_thread() { return (threadIdx.x | blockIdx.x | blockIdx.y) == 0; }

// The columns of this block.
struct Slice {
  int begin, end;
};

template <Pass P>
FCE_INLINE Slice slice_of(const Problem& p, const Shape& shape) {
  if (P == Pass::kTwoPass) return {0, p.classes};
  const int begin = blockIdx.y * shape.slice_classes, end = begin + shape.slice_classes;
  return {begin, end < p.classes ? end : p.classes};
}

// A lane for each slice of each position. Rows are sliced only when few, so one block usually holds
// them all, and then it writes the total too.
template <Kind K, class T>
FCE_KERNEL(kMaxThreads, 1)
merge_slices(const Problem p, int slices, int group_shift, Workspace workspace) {
  const Position<K, T> position(p, group_shift);
  const int group = 1 << group_shift;
  const bool has_slice = position.exists && position.lane < slices;
  const Stats<float> stats = merge_lanes<K>(
      p, has_slice ? workspace.slices[position.index * slices + position.lane] : no_stats<float>(),
      group);
  const Label<float> label = position.label();
  const T target_logit = position.logit_at_target(label, position.classes_in(p.logits));
  position.write(finalize<K>(p, stats, label, widen(target_logit)), label, stats.argmax, group,
                 workspace);
  if (p.total.data && gridDim.x == 1 && threadIdx.x == 0) {
    write_total(p, {workspace.totals[0].loss, workspace.totals[0].weight});
  }
}

constexpr int kLoads = 8;  // that a thread issues before it uses the first

// A block for each part of the mean's divisor. Their reader adds them, which saves a launch.
FCE_KERNEL(kMaxThreads, 1) count_divisor(const Problem p, Workspace workspace) {
  Totals<double> totals = {};
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  FCE_NO_UNROLL
  for (int64_t first = blockIdx.x * blockDim.x + threadIdx.x; first < p.positions;
       first += kLoads * step) {
    int64_t targets[kLoads];
    FCE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int64_t position = first + i * step;
      targets[i] = position < p.positions ? read_target(p, position) : p.ignore_index;
    }
    FCE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (targets[i] != p.ignore_index) totals.weight += share_of(p, targets[i], first + i * step);
    }
  }
  totals = sum_block(totals);
  if (threadIdx.x == 0) workspace.divisor_parts[blockIdx.x] = float(totals.weight);
}

// One block.
FCE_KERNEL(kMaxThreads, 1) sum_totals(const Problem p, unsigned count, Workspace workspace) {
  Totals<double> totals = {};
  FCE_NO_UNROLL
  for (unsigned first = threadIdx.x; first < count; first += kLoads * blockDim.x) {
    Totals<float> parts[kLoads] = {};
    FCE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const unsigned block = first + i * blockDim.x;
      if (block < count) parts[i] = workspace.totals[block];
    }
    FCE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      totals.loss += parts[i].loss;
      totals.weight += parts[i].weight;
    }
  }
  totals = sum_block(totals);
  if (threadIdx.x == 0) write_total(p, totals);
}

}  // namespace
}  // namespace fused_ce::cuda

// Cuts a problem into tasks and runs them on torch's thread pool.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/math.h"
#include "position.h"

namespace fused_ce::cpu {

// Batches depend on the shape alone, so the order of a reduction is the same on any number of
// threads.
class Schedule {
 public:
  Schedule(const Problem& p, const Kernels& kernels) : p_(p), kernels_(kernels) {
    const bool rows = classes_are_adjacent(p);
    // Small enough to be still in cache when forward goes on to write the gradient.
    const int fit = kBatchLogits / p.classes;
    batch_size_ = std::clamp(rows ? fit : 4 * fit / 64 * 64, rows ? 1 : 64, kMaxBatch);
    per_outer_ = (p.inner + batch_size_ - 1) / batch_size_;
    batches_ = p.outer * per_outer_;
    const int64_t worth = std::max<int64_t>(1, p.positions * p.classes / kLogitsPerThread);
    threads_ = worth == 1 ? 1 : std::min<int64_t>(worth, torch::stable::get_num_threads());
    const bool few = threads_ > 1 && batches_ < 4 * threads_ && batches_ % threads_ != 0;
    segments_ = rows && few ? (p.classes + kSegment - 1) / kSegment : 1;
  }

  double count_divisor() const {
    std::vector<Totals<double>> parts(batches_);
    run(batches_, [&](int64_t i, int64_t) {
      const Batch b = batch(i);
      double shares = 0;
      for (int64_t at = b.first; at < b.first + b.count; ++at) {
        shares += share_of(p_, read_target(p_, at), at);
      }
      parts[i].weight = shares;
    });
    return sum(parts).weight;
  }

  Totals<double> forward() const {
    if (segments_ > 1) return forward_by_segments();
    const bool keeps_exponentials = p_.gradient.data && p_.kind == Kind::kPlain &&
                                    classes_are_adjacent(p_) && p_.classes > kLongestShortRow &&
                                    p_.classes <= kernels_.longest_kept_row;
    const int64_t floats = keeps_exponentials ? batch_size_ * scratch_floats(p_.classes) : 0;
    const std::unique_ptr<float[]> scratch(floats ? new float[floats * threads_] : nullptr);
    std::vector<Totals<double>> parts(batches_);
    run(batches_, [&](int64_t i, int64_t thread) {
      parts[i] = kernels_.forward(p_, batch(i), nullptr, scratch.get() + thread * floats);
    });
    return sum(parts);
  }

  void backward() const {
    run(batches_ * segments_, [&](int64_t i, int64_t) {
      const int begin = int(i % segments_) * kSegment;
      const int end = segments_ == 1 ? p_.classes : std::min(begin + kSegment, p_.classes);
      kernels_.backward(p_, batch(i / segments_), begin, end);
    });
  }

 private:
  static constexpr int kBatchLogits = 16384;
  static constexpr int64_t kLogitsPerThread = 16384;

  const Problem& p_;
  Kernels kernels_;
  int batch_size_;
  int64_t per_outer_, batches_, threads_, segments_;

  Batch batch(int64_t i) const {
    const int64_t start = i % per_outer_ * batch_size_;
    return {i / per_outer_ * p_.inner + start,
            int(std::min<int64_t>(batch_size_, p_.inner - start))};
  }

  static Totals<double> sum(const std::vector<Totals<double>>& parts) {
    Totals<double> totals = {};
    for (const auto& part : parts) totals = {totals.loss + part.loss, totals.weight + part.weight};
    return totals;
  }

  Totals<double> forward_by_segments() const {
    std::vector<Partial> partials(p_.positions * segments_);
    run(partials.size(), [&](int64_t i, int64_t) {
      kernels_.compute_stats(p_, i / segments_, int(i % segments_), &partials[i]);
    });
    Problem loss_only = p_;
    loss_only.gradient.data = nullptr;
    std::vector<Totals<double>> parts(batches_);
    for (int64_t i = 0; i < batches_; ++i) {
      const Batch b = batch(i);
      parts[i] = kernels_.forward(loss_only, b, &partials[b.first * segments_], nullptr);
    }
    if (p_.gradient.data) backward();
    return sum(parts);
  }

  // Threads claim runs of tasks, because ignored rows make equal shares unequal work. The runs are
  // long so that two threads seldom fault on the same huge page.
  template <class Task>
  void run(int64_t tasks, Task task) const {
    if (threads_ == 1) {
      for (int64_t i = 0; i < tasks; ++i) task(i, 0);
      return;
    }
    const int64_t length = std::max<int64_t>(1, tasks / (4 * threads_));
    std::atomic<int64_t> next = 0;
    torch::stable::parallel_for(0, threads_, 1, [&](int64_t thread, int64_t) {
      for (int64_t start; (start = next.fetch_add(length)) < tasks;) {
        for (int64_t i = start; i < std::min(start + length, tasks); ++i) task(i, thread);
      }
    });
  }
};

// Faulting in a fresh gradient 4 KiB at a time costs more than computing it.
inline void ask_for_huge_pages(const Problem& p) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!p.gradient.data || p.gradient.data == p.logits.data) return;
  const uintptr_t bytes = p.positions * p.classes * bytes_of(p.gradient.dtype);
  const uintptr_t start = reinterpret_cast<uintptr_t>(p.gradient.data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fused_ce::cpu

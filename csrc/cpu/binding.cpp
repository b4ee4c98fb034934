// Registers the CPU kernels with the dispatcher, and picks the instruction set.
#include "binding.h"

#include <cmath>
#include <stdexcept>
#include <string>

#include "cpu/math.h"
#include "cpu/schedule.h"
#include "shards.h"

namespace fused_ce::cpu {
namespace {

// In the order of INSTRUCTION_SETS in fused_ce/_kernels/native.py.
enum Level : int64_t { kBaseline, kAvx2, kAvx512 };

Level best_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return avx512 ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

std::atomic<int64_t> level = best_level();

// Returns the level now in use. A negative limit changes nothing.
int64_t limit_level(int64_t limit) {
  if (limit >= 0) level = std::min<int64_t>(limit, best_level());
  return level;
}

Kernels kernels_for(const Problem& p) {
#ifdef __x86_64__
  if (level == kAvx512) return avx512_kernels(p.kind, p.logits.dtype);
  if (level == kAvx2) return avx2_kernels(p.kind, p.logits.dtype);
#endif
  return baseline_kernels(p.kind, p.logits.dtype);
}

struct Backend {
  static void forward(Problem p, const Tensor&) {
    ask_for_huge_pages(p);
    const Schedule schedule(p, kernels_for(p));
    if (p.gradient.data && p.mean_divisor) {
      *p.mean_divisor = float(schedule.count_divisor());
      p.denominator = p.mean_divisor;
    }
    const Totals<double> totals = schedule.forward();
    // A bad target has a NaN weight, so good calls never pay for this search.
    const bool suspect = std::isnan(totals.weight) && p.target && !p.teacher_stats;
    for (int64_t i = 0; suspect && i < p.positions; ++i) {
      if (is_bad_target(p, p.target[i])) {
        // Python sees an IndexError, with torch's words.
        throw std::out_of_range("Target " + std::to_string(p.target[i]) + " is out of bounds.");
      }
    }
    if (p.total.data) write_total(p, totals);
  }

  static void backward(const Problem& p, const Tensor&) {
    if (guess_was_right(p, true)) return;
    ask_for_huge_pages(p);
    Schedule(p, kernels_for(p)).backward();
  }

  static void pack(const Packing& packing, const Tensor&) {
    uint64_t checksum = 0;
    for (int64_t i = 0; i < packing.targets; ++i) checksum += checksum_term(packing, i);
    write_header(packing, checksum);
    std::copy_n(packing.stats, packing.floats, packing.message + kHeaderFloats);
  }

  // In the baseline instruction set, so that ranks on different processors get the same bits.
  static void merge(const Problem& p, const Messages& messages, const Tensor&) {
    for (int rank = 0; messages.have_headers && rank < messages.ranks; ++rank) {
      STD_TORCH_CHECK(agrees_with_the_rest(messages, rank),
                      "fused_ce: a rank failed, or the ranks' shards, options or targets differ");
    }
    Totals<double> totals = {};
    for (int64_t i = 0; i < p.positions; ++i) {
      const Totals<float> part = merge_ranks(p, messages, i);
      totals = {totals.loss + part.loss, totals.weight + part.weight};
    }
    if (p.total.data) write_total(p, totals);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce_cpu, CPU, m) { register_operators<Backend>(m); }

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cpu_limit_level(int limit) -> int");
  m.impl("cpu_limit_level", TORCH_BOX(&limit_level));
}

}  // namespace fused_ce::cpu

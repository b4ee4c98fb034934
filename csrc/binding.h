// The operators of a backend. fused_ce/_kernels has their schemas, and operators.py their meaning.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "binder.h"

namespace fused_ce {

// The first of a mixture's two reads, which writes only the statistics.
inline Problem normalisers_of(Problem p) {
  p.kind = Kind::kDivergence;
  p.values = p.total = {};
  p.mean_divisor = nullptr;
  return p;
}

// Backend has static `forward`, `backward`, `pack` and `merge`. Their last argument is a tensor on
// the device to run on.
template <class Backend>
struct Operators {
  static std::tuple<Tensor, Tensor, MaybeTensor, MaybeTensor> forward(
      std::string options, Tensor logits, MaybeTensor target, MaybeTensor soft_target,
      MaybeTensor weight, MaybeTensor sample_weight, MaybeTensor denominator, int64_t reduction,
      int64_t dtype) {
    const Options chosen = decode_options(options);
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, chosen);
    const Outputs out = b.allocate_outputs(Reduction(reduction), DType(dtype));
    if (!b.problem.positions) {  // in a compiled graph whose size depends on the data
      torch::stable::fill_(out.value, out.mean_divisor ? NAN : 0.);
      return {out.value, out.stats, out.mean_divisor, out.prediction};
    }
    // Reverse KL becomes forward KL, and a mixture is measured from the side that it is nearer to.
    if (chosen.task == kDivergenceTask && chosen.beta > 0.5) b.swap_roles();
    if (b.problem.kind == Kind::kMixture) Backend::forward(normalisers_of(b.problem), logits);
    Backend::forward(b.problem, logits);
    return {out.value, out.stats, out.mean_divisor, out.prediction};
  }

  static std::tuple<Tensor, Tensor, MaybeTensor, Tensor, Tensor> two_pass(
      std::string options, Tensor logits, MaybeTensor target, MaybeTensor soft_target,
      MaybeTensor weight, MaybeTensor sample_weight, MaybeTensor denominator, int64_t reduction,
      int64_t dtype, MaybeTensor guess, double host_guess) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator},
             decode_options(options));
    const Tensor gradient = b.allocate_gradient();
    const Outputs out = b.allocate_outputs(Reduction(reduction), DType(dtype));
    const Tensor saved_guess = b.bind_guess(guess, host_guess);
    STD_TORCH_CHECK(b.problem.positions, "fused_ce: logits must not be empty");
    Backend::forward(b.problem, logits);
    return {out.value, out.stats, out.mean_divisor, gradient, saved_guess};
  }

  static Tensor forward_into(std::string options, Tensor gradient, Tensor logits,
                             MaybeTensor target, MaybeTensor soft_target, MaybeTensor weight,
                             MaybeTensor sample_weight, MaybeTensor denominator, Tensor upstream) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator},
             decode_options(options));
    b.bind_gradient(gradient);
    b.bind_upstream(upstream);
    const Outputs out = b.allocate_outputs(Reduction::kNone);
    if (b.problem.positions) Backend::forward(b.problem, logits);
    return out.value;
  }

  static Tensor backward(std::string options, Tensor logits, MaybeTensor target,
                         MaybeTensor soft_target, MaybeTensor weight, MaybeTensor sample_weight,
                         MaybeTensor denominator, Tensor stats, Tensor upstream) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator},
             decode_options(options));
    const Tensor gradient = b.allocate_gradient();
    b.bind_upstream(upstream);
    b.bind_saved(stats);
    if (b.problem.positions) Backend::backward(b.problem, logits);
    return gradient;
  }

  static void backward_into(std::string options, Tensor gradient, Tensor logits, MaybeTensor target,
                            MaybeTensor soft_target, MaybeTensor weight, MaybeTensor sample_weight,
                            MaybeTensor denominator, Tensor stats, Tensor upstream,
                            MaybeTensor expected_upstream, MaybeTensor seen_upstream) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator},
             decode_options(options));
    b.bind_gradient(gradient);
    b.bind_upstream(upstream);
    b.bind_saved(stats);
    b.bind_guesses(expected_upstream, seen_upstream);
    if (b.problem.positions) Backend::backward(b.problem, logits);
  }

  static Tensor pack(std::string /*options*/, Tensor stats, Tensor target,
                     std::vector<int64_t> header) {
    STD_TORCH_CHECK(header.size() == kTargetsWord, "fused_ce: a header is given as five words");
    const Allocator allocator(stats);
    Packing packing = {};
    std::copy(header.begin(), header.end(), packing.words);
    packing.targets = target.numel();
    packing.target = allocator.flat<int64_t>(target, packing.targets, "target");
    packing.floats = stats.numel();
    packing.stats = allocator.flat<float>(stats, packing.floats, "stats");
    const Tensor message = allocator.allocate(packing.message, {kHeaderFloats + packing.floats});
    Backend::pack(packing, stats);
    return message;
  }

  static std::tuple<Tensor, Tensor, MaybeTensor> merge(std::string options, Tensor gathered,
                                                       Tensor target, MaybeTensor weight,
                                                       MaybeTensor sample_weight,
                                                       MaybeTensor denominator, int64_t reduction) {
    Messages messages;
    Binder b({gathered, target, std::nullopt, weight, sample_weight, denominator},
             decode_options(options), messages);
    const Outputs out = b.allocate_outputs(Reduction(reduction));
    Backend::merge(b.problem, messages, gathered);
    return {out.value, out.stats, out.mean_divisor};
  }
};

template <class Backend, class Library>
void register_operators(Library& m) {
  m.impl("forward", TORCH_BOX(&Operators<Backend>::forward));
  m.impl("two_pass", TORCH_BOX(&Operators<Backend>::two_pass));
  m.impl("forward_into", TORCH_BOX(&Operators<Backend>::forward_into));
  m.impl("backward", TORCH_BOX(&Operators<Backend>::backward));
  m.impl("backward_into", TORCH_BOX(&Operators<Backend>::backward_into));
  m.impl("pack", TORCH_BOX(&Operators<Backend>::pack));
  m.impl("merge", TORCH_BOX(&Operators<Backend>::merge));
}

}  // namespace fused_ce

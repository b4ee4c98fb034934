// The operators of a backend. fused_ce/_kernels/operators.py has their schemas and meaning.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "binder.h"

namespace fused_ce {

// The first of a mixture's two reads, which writes only the statistics.
inline Problem normalisers_of(Problem p) {
  p.kind = Kind::kDivergence;
  p.values = p.total = p.mean_divisor = nullptr;
  return p;
}

// Backend has static `forward`, `backward`, `pack` and `merge`. Their last argument is a tensor on
// the device to run on.
template <class Backend, class... Option>
struct OperatorsWith {
  using Results = std::tuple<Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;

  static Results forward(Tensor logits, MaybeTensor target, MaybeTensor soft_target,
                         MaybeTensor weight, MaybeTensor sample_weight, MaybeTensor denominator,
                         int64_t reduction, MaybeTensor upstream, Option... options) {
    const Options chosen = {options...};
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, chosen);
    const MaybeTensor gradient = upstream ? MaybeTensor(empty_like(logits)) : std::nullopt;
    if (gradient) b.bind_gradient(*gradient, *upstream);
    const Outputs out = b.allocate_outputs(Reduction(reduction));
    // Reverse KL becomes forward KL, and a mixture is measured from the side that it is nearer to.
    if (chosen.task == kDivergenceTask && chosen.beta > 0.5) b.swap_roles();
    if (b.problem.kind == Kind::kMixture) Backend::forward(normalisers_of(b.problem), logits);
    Backend::forward(b.problem, logits);
    return {out.value, out.stats, out.mean_divisor, out.prediction, gradient};
  }

  static Tensor forward_into(Tensor gradient, Tensor logits, MaybeTensor target,
                             MaybeTensor soft_target, MaybeTensor weight, MaybeTensor sample_weight,
                             MaybeTensor denominator, Tensor upstream, Option... options) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, {options...});
    b.bind_gradient(gradient, upstream);
    const Outputs out = b.allocate_outputs(Reduction::kNone);
    Backend::forward(b.problem, logits);
    return out.value;
  }

  static Tensor backward(Tensor logits, MaybeTensor target, MaybeTensor soft_target,
                         MaybeTensor weight, MaybeTensor sample_weight, MaybeTensor denominator,
                         Tensor stats, Tensor upstream, Option... options) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, {options...});
    const Tensor gradient = empty_like(logits);
    b.bind_gradient(gradient, upstream);
    b.bind_saved(stats, std::nullopt);
    Backend::backward(b.problem, logits);
    return gradient;
  }

  static void backward_into(Tensor gradient, Tensor logits, MaybeTensor target,
                            MaybeTensor soft_target, MaybeTensor weight, MaybeTensor sample_weight,
                            MaybeTensor denominator, Tensor stats, Tensor upstream,
                            MaybeTensor expected_upstream, Option... options) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, {options...});
    b.bind_gradient(gradient, upstream);
    b.bind_saved(stats, expected_upstream);
    Backend::backward(b.problem, logits);
  }

  static Tensor pack(Tensor stats, Tensor target, std::vector<int64_t> header) {
    STD_TORCH_CHECK(header.size() == kTargetsWord, "fused_ce: a header is given as five words");
    const Beside beside(stats);
    Packing packing = {};
    std::copy(header.begin(), header.end(), packing.words);
    packing.targets = target.numel();
    packing.target = beside.flat<int64_t>(target, packing.targets, "target");
    packing.floats = stats.numel();
    packing.stats = beside.flat<float>(stats, packing.floats, "stats");
    const Tensor message = beside.allocate(packing.message, {kHeaderFloats + packing.floats});
    Backend::pack(packing, stats);
    return message;
  }

  static std::tuple<Tensor, Tensor, MaybeTensor> merge(Tensor gathered, Tensor target,
                                                       MaybeTensor weight,
                                                       MaybeTensor sample_weight,
                                                       MaybeTensor denominator, int64_t reduction,
                                                       Option... options) {
    Messages messages;
    Binder b({gathered, target, std::nullopt, weight, sample_weight, denominator}, {options...},
             messages);
    const Outputs out = b.allocate_outputs(Reduction(reduction));
    Backend::merge(b.problem, messages, gathered);
    return {out.value, out.stats, out.mean_divisor};
  }
};

// The types of Options' fields.
template <class Backend>
using Operators = OperatorsWith<Backend, int64_t, int64_t, int64_t, int64_t, double, double, double,
                                double, double, double, double>;

template <class Backend, class Library>
void register_operators(Library& m, const std::string& backend) {
  m.impl((backend + "_forward").c_str(), TORCH_BOX(&Operators<Backend>::forward));
  m.impl((backend + "_forward_into").c_str(), TORCH_BOX(&Operators<Backend>::forward_into));
  m.impl((backend + "_backward").c_str(), TORCH_BOX(&Operators<Backend>::backward));
  m.impl((backend + "_backward_into").c_str(), TORCH_BOX(&Operators<Backend>::backward_into));
  m.impl((backend + "_pack").c_str(), TORCH_BOX(&Operators<Backend>::pack));
  m.impl((backend + "_merge").c_str(), TORCH_BOX(&Operators<Backend>::merge));
}

}  // namespace fused_ce

// The operators of a backend. src/fused_ce/_kernels/operators.py has their schemas and meaning.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "binder.h"

namespace fused_ce {

// Backend has `static void forward(const Problem&, const Tensor& logits)`, and `backward` alike.
template <class Backend, class... Option>
struct OperatorsWith {
  using Results = std::tuple<Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;

  static Results forward(Tensor logits, MaybeTensor target, MaybeTensor soft_target,
                         MaybeTensor weight, MaybeTensor sample_weight, MaybeTensor denominator,
                         int64_t reduction, MaybeTensor upstream, Option... options) {
    Binder b({logits, target, soft_target, weight, sample_weight, denominator}, {options...});
    const MaybeTensor gradient = upstream ? MaybeTensor(empty_like(logits)) : std::nullopt;
    if (gradient) b.bind_gradient(*gradient, *upstream);
    const Outputs out = b.allocate_outputs(Reduction(reduction));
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
}

}  // namespace fused_ce

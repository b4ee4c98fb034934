// Turns the operators' arguments into a Problem. fused_ce/_kernels/operators.py has the schemas.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "problem.h"

namespace fused_ce {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Checks every tensor against the logits, so that no operator call reaches out of bounds.
class Binder {
 public:
  Problem problem = {};

  explicit Binder(const Tensor& logits) : logits_(logits), device_(device_of(logits)) {
    const auto sizes = logits.sizes();
    const size_t rank = sizes.size();
    STD_TORCH_CHECK(rank == 2 || rank == 3, "fused_ce: logits must have 2 or 3 dimensions");
    STD_TORCH_CHECK(sizes[rank - 1] > 0 && sizes[rank - 1] <= kMaxClasses,
                    "fused_ce: the number of classes must be from 1 to 2^30");
    problem.outer = rank == 3 ? sizes[0] : 1;
    problem.inner = sizes[rank - 2];
    problem.classes = int(sizes[rank - 1]);
    problem.positions = problem.outer * problem.inner;
    STD_TORCH_CHECK(problem.positions > 0, "fused_ce: logits must not be empty");
    problem.logits = describe(logits);
    STD_TORCH_CHECK(problem.logits.class_stride == 1 || problem.logits.inner_stride == 1,
                    "fused_ce: classes or positions must be adjacent in memory");
  }

  void bind_inputs(const MaybeTensor& target, const MaybeTensor& soft_target,
                   const MaybeTensor& weight, const MaybeTensor& denominator,
                   const MaybeTensor& upstream, const MaybeTensor& gradient, int64_t task,
                   int64_t ignore_index, double smoothing, double scale, double softcap,
                   double z_loss, int64_t class_offset, int64_t total_classes) {
    Problem& p = problem;
    p.ignore_index = ignore_index;
    p.class_offset = class_offset;
    p.total_classes = total_classes ? total_classes : p.classes;
    STD_TORCH_CHECK(class_offset >= 0 && class_offset + p.classes <= p.total_classes,
                    "fused_ce: the logits' columns must lie inside the vocabulary");
    p.scale = float(scale);
    p.gain = float(softcap > 0 ? softcap : scale);
    p.tanh_scale = float(softcap > 0 ? scale / softcap : 0);
    p.gain_log2e = float((softcap > 0 ? softcap : scale) * 1.4426950408889634);
    p.confidence = float(1 - smoothing);
    p.smoothing_per_class = float(smoothing / double(p.total_classes));
    p.z_loss = float(z_loss);

    const bool general = soft_target || smoothing > 0 || softcap > 0;
    p.kind = task == kTokenTask        ? Kind::kToken
             : task == kDivergenceTask ? Kind::kDivergence
             : general                 ? Kind::kGeneral
                                       : Kind::kPlain;
    STD_TORCH_CHECK(soft_target || task != kDivergenceTask,
                    "fused_ce: KL needs the teacher's logits");

    if (soft_target) p.soft_target = like_logits(*soft_target, "soft_target");
    if (gradient) {
      p.gradient = like_logits(*gradient, "gradient");
      STD_TORCH_CHECK(upstream && p.gradient.dtype == p.logits.dtype,
                      "fused_ce: the gradient needs an upstream gradient and the logits' dtype");
      p.gradient.data = gradient->mutable_data_ptr();
      p.upstream_stride = upstream->dim() > 0;
      p.upstream =
          flat<float>(upstream, p.upstream_stride || is_token() ? values() : 1, "upstream");
    }
    p.target = flat<int64_t>(target, p.positions, "target");
    p.weight = flat<float>(weight, p.total_classes, "weight");
    p.denominator = flat<float>(denominator, 1, "denominator");
  }

  bool is_token() const { return problem.kind == Kind::kToken; }
  int64_t values() const { return (is_token() ? 3 : 1) * problem.positions; }

  template <class T>
  T* flat(const MaybeTensor& tensor, int64_t count, const char* name) const {
    if (!tensor) return nullptr;
    const ScalarType dtype = std::is_same_v<T, float> ? ScalarType::Float : ScalarType::Long;
    STD_TORCH_CHECK(tensor->scalar_type() == dtype && tensor->numel() == count &&
                        tensor->is_contiguous() && device_of(*tensor) == device_,
                    "fused_ce: ", name, " must be ", count, " contiguous ",
                    std::is_same_v<T, float> ? "float32" : "int64", " values beside the logits");
    return static_cast<T*>(const_cast<void*>(tensor->const_data_ptr()));
  }

 private:
  static constexpr int64_t kMaxClasses = 1 << 30;  // leaves room to step past the end in an int
  static constexpr int64_t kTokenTask = 1, kDivergenceTask = 2;
  const Tensor& logits_;
  int device_;

  static int device_of(const Tensor& tensor) {
    return tensor.is_cpu() ? -1 : tensor.get_device_index();
  }

  // The stride of a dimension of size 1 means nothing, so it is given a harmless value.
  Operand describe(const Tensor& tensor) const {
    const ScalarType type = tensor.scalar_type();
    STD_TORCH_CHECK(
        type == ScalarType::Float || type == ScalarType::BFloat16 || type == ScalarType::Half,
        "fused_ce: the kernels take float32, bfloat16 and float16");
    const auto strides = tensor.strides();
    const size_t rank = strides.size();
    return {const_cast<void*>(tensor.const_data_ptr()),
            type == ScalarType::Float      ? DType::kFloat32
            : type == ScalarType::BFloat16 ? DType::kBFloat16
                                           : DType::kHalf,
            rank == 3 ? strides[0] : 0, strides[rank - 2],
            problem.classes == 1 ? 1 : strides[rank - 1]};
  }

  Operand like_logits(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(tensor.sizes().equals(logits_.sizes()) && device_of(tensor) == device_,
                    "fused_ce: ", name, " must have the logits' shape and device");
    const Operand operand = describe(tensor);
    STD_TORCH_CHECK(
        problem.logits.class_stride == 1 ? operand.class_stride == 1 : operand.inner_stride == 1,
        "fused_ce: ", name, " must have the logits' innermost dimension");
    return operand;
  }
};

using Runner = void (*)(const Problem&, const Tensor& logits);

template <Runner Run>
void forward_operator(Tensor logits, MaybeTensor target, MaybeTensor soft_target,
                      MaybeTensor weight, MaybeTensor denominator, MaybeTensor upstream,
                      MaybeTensor gradient, Tensor stats, Tensor value, MaybeTensor mean_divisor,
                      MaybeTensor prediction, int64_t task, int64_t ignore_index, double smoothing,
                      double scale, double softcap, double z_loss, int64_t class_offset,
                      int64_t total_classes) {
  Binder b(logits);
  b.bind_inputs(target, soft_target, weight, denominator, upstream, gradient, task, ignore_index,
                smoothing, scale, softcap, z_loss, class_offset, total_classes);
  Problem& p = b.problem;
  STD_TORCH_CHECK(
      !gradient || (task == 0 && !mean_divisor),
      "fused_ce: forward writes a gradient only for cross-entropy with a known divisor");
  STD_TORCH_CHECK(b.is_token() == prediction.has_value(),
                  "fused_ce: a prediction goes with token statistics");
  p.stats = b.flat<float>(stats, 4 * p.positions, "stats");
  if (value.dim() > 0 || b.is_token()) {
    p.values = b.flat<float>(value, b.values(), "value");
  } else {
    p.total = b.flat<float>(value, 1, "value");
  }
  p.mean_divisor = b.flat<float>(mean_divisor, 1, "mean_divisor");
  p.prediction = b.flat<int64_t>(prediction, p.positions, "prediction");
  Run(p, logits);
}

template <Runner Run>
void backward_operator(Tensor logits, MaybeTensor target, MaybeTensor soft_target,
                       MaybeTensor weight, MaybeTensor denominator, Tensor upstream,
                       Tensor gradient, Tensor stats, MaybeTensor expected_upstream, int64_t task,
                       int64_t ignore_index, double smoothing, double scale, double softcap,
                       double z_loss, int64_t class_offset, int64_t total_classes) {
  Binder b(logits);
  b.bind_inputs(target, soft_target, weight, denominator, upstream, gradient, task, ignore_index,
                smoothing, scale, softcap, z_loss, class_offset, total_classes);
  Problem& p = b.problem;
  p.stats = b.flat<float>(stats, 4 * p.positions, "stats");
  p.expected_upstream = b.flat<float>(expected_upstream, 1, "expected_upstream");
  Run(p, logits);
}

}  // namespace fused_ce

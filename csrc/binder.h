// Turns an operator's arguments into a Problem, and allocates its results.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>

#include "problem.h"

namespace fused_ce {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// These four mirror src/fused_ce/_kernels/operators.py.
enum Task : int64_t { kCrossEntropyTask, kTokenStatsTask, kDivergenceTask };
enum class Reduction : int64_t { kMean, kSum, kNone };

struct Inputs {
  const Tensor& logits;
  const MaybeTensor &target, &soft_target, &weight, &sample_weight, &denominator;
};

struct Options {
  int64_t task, ignore_index, class_offset, total_classes;
  double label_smoothing, logit_scale, softcap, z_loss, beta, teacher_scale, teacher_softcap;
};

struct Outputs {
  Tensor value, stats;
  MaybeTensor mean_divisor, prediction;
};

// Checks every tensor against the logits, so that no operator call reaches out of bounds.
class Binder {
 public:
  Problem problem = {};

  Binder(const Inputs& in, const Options& options)
      : logits_(in.logits), device_(device_of(in.logits)) {
    Problem& p = problem;
    bind_logits();
    bind_options(options, in.soft_target.has_value());
    if (in.soft_target) p.soft_target = like_logits(*in.soft_target, "soft_target");
    p.target = flat<int64_t>(in.target, p.positions, "target");
    p.weight = flat<float>(in.weight, p.total_classes, "weight");
    p.sample_weight = flat<float>(in.sample_weight, p.positions, "sample_weight");
    p.denominator = flat<float>(in.denominator, 1, "denominator");
  }

  void bind_gradient(const Tensor& gradient, const Tensor& upstream) {
    Problem& p = problem;
    p.gradient = like_logits(gradient, "gradient");
    STD_TORCH_CHECK(p.gradient.dtype == p.logits.dtype,
                    "fused_ce: the gradient must have the logits' dtype");
    p.gradient.data = gradient.mutable_data_ptr();
    p.upstream_stride = upstream.dim() > 0;
    const int64_t count = is_token() ? 3 * p.positions : p.upstream_stride ? p.positions : 1;
    p.upstream = flat<float>(upstream, count, "upstream");
  }

  void bind_saved(const Tensor& stats, const MaybeTensor& expected_upstream) {
    problem.stats = flat<float>(stats, stat_rows() * problem.positions, "stats");
    problem.expected_upstream = flat<float>(expected_upstream, 1, "expected_upstream");
  }

  Outputs allocate_outputs(Reduction reduction) {
    Problem& p = problem;
    const bool reduces = reduction != Reduction::kNone;
    const bool counts = reduction == Reduction::kMean && !p.denominator;
    STD_TORCH_CHECK(
        !p.gradient.data || (task_ == kCrossEntropyTask && !counts),
        "fused_ce: forward writes a gradient only for cross-entropy with a known divisor");
    STD_TORCH_CHECK(!(is_token() && reduces), "fused_ce: token statistics have no reduction");
    return {reduces      ? allocate(p.total, {})
            : is_token() ? allocate(p.values, {3, p.positions})
                         : allocate(p.values, {p.positions}),
            allocate(p.stats, {stat_rows(), p.positions}),
            counts ? MaybeTensor(allocate(p.mean_divisor, {})) : std::nullopt,
            is_token() ? MaybeTensor(allocate(p.prediction, {p.positions})) : std::nullopt};
  }

 private:
  static constexpr int64_t kMaxClasses = 1 << 30;  // leaves room to step past the end in an int
  const Tensor& logits_;
  int device_;
  int64_t task_;

  bool is_token() const { return task_ == kTokenStatsTask; }
  int64_t stat_rows() const { return task_ == kDivergenceTask ? 6 : 4; }

  static int device_of(const Tensor& tensor) {
    return tensor.is_cpu() ? -1 : tensor.get_device_index();
  }

  void bind_logits() {
    Problem& p = problem;
    const auto sizes = logits_.sizes();
    const size_t rank = sizes.size();
    STD_TORCH_CHECK(rank == 2 || rank == 3, "fused_ce: logits must have 2 or 3 dimensions");
    STD_TORCH_CHECK(sizes[rank - 1] > 0 && sizes[rank - 1] <= kMaxClasses,
                    "fused_ce: the number of classes must be from 1 to 2^30");
    p.outer = rank == 3 ? sizes[0] : 1;
    p.inner = sizes[rank - 2];
    p.classes = int(sizes[rank - 1]);
    p.positions = p.outer * p.inner;
    STD_TORCH_CHECK(p.positions > 0, "fused_ce: logits must not be empty");
    p.logits = describe(logits_);
    STD_TORCH_CHECK(p.logits.class_stride == 1 || p.logits.inner_stride == 1,
                    "fused_ce: classes or positions must be adjacent in memory");
  }

  void bind_options(const Options& o, bool soft) {
    Problem& p = problem;
    task_ = o.task;
    p.ignore_index = o.ignore_index;
    p.class_offset = o.class_offset;
    p.total_classes = o.total_classes ? o.total_classes : p.classes;
    STD_TORCH_CHECK(p.class_offset >= 0 && p.class_offset + p.classes <= p.total_classes,
                    "fused_ce: the logits' columns must lie inside the vocabulary");
    const bool capped = o.softcap > 0;
    const double gain = capped ? o.softcap : o.logit_scale;
    p.scale = float(o.logit_scale);
    p.gain = float(gain);
    p.tanh_scale = float(capped ? o.logit_scale / o.softcap : 0);
    p.gain_log2e = float(gain * 1.4426950408889634);
    p.confidence = float(1 - o.label_smoothing);
    p.smoothing_per_class = float(o.label_smoothing / double(p.total_classes));
    p.z_loss = float(o.z_loss);
    p.kind = o.task == kTokenStatsTask                 ? Kind::kToken
             : o.task == kDivergenceTask               ? Kind::kDivergence
             : soft || o.label_smoothing > 0 || capped ? Kind::kGeneral
                                                       : Kind::kPlain;
    STD_TORCH_CHECK(soft || o.task != kDivergenceTask, "fused_ce: KL needs the teacher's logits");
  }

  template <class T>
  T* flat(const Tensor& tensor, int64_t count, const char* name) const {
    const ScalarType dtype = std::is_same_v<T, float> ? ScalarType::Float : ScalarType::Long;
    STD_TORCH_CHECK(tensor.scalar_type() == dtype && tensor.numel() == count &&
                        tensor.is_contiguous() && device_of(tensor) == device_,
                    "fused_ce: ", name, " must be ", count, " contiguous ",
                    std::is_same_v<T, float> ? "float32" : "int64", " values beside the logits");
    return static_cast<T*>(const_cast<void*>(tensor.const_data_ptr()));
  }

  template <class T>
  T* flat(const MaybeTensor& tensor, int64_t count, const char* name) const {
    return tensor ? flat<T>(*tensor, count, name) : nullptr;
  }

  // Of up to two dimensions. Not by new_empty, whose boxed call would show in a small batch's time.
  template <class T>
  Tensor allocate(T*& data, std::initializer_list<int64_t> sizes) const {
    const int64_t strides[] = {sizes.size() == 2 ? sizes.begin()[1] : 1, 1};
    const int32_t dtype =
        std::is_same_v<T, float> ? aoti_torch_dtype_float32() : aoti_torch_dtype_int64();
    int32_t device_type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(logits_.get(), &device_type));
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, dtype,
                                                    device_type, device_, &handle));
    const Tensor tensor(handle);
    data = static_cast<T*>(tensor.mutable_data_ptr());
    return tensor;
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

}  // namespace fused_ce

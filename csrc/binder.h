// Turns an operator's arguments into a Problem, and allocates its results.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "allocator.h"
#include "messages.h"
#include "problem.h"

namespace fused_ce {

// These four mirror fused_ce/_kernels/arguments.py.
enum Task : int64_t { kCrossEntropyTask, kTokenStatsTask, kDivergenceTask };
enum class Reduction : int64_t { kMean, kSum, kNone };

struct Inputs {
  const Tensor& logits;
  const MaybeTensor &target, &soft_target, &weight, &sample_weight, &denominator;
};

struct Options {
  int64_t task, ignore_index, class_offset, total_classes;
  double label_smoothing, logit_scale, softcap, z_loss;
  double beta, one_minus_beta, teacher_scale, teacher_softcap, temperature;
};

// The options cross the operator boundary as one argument: their bytes, in hexadecimal.
inline Options decode_options(const std::string& digits) {
  STD_TORCH_CHECK(digits.size() == 2 * sizeof(Options),
                  "fused_ce: the library was built from another version. Reinstall fused_ce");
  const auto value = [](char digit) { return (digit & 15) + 9 * (digit >> 6); };
  Options options;
  auto* bytes = reinterpret_cast<unsigned char*>(&options);
  for (size_t i = 0; i < sizeof options; ++i) {
    bytes[i] = value(digits[2 * i]) * 16 + value(digits[2 * i + 1]);
  }
  return options;
}

struct Outputs {
  Tensor value, stats;
  MaybeTensor mean_divisor, prediction;
};

// Checks every tensor against the logits, so that no operator call reaches out of bounds.
class Binder {
 public:
  Problem problem = {};

  Binder(const Inputs& in, const Options& options)
      : logits_(in.logits), allocator_(in.logits), options_(options) {
    bind_logits();
    if (in.soft_target) problem.soft_target = like_logits(*in.soft_target, "soft_target");
    bind_rest(in, options.total_classes ? options.total_classes : problem.classes);
  }

  // For a merge, which has the ranks' messages in the place of logits, and no columns.
  Binder(const Inputs& in, const Options& options, Messages& messages)
      : logits_(in.logits), allocator_(in.logits), options_(options) {
    Problem& p = problem;
    STD_TORCH_CHECK(options.task == kCrossEntropyTask, "fused_ce: only cross-entropy is merged");
    p.outer = 1;
    p.positions = p.inner = in.target->numel();
    STD_TORCH_CHECK(p.positions > 0, "fused_ce: target must not be empty");
    const auto sizes = logits_.sizes();
    const int64_t bare = stat_rows() * p.positions;
    STD_TORCH_CHECK(sizes.size() == 2 && sizes[0] > 0 && sizes[0] <= INT32_MAX &&
                        (sizes[1] == bare || sizes[1] == kHeaderFloats + bare),
                    "fused_ce: messages must be a row for each rank, with ", bare, " statistics");
    messages = {allocator_.flat<float>(logits_, logits_.numel(), "messages"), sizes[1],
                int(sizes[0]), sizes[1] > bare};
    STD_TORCH_CHECK(!messages.have_headers || reinterpret_cast<uintptr_t>(messages.data) % 8 == 0,
                    "fused_ce: messages must be aligned for their int64 headers");
    const int64_t any_size = in.weight ? in.weight->numel() : INT64_MAX;
    bind_rest(in, options.total_classes ? options.total_classes : any_size);
  }

  // A divergence has the same value with the two sides exchanged, and 1 - beta.
  void swap_roles() {
    std::swap(problem.logits, problem.soft_target);
    std::swap(problem.stats, problem.teacher_stats);
    std::swap(options_.logit_scale, options_.teacher_scale);
    std::swap(options_.softcap, options_.teacher_softcap);
    std::swap(options_.beta, options_.one_minus_beta);
    bind_options();
  }

  void bind_gradient(const Tensor& gradient) {
    Problem& p = problem;
    p.gradient = like_logits(gradient, "gradient");
    STD_TORCH_CHECK(p.gradient.dtype == p.logits.dtype,
                    "fused_ce: the gradient must have the logits' dtype");
    p.gradient.data = gradient.mutable_data_ptr();
  }

  Tensor allocate_gradient() {
    const Tensor gradient = allocator_.allocate_like_first();
    bind_gradient(gradient);
    return gradient;
  }

  void bind_upstream(const Tensor& upstream) {
    Problem& p = problem;
    p.upstream_stride = upstream.dim() > 0;
    const int64_t count = is_token() ? 3 * p.positions : p.upstream_stride ? p.positions : 1;
    p.upstream = allocator_.numbers(upstream, count, "upstream");
  }

  // Returns the tensor in which forward saves the guess. Comes after allocate_outputs.
  Tensor bind_guess(const MaybeTensor& guess, double host_guess) {
    Problem& p = problem;
    STD_TORCH_CHECK(p.total.data, "fused_ce: only a reduced loss has its gradient guessed");
    p.upstream = allocator_.numbers(guess, 1, "guess");
    p.host_upstream = float(host_guess);
    return allocator_.allocate(p.saved_guess, {}, p.total.dtype);
  }

  void bind_saved(const Tensor& stats) {
    bind_stats(allocator_.flat<float>(stats, stat_rows() * problem.positions, "stats"));
  }

  void bind_guesses(const MaybeTensor& expected_upstream, const MaybeTensor& seen_upstream) {
    problem.expected_upstream = allocator_.numbers(expected_upstream, 1, "expected_upstream");
    problem.seen_upstream = allocator_.numbers(seen_upstream, 1, "seen_upstream");
  }

  Outputs allocate_outputs(Reduction reduction, DType dtype = DType::kFloat32) {
    Problem& p = problem;
    const bool reduces = reduction != Reduction::kNone;
    const bool counts = reduction == Reduction::kMean && !p.denominator;
    STD_TORCH_CHECK(dtype >= DType::kFloat32 && dtype <= DType::kHalf,
                    "fused_ce: a dtype is 0, 1 or 2");
    STD_TORCH_CHECK(!p.gradient.data || options_.task == kCrossEntropyTask,
                    "fused_ce: forward writes a gradient only for cross-entropy");
    STD_TORCH_CHECK(!(is_token() && reduces), "fused_ce: token statistics have no reduction");
    const Tensor stats = allocator_.allocate(p.stats, {stat_rows(), p.positions});
    bind_stats(p.stats);
    return {
        reduces      ? allocator_.allocate(p.total, {}, dtype)
        : is_token() ? allocator_.allocate(p.values, {3, p.positions}, dtype)
                     : allocator_.allocate(p.values, {p.positions}, dtype),
        stats, counts ? MaybeTensor(allocator_.allocate(p.mean_divisor, {})) : std::nullopt,
        is_token() ? MaybeTensor(allocator_.allocate(p.prediction, {p.positions})) : std::nullopt};
  }

 private:
  static constexpr int64_t kMaxClasses = 1 << 30;  // leaves room to step past the end in an int
  const Tensor& logits_;
  Allocator allocator_;
  Options options_;

  bool is_token() const { return options_.task == kTokenStatsTask; }
  bool is_divergence() const { return options_.task == kDivergenceTask; }
  int64_t stat_rows() const { return is_divergence() ? 6 : 4; }

  void bind_stats(float* stats) {
    problem.stats = stats;
    if (is_divergence()) problem.teacher_stats = stats + 3 * problem.positions;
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
    p.logits = describe(logits_);
    STD_TORCH_CHECK(p.logits.class_stride == 1 || p.logits.inner_stride == 1 || !p.positions,
                    "fused_ce: classes or positions must be adjacent in memory");
  }

  void bind_rest(const Inputs& in, int64_t total_classes) {
    Problem& p = problem;
    p.total_classes = total_classes;
    p.class_offset = p.classes ? options_.class_offset : 0;
    STD_TORCH_CHECK(p.class_offset >= 0 && p.class_offset + p.classes <= p.total_classes,
                    "fused_ce: the logits' columns must lie inside the vocabulary");
    STD_TORCH_CHECK(in.soft_target || !is_divergence(), "fused_ce: KL needs the teacher's logits");
    STD_TORCH_CHECK(options_.beta >= 0 && options_.beta <= 1, "fused_ce: beta must be from 0 to 1");
    bind_options();
    p.target = allocator_.flat<int64_t>(in.target, p.positions, "target");
    p.weight = allocator_.flat<float>(in.weight, p.total_classes, "weight");
    p.sample_weight = allocator_.flat<float>(in.sample_weight, p.positions, "sample_weight");
    p.denominator = allocator_.flat<float>(in.denominator, 1, "denominator");
  }

  // One side's logit, as gain * u.
  struct Transform {
    double gain, tanh_scale;

    Transform(double scale, double softcap)
        : gain(softcap > 0 ? softcap : scale), tanh_scale(softcap > 0 ? scale / softcap : 0) {}
  };

  void bind_options() {
    constexpr double kLog2OfE = 1.4426950408889634;
    Problem& p = problem;
    const Options& o = options_;
    const Transform own(o.logit_scale, o.softcap), teacher(o.teacher_scale, o.teacher_softcap);
    p.ignore_index = o.ignore_index;
    p.scale = float(o.logit_scale);
    p.gain = float(own.gain);
    p.tanh_scale = float(own.tanh_scale);
    p.gain_log2e = float(own.gain * kLog2OfE);
    p.max_lag = float(1 / own.gain);
    p.teacher_tanh_scale = float(teacher.tanh_scale);
    p.teacher_gain_log2e = float(teacher.gain * kLog2OfE);
    p.teacher_max_lag = float(1 / teacher.gain);
    p.gain_ratio = float(teacher.gain / own.gain);
    p.beta = float(o.beta);
    // At 0 it would mean reverse KL, whose gradient is not scaled by it.
    p.one_minus_beta = o.one_minus_beta ? std::max(float(o.one_minus_beta), 1e-37f) : 0.f;
    p.confidence = float(1 - o.label_smoothing);
    p.smoothing_per_class = float(o.label_smoothing / double(p.total_classes));
    p.z_loss = float(o.z_loss);
    p.dense = p.soft_target.data || o.label_smoothing > 0;
    const bool general = p.dense || o.softcap > 0;
    p.kind = is_token()        ? Kind::kToken
             : is_divergence() ? (o.beta == 0 ? Kind::kDivergence : Kind::kMixture)
             : general         ? Kind::kGeneral
                               : Kind::kPlain;
  }

  // The stride of a dimension of size 1 means nothing, so it is given a harmless value.
  Operand describe(const Tensor& tensor) const {
    const DType dtype = dtype_of(tensor);
    const auto strides = tensor.strides();
    const size_t rank = strides.size();
    return {const_cast<void*>(tensor.const_data_ptr()), dtype, rank == 3 ? strides[0] : 0,
            strides[rank - 2], problem.classes == 1 ? 1 : strides[rank - 1]};
  }

  Operand like_logits(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(tensor.sizes().equals(logits_.sizes()) && allocator_.holds(tensor),
                    "fused_ce: ", name, " must have the logits' shape and device");
    const Operand operand = describe(tensor);
    STD_TORCH_CHECK(
        problem.logits.class_stride == 1 ? operand.class_stride == 1 : operand.inner_stride == 1,
        "fused_ce: ", name, " must have the logits' innermost dimension");
    return operand;
  }
};

}  // namespace fused_ce

// Launches the kernels. Built once per dtype, named by FUSED_CE_ELEMENT, so that builds overlap.
#include "cuda/rows.cuh"
#include "cuda/walks.cuh"

// The float build also has the kernels that read no logits.
#define FCE_PASTE(a, b) a##b
#define FCE_IS_FLOAT(element) FCE_PASTE(FCE_IS_FLOAT_, element)
#define FCE_IS_FLOAT_float 1
#if FCE_IS_FLOAT(FUSED_CE_ELEMENT)
#include "cuda/shards.cuh"
#endif

namespace fused_ce::cuda {
namespace {

template <class T>
Shape shape_for(const Problem& p, Pass pass, const Context& context) {
  return choose_shape(p, sizeof(T), pass, {multiprocessors(), shared_bytes_limit()},
                      context.tuning);
}

template <Kind K, class T, Pass P>
void launch_pass(const Problem& p, const Shape& shape, Workspace workspace, void* stream) {
  // Only the general kind is built both with and without a second operand.
  const auto rows = reads_logits_alone(p) ? rows_kernel<K, T, P, !kHasTeacher<K>> : rows_kernel < K,
             T, P, !kHasTeacher<K> && K != Kind::kGeneral > ;
  const auto kernel = shape.rows ? rows : walks_kernel<K, T, P>;
  // Always the device's limit, so that calls from two threads cannot lower it for each other.
  if (shape.shared_bytes > 48 * 1024 - kStaticShared) {
    allow_shared_bytes(kernel, shared_bytes_limit() - kStaticShared);
  }
  launch(kernel, shape.blocks, shape.slices, shape.threads, shape.shared_bytes, stream, p, shape,
         workspace);
}

void finish_total(const Problem& p, unsigned blocks, Workspace workspace, void* stream) {
  const int threads = blocks > 8 * kSmallBlock ? kMaxThreads : kSmallBlock;
  if (p.total.data) launch(sum_totals, 1, 1, threads, 0, stream, p, blocks, workspace);
}

// Several blocks share each row, and a second kernel merges them.
template <Kind K, class T>
void forward_in_slices(const Problem& p, const Shape& shape, const Context& context) {
  const int group_shift = log2_above(shape.slices);
  const int64_t lanes = p.positions << group_shift;
  const int threads = lanes > kMaxThreads ? kSmallBlock : int(divide_up(lanes, kWarp)) * kWarp;
  const unsigned blocks = grid_size(divide_up(lanes, threads));
  const size_t bytes =
      blocks * sizeof(Totals<float>) + p.positions * shape.slices * sizeof(Stats<float>);
  auto* totals = static_cast<Totals<float>*>(context.workspace(bytes));
  const Workspace workspace = {totals, reinterpret_cast<Stats<float>*>(totals + blocks)};

  launch_pass<K, T, Pass::kForward>(p, shape, workspace, context.stream);
  launch(merge_slices<K, T>, blocks, 1, threads, 0, context.stream, p, shape.slices, group_shift,
         workspace);
  if (blocks > 1) finish_total(p, blocks, workspace, context.stream);
}

template <Kind K, class T>
void forward_alone(const Problem& p, const Context& context) {
  const Shape shape = shape_for<T>(p, Pass::kForward, context);
  if (shape.slices > 1) return forward_in_slices<K, T>(p, shape, context);
  void* memory = p.total.data ? context.workspace(shape.blocks * sizeof(Totals<float>)) : nullptr;
  const Workspace workspace = {static_cast<Totals<float>*>(memory)};
  launch_pass<K, T, Pass::kForward>(p, shape, workspace, context.stream);
  finish_total(p, shape.blocks, workspace, context.stream);
}

template <Kind K, class T>
void forward_with_gradient(const Problem& p, const Context& context) {
  const Shape shape = shape_for<T>(p, Pass::kTwoPass, context);
  // No block knows a sliced row's statistics. Such rows are few, so backward finds them in cache.
  if (shape.slices > 1) {
    forward_alone<K, T>(p, context);
    Problem counted = p;
    if (p.mean_divisor) counted.denominator = p.mean_divisor;
    return backward<T>(counted, context);
  }
  Workspace workspace = {};
  if (p.total.data) {
    const size_t bytes = shape.blocks * sizeof(Totals<float>) + kWarp * sizeof(float);
    workspace.totals = static_cast<Totals<float>*>(context.workspace(bytes));
  }
  if (p.mean_divisor) {
    workspace.divisor_parts = reinterpret_cast<float*>(workspace.totals + shape.blocks);
    const int threads = p.positions > kLoads * kWarp * kWarp ? kMaxThreads : kWarp;
    launch(count_divisor, kWarp, 1, threads, 0, context.stream, p, workspace);
  }
  launch_pass<K, T, Pass::kTwoPass>(p, shape, workspace, context.stream);
  finish_total(p, shape.blocks, workspace, context.stream);
}

template <Kind K, class T>
void forward_as(const Problem& p, const Context& context) {
  if constexpr (kIsCrossEntropy<K>) {
    if (p.gradient.data) return forward_with_gradient<K, T>(p, context);
  }
  forward_alone<K, T>(p, context);
}

}  // namespace

template <class T>
void forward(const Problem& p, const Context& context) {
  with_kind(p.kind, [&](auto kind) { forward_as<decltype(kind)::value, T>(p, context); });
}

template <class T>
void backward(const Problem& p, const Context& context) {
  const Shape shape = shape_for<T>(p, Pass::kBackward, context);
  with_kind(p.kind, [&](auto kind) {
    launch_pass<decltype(kind)::value, T, Pass::kBackward>(p, shape, {}, context.stream);
  });
}

template void forward<FUSED_CE_ELEMENT>(const Problem&, const Context&);
template void backward<FUSED_CE_ELEMENT>(const Problem&, const Context&);

#if FCE_IS_FLOAT(FUSED_CE_ELEMENT)
void pack_message(const Packing& packing, const Context& context) {
  const unsigned blocks = grid_size(1 + divide_up(packing.floats, kMaxThreads));
  launch(pack_kernel, blocks, 1, kMaxThreads, 0, context.stream, packing);
}

void merge_messages(const Problem& p, const Messages& messages, const Context& context) {
  const unsigned blocks = grid_size(divide_up(p.positions, kSmallBlock));
  void* memory = p.total.data ? context.workspace(blocks * sizeof(Totals<float>)) : nullptr;
  const Workspace workspace = {static_cast<Totals<float>*>(memory)};
  launch(merge_kernel, blocks, 1, kSmallBlock, 0, context.stream, p, messages, workspace);
  finish_total(p, blocks, workspace, context.stream);
}

void require_device_code() { require_code(sum_totals); }
#endif

}  // namespace fused_ce::cuda

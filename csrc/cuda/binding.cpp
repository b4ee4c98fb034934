// Registers the CUDA kernels with the dispatcher.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/runner.h"

namespace fused_ce::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

template <bool Forward>
void run(const Problem& p, const Tensor& logits) {
  STD_TORCH_CHECK(logits.is_cuda(), "fused_ce: the logits must be on a GPU");
  const DeviceGuard guard(logits.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(logits.get_device_index(), &stream));
  run_on_stream<Forward>(p, logits, stream);
}

void require_code(int64_t device) {
  const DeviceGuard guard{int32_t(device)};
  require_device_code<float>();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce, CUDA, m) {
  m.impl("cuda_forward", TORCH_BOX(&forward_operator<run<true>>));
  m.impl("cuda_backward", TORCH_BOX(&backward_operator<run<false>>));
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cuda_require_code(int device) -> ()");
  m.impl("cuda_require_code", TORCH_BOX(&require_code));
  m.def("cuda_force_tuning(int threads, int shared_kib) -> ()");
  m.impl("cuda_force_tuning", TORCH_BOX(&force_tuning));
}

}  // namespace fused_ce::cuda

// Registers the CUDA kernels with the dispatcher.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/runner.h"

namespace fused_ce::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

struct Backend {
  template <bool Forward>
  static void run(const Problem& p, const Tensor& logits) {
    STD_TORCH_CHECK(logits.is_cuda(), "fused_ce: the logits must be on a GPU");
    const auto device = logits.get_device_index();
    const DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    run_on_stream<Forward>(p, logits, device, stream);
  }

  static constexpr auto forward = run<true>, backward = run<false>;
};

void require_code(int64_t device) {
  const DeviceGuard guard{int32_t(device)};
  require_device_code<float>();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce, CUDA, m) { register_operators<Backend>(m, "cuda"); }

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cuda_require_code(int device) -> ()");
  m.impl("cuda_require_code", TORCH_BOX(&require_code));
  register_launch_tables(m, "cuda");
}

}  // namespace fused_ce::cuda

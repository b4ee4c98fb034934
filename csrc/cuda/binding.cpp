// Registers the CUDA kernels with the dispatcher.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/runner.h"

namespace fused_ce::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

struct Queue {
  const int32_t device;
  const DeviceGuard guard;
  void* stream = nullptr;

  explicit Queue(const Tensor& like) : device(device_of(like)), guard(device) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  }

  static int32_t device_of(const Tensor& like) {
    STD_TORCH_CHECK(like.is_cuda(), "fused_ce: the logits must be on a GPU");
    return like.get_device_index();
  }
};

void require_code(int64_t device) {
  const DeviceGuard guard{int32_t(device)};
  require_device_code();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce_cuda, CUDA, m) { register_operators<BackendOn<Queue>>(m); }

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cuda_require_code(int device) -> ()");
  m.impl("cuda_require_code", TORCH_BOX(&require_code));
  register_launch_tables(m, "cuda");
}

}  // namespace fused_ce::cuda

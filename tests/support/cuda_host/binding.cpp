// Registers the CUDA kernels, built for the host, as operators on CPU tensors.
#include "cuda/runner.h"
#include "fibres.h"

namespace fused_ce::cuda {
namespace {

struct Queue {
  const int32_t device = -1;
  void* stream = nullptr;

  explicit Queue(const Tensor&) {}
};

void configure(int64_t multiprocessors, bool reversed) {
  host::machine.multiprocessors = int(multiprocessors);
  host::machine.reversed = reversed;
}

void plant(int64_t fault) { host::machine.planted = host::Planted(fault); }

// Since the last call.
int64_t vector_accesses() { return std::exchange(host::machine.vector_accesses, 0); }
int64_t launches() { return std::exchange(host::machine.launches, 0); }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce_cuda_host, CPU, m) { register_operators<BackendOn<Queue>>(m); }

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cuda_host_configure(int multiprocessors, bool reversed) -> ()");
  m.impl("cuda_host_configure", TORCH_BOX(&configure));
  m.def("cuda_host_plant(int fault) -> ()");
  m.impl("cuda_host_plant", TORCH_BOX(&plant));
  m.def("cuda_host_vector_accesses() -> int");
  m.impl("cuda_host_vector_accesses", TORCH_BOX(&vector_accesses));
  m.def("cuda_host_launches() -> int");
  m.impl("cuda_host_launches", TORCH_BOX(&launches));
  register_launch_tables(m, "cuda_host");
}

}  // namespace fused_ce::cuda

// Registers the CUDA kernels, built for the host, as operators on CPU tensors.
#include "cuda/runner.h"
#include "fibres.h"

namespace fused_ce::cuda {
namespace {

template <bool Forward>
void run(const Problem& p, const Tensor& logits) {
  run_on_stream<Forward>(p, logits, nullptr);
}

void configure(int64_t multiprocessors, bool reversed) {
  host::machine.multiprocessors = int(multiprocessors);
  host::machine.reversed = reversed;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_ce, CPU, m) {
  m.impl("cuda_host_forward", TORCH_BOX(&forward_operator<run<true>>));
  m.impl("cuda_host_backward", TORCH_BOX(&backward_operator<run<false>>));
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_ce, m) {
  m.def("cuda_host_configure(int multiprocessors, bool reversed) -> ()");
  m.impl("cuda_host_configure", TORCH_BOX(&configure));
  m.def("cuda_host_force_tuning(int threads, int shared_kib) -> ()");
  m.impl("cuda_host_force_tuning", TORCH_BOX(&force_tuning));
}

}  // namespace fused_ce::cuda

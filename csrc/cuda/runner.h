// Gives the CUDA kernels their workspace and tuning. The tests' host build uses this too.
#pragma once

#include "binding.h"
#include "cuda/kernels.h"

namespace fused_ce::cuda {

inline std::optional<Tuning> forced_tuning;

// For the launch sweep and the tests; not for use while other threads launch. 0 threads restores
// the table.
inline void force_tuning(int64_t threads, int64_t shared_kib) {
  STD_TORCH_CHECK(threads >= 0 && threads <= 1024 && (threads & (threads - 1)) == 0,
                  "fused_ce: threads must be a power of two up to 1024");
  STD_TORCH_CHECK(shared_kib >= 0 && shared_kib <= 1024, "fused_ce: shared_kib must be 0 to 1024");
  const int n = int(threads);
  forced_tuning = n ? std::optional(Tuning{kAnyBytes, n, n, n, int(shared_kib)}) : std::nullopt;
}

template <bool Forward>
void run_on_stream(const Problem& p, const Tensor& logits, void* stream) {
  // torch's allocator orders reuse on the current stream, so this may be freed once launched.
  MaybeTensor memory;
  const Context context = {stream, forced_tuning ? &*forced_tuning : nullptr, [&](size_t bytes) {
                             memory = new_empty(logits, {int64_t(bytes)}, ScalarType::Byte);
                             return memory->mutable_data_ptr();
                           }};
  with_dtype(p.logits.dtype, [&]<class T>(T) { (Forward ? forward<T> : backward<T>)(p, context); });
}

}  // namespace fused_ce::cuda

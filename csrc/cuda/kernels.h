// What the CUDA kernels offer to the binding. No CUDA or torch types cross this line.
#pragma once

#include <cstddef>
#include <functional>

#include "messages.h"
#include "problem.h"

namespace fused_ce::cuda {

// Thread counts are powers of two up to 1024.
struct Tuning {
  int64_t max_row_bytes;
  int forward_threads, backward_threads, two_pass_threads;
  int two_pass_shared_kib;  // the rest of the row is read again, from the L2 cache if it can be
};
constexpr int64_t kAnyBytes = INT64_MAX;

struct Context {
  void* stream;
  Tuning tuning;                           // the launch table's row for this problem
  std::function<void*(size_t)> workspace;  // device bytes that outlive the launches
};

// For the current device. All throw std::runtime_error on failure.
template <class T>
void forward(const Problem&, const Context&);
template <class T>
void backward(const Problem&, const Context&);
void pack_message(const Packing&, const Context&);
void merge_messages(const Problem&, const Messages&, const Context&);
void require_device_code();

}  // namespace fused_ce::cuda

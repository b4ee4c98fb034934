// The kernels on either side of a sharded loss's gather.
#pragma once

#include "cuda/reduce.cuh"
#include "shards.h"

namespace fused_ce::cuda {
namespace {

// The first block writes the header, and each of the others copies a float for each thread.
FCE_KERNEL(kMaxThreads, 1) pack_kernel(const Packing packing) {
  if (blockIdx.x > 0) {
    const int64_t i = int64_t{blockIdx.x - 1} * blockDim.x + threadIdx.x;
    if (i < packing.floats) packing.message[kHeaderFloats + i] = packing.stats[i];
    return;
  }
  uint64_t checksum = 0;
  for (int64_t i = threadIdx.x; i < packing.targets; i += kMaxThreads) {
    checksum += checksum_term(packing, i);
  }
  checksum = sum_block(Totals<uint64_t>{checksum, 0}).loss;
  if (threadIdx.x == 0) write_header(packing, checksum);
}

// One thread per position. The first block checks the headers too.
FCE_KERNEL(kSmallBlock, 1)
merge_kernel(const Problem p, const Messages messages, Workspace workspace) {
  if (blockIdx.x == 0 && messages.have_headers) {
    for (int rank = threadIdx.x; rank < messages.ranks; rank += kSmallBlock) {
      const bool agrees = agrees_with_the_rest(messages, rank);
      FCE_ASSERT(agrees && "a rank failed, or the ranks' shards, options or targets differ");
    }
  }
  const int64_t position = int64_t{blockIdx.x} * kSmallBlock + threadIdx.x;
  Totals<float> totals = {};
  if (position < p.positions) totals = merge_ranks(p, messages, position);
  if (!p.total.data) return;
  totals = sum_block(totals);
  if (threadIdx.x == 0) workspace.totals[blockIdx.x] = totals;
}

}  // namespace
}  // namespace fused_ce::cuda

// What each instruction set's build of kernels.cpp offers to the scheduler.
#pragma once

#include "problem.h"

namespace fused_ce::cpu {

// Adjacent positions with one outer index.
struct Batch {
  int64_t first;
  int count;
};
constexpr int kMaxBatch = 512;

// A row is always summed in these pieces, so its result does not depend on how work is shared out.
constexpr int kSegment = 16384;

// Rows of up to this many vectors have a faster path, which keeps no exponentials.
constexpr int kShortRowVectors = 32;
constexpr int kLongestShortRow = 16 * kShortRowVectors;

// The statistics of one segment, opaque to the scheduler.
struct Partial {
  alignas(4) char bytes[36];
};

struct Kernels {
  // One segment of one row, for when rows are too few to occupy the threads.
  void (*compute_stats)(const Problem&, int64_t position, int segment, Partial* out);
  // Writes the outputs, and the gradient if the problem has one. Reads the batch's `partials` if
  // given, else the logits. `scratch` may be null, or holds scratch_floats() for each row.
  Totals<double> (*forward)(const Problem&, Batch, const Partial* partials, float* scratch);
  // The gradient of columns [begin, end).
  void (*backward)(const Problem&, Batch, int begin, int end);
  int longest_kept_row;  // whose exponentials `forward` should get scratch for
};

// Room for one row's exponentials and the maximum of each tile.
constexpr int64_t scratch_floats(int classes) { return int64_t{classes} + classes / 8 + 64; }

Kernels baseline_kernels(Kind, DType);
Kernels avx2_kernels(Kind, DType);
Kernels avx512_kernels(Kind, DType);

}  // namespace fused_ce::cpu

// Fits threads to a problem's shape.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cuda/kernels.h"

namespace fused_ce::cuda {

enum class Pass { kForward, kBackward, kTwoPass };

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kSmallBlock = 128;     // the block, unless one row has a block to itself
constexpr int kMaxSlices = kWarp;    // one warp merges a position's slices
constexpr int kStaticShared = 3072;  // covers any kernel's own arrays, and the system's 1 KiB
constexpr int kMaxStagedClasses = 32;
constexpr int kMaxStagedPlanes = 176;  // 44 KiB, so that five blocks share a Hopper multiprocessor

// Whether the loops over classes read the logits alone.
inline bool reads_logits_alone(const Problem& p) {
  return !p.soft_target.data && !(p.dense && p.weight);
}

// A second operand needs more than the 64 registers that 1024 threads leave.
constexpr int max_row_threads(bool alone) { return alone ? kMaxThreads : kMaxThreads / 2; }

struct Shape {
  bool rows;        // threads share a row; otherwise each walks one position alone
  bool staged;      // short rows or 16-bit planes pass through shared memory, 16 bytes at a time
  int group;        // threads per position
  int group_shift;  // its logarithm
  int threads;      // per block
  unsigned blocks;  // along the positions
  int slices;       // blocks along the classes, when positions alone cannot fill the GPU
  int slice_classes;
  int stash_vectors;   // of each row, kept in shared memory between the two passes
  int gradient_stage;  // where a staged gradient starts in shared memory, in vectors
  int shared_bytes;
};

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Of the least power of two that is at least `count`.
inline int log2_above(int count) {
  int shift = 0;
  while ((1 << shift) < count) ++shift;
  return shift;
}

inline unsigned grid_size(int64_t blocks) {
  if (blocks > INT32_MAX) throw std::runtime_error("fused_ce: too many positions for one launch");
  return unsigned(blocks);
}

// Whether every plane is a whole number of aligned vectors of 16-bit elements.
inline bool has_aligned_planes(const Problem& p, const Operand& o) {
  return !o.data || (reinterpret_cast<uintptr_t>(o.data) % 16 == 0 && o.inner_stride == 1 &&
                     (p.inner | o.outer_stride | o.class_stride) % 8 == 0);
}

inline Shape choose_shape(const Problem& p, int element_bytes, Pass pass, const Device& device,
                          const Tuning& tuning) {
  const int64_t row_bytes = int64_t{p.classes} * element_bytes;
  const auto is_packed = [&](const Operand& o) { return !o.data || o.inner_stride == p.classes; };
  const bool adjacent = classes_are_adjacent(p);

  Shape s = {};
  // Short rows that are no whole number of vectors would be all head and tail.
  s.staged = adjacent && p.classes <= kMaxStagedClasses && row_bytes % 16 != 0 && p.outer == 1 &&
             is_packed(p.logits) && is_packed(p.gradient);
  s.rows = adjacent && !s.staged;
  s.group = !s.rows                   ? 1
            : pass == Pass::kForward  ? tuning.forward_threads
            : pass == Pass::kBackward ? tuning.backward_threads
                                      : tuning.two_pass_threads;
  const int room = std::min(tuning.two_pass_shared_kib * 1024, device.shared_bytes - kStaticShared);
  if (!reads_logits_alone(p)) {
    // Two blocks should fit, so that one loads while the other reduces, unless a stash forbids it.
    const int64_t stash = pass == Pass::kTwoPass ? std::min<int64_t>(row_bytes, room) : 0;
    const bool two_fit = 2 * (stash + kStaticShared) <= device.shared_bytes;
    s.group = std::min(s.group, max_row_threads(false) / (two_fit ? 2 : 1));
  }
  s.group_shift = log2_above(s.group);
  s.threads = s.group > kWarp ? s.group : kSmallBlock;
  const int per_block = s.threads / s.group;
  const int64_t blocks = divide_up(p.positions, per_block);
  s.blocks = grid_size(blocks);

  // Slices are added until each multiprocessor has 512 threads, while each thread keeps 64 bytes
  // of a row, or 64 planes.
  const int64_t wanted = int64_t{device.multiprocessors} * 512 / (blocks * s.threads);
  const int64_t worthwhile = s.rows ? row_bytes / (64 * s.group) : p.classes / 64;
  const int64_t slices = std::clamp<int64_t>(std::min(wanted, worthwhile), 1, kMaxSlices);
  s.slice_classes = int(divide_up(divide_up(p.classes, slices), 8) * 8);
  s.slices = int(divide_up(p.classes, s.slice_classes));

  if (s.staged) {
    // One buffer for the logits and one for the gradient, each with room to match its alignment.
    s.gradient_stage = int(divide_up(per_block * row_bytes, 16)) + 1;
    s.shared_bytes = (pass == Pass::kForward ? 1 : 2) * s.gradient_stage * 16;
  } else if (!adjacent && element_bytes == 2 && p.classes <= kMaxStagedPlanes && s.slices == 1 &&
             has_aligned_planes(p, p.logits) && has_aligned_planes(p, p.gradient)) {
    s.staged = true;  // and each thread writes its gradient over its logits
    s.shared_bytes = int(per_block * row_bytes);
  } else if (s.rows && pass == Pass::kTwoPass) {
    s.stash_vectors = int(std::min<int64_t>(row_bytes, room / per_block) / 16);
    s.shared_bytes = per_block * s.stash_vectors * 16;
  }
  return s;
}

}  // namespace fused_ce::cuda

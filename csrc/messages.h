// What the ranks of a sharded vocabulary send each other: a header, and then their statistics.
#pragma once

#include <cstdint>

namespace fused_ce {

// The header's int64 words, as in HEADER of fused_ce/_kernels/arguments.py.
enum Word { kErrorWord, kStartWord, kColumnsWord, kSizeWord, kOptionsWord, kTargetsWord, kWords };
constexpr int kHeaderFloats = 2 * kWords;

struct Packing {
  int64_t words[kTargetsWord];  // the last is computed from `target`
  const int64_t* target;
  int64_t targets;
  const float* stats;
  int64_t floats;
  float* message;
};

// One from each rank.
struct Messages {
  const float* data;
  int64_t length;
  int ranks;
  bool have_headers;
};

}  // namespace fused_ce

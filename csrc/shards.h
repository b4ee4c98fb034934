// Writes and checks the ranks' headers, and merges their statistics.
#pragma once

#include "messages.h"
#include "position.h"

namespace fused_ce {
namespace {

// The header's last word is the sum of these.
FCE_INLINE uint64_t checksum_term(const Packing& packing, int64_t i) {
  const uint64_t odd = 2 * i + 1;
  return uint64_t(packing.target[i]) * odd * odd;
}

// A fresh tensor is aligned for int64.
FCE_INLINE void write_header(const Packing& packing, uint64_t checksum) {
  int64_t* header = reinterpret_cast<int64_t*>(packing.message);
  FCE_UNROLL
  for (int i = 0; i < kTargetsWord; ++i) header[i] = packing.words[i];
  header[kTargetsWord] = int64_t(checksum);
}

FCE_INLINE const int64_t* header_of(const Messages& messages, int rank) {
  return reinterpret_cast<const int64_t*>(messages.data + rank * messages.length);
}

// Shards tile the vocabulary if each starts where the columns of those before it end.
FCE_INLINE bool agrees_with_the_rest(const Messages& messages, int rank) {
  const int64_t *own = header_of(messages, rank), *first = header_of(messages, 0);
  uint64_t before = 0, all = 0;
  int starting_here = 0;
  FCE_NO_UNROLL
  for (int i = 0; i < messages.ranks; ++i) {
    const int64_t* other = header_of(messages, i);
    all += other[kColumnsWord];
    if (other[kStartWord] < own[kStartWord]) before += other[kColumnsWord];
    starting_here += other[kStartWord] == own[kStartWord] && other[kColumnsWord] > 0;
  }
  const bool fits =
      own[kColumnsWord] == 0 || (int64_t(before) == own[kStartWord] && starting_here == 1);
  return own[kErrorWord] == 0 && own[kSizeWord] == first[kSizeWord] &&
         own[kOptionsWord] == first[kOptionsWord] && own[kTargetsWord] == first[kTargetsWord] &&
         fits && int64_t(all) == own[kSizeWord];
}

// Writes one position's whole-row statistics and loss, adding the ranks in order.
FCE_INLINE Totals<float> merge_ranks(const Problem& p, const Messages& messages, int64_t position) {
  constexpr Kind K = Kind::kGeneral;
  const float* from = messages.data + (messages.have_headers ? kHeaderFloats : 0) + position;
  OnlineSoftmax<K, float> online;
  // Starting from the largest maximum, no sum is rescaled twice.
  int leader = 0;
  for (int rank = 0; rank < messages.ranks; ++rank) {
    const float max = from[rank * messages.length + kMaxRow * p.positions];
    if (max > online.stats.max) leader = rank;
    online.stats.max = Math<float>::max(online.stats.max, max);
  }
  for (int rank = 0; rank < messages.ranks; ++rank, from += messages.length) {
    Stats<float> part = no_stats<float>();
    part.max = from[kMaxRow * p.positions];
    // The whole row's excess leaves out only the term of the leader's maximum.
    part.sums.at[kSum] = from[kExcessRow * p.positions] + (rank == leader ? 0.f : 1.f);
    part.sums.at[kMass] = from[kMassRow * p.positions];
    part.sums.at[kGap] = from[kGapRow * p.positions];
    rescale<K>(p, part, online.stats.max, kLowest);
    online.accumulate(part.sums);
  }
  const float* sums = online.stats.sums.at;
  const Label<float> label = read_label<K>(p, position);
  const Result<K, float> result = weighted(
      cross_entropy_result<K>(p, online.stats.max, sums[kSum], sums[kMass], sums[kGap]), label);
  write_result(p, position, result);
  return {result.values[kLossRow], label.share()};
}

}  // namespace
}  // namespace fused_ce

// The CPU kernels for one batch of positions. Built once per instruction set, with
// FUSED_CE_ENTRY naming the entry point.
#include <new>

#include "cpu/planes.h"
#include "cpu/short_rows.h"

namespace fused_ce::cpu {
namespace {

static_assert(sizeof(Stats<float>) == sizeof(Partial));

// With AVX-512, exponentials that overflow the L2 cache are quicker to compute again than to keep.
constexpr int kLongestKeptRow = kLanes == 16 ? 1 << 16 : 1 << 30;

// Each kernel copies the problem: otherwise every store might change it, and forces a reload.

template <Kind K, class T>
[[gnu::noinline]] void compute_stats(const Problem& shared, int64_t position, int segment,
                                     Partial* out) {
  const Problem p = shared;
  const int64_t target = read_target(p, position);
  if (!kReadsIgnored<K> && target == p.ignore_index) return;
  const int omitted = target_column<K>(p, target);
  const int begin = segment * kSegment, end = at_most(begin + kSegment, p.classes);
  const Stats<float> stats =
      Row<K, T>(p, Place(p, position)).compute_stats(position, begin, end, omitted);
  std::memcpy(out, &stats, sizeof stats);
}

// Reads the segments unless `partials` has them. Never inlined, nor is compute_stats: two copies
// might fuse different multiplications and additions, and the bits would depend on the thread
// count.
template <Kind K, class T>
[[gnu::noinline]] Stats<float> merge_segments(const Problem& p, Batch batch, int row,
                                              const Partial* partials) {
  const int segments = (p.classes + kSegment - 1) / kSegment;
  OnlineSoftmax<K, float> online;
  for (int segment = 0; segment < segments; ++segment) {
    Partial partial;
    if (partials) partial = partials[int64_t{row} * segments + segment];
    else compute_stats<K, T>(p, batch.first + row, segment, &partial);
    Stats<float> part;
    std::memcpy(&part, &partial, sizeof part);
    if (segments == 1) return part;
    online.merge(p, part);
  }
  return online.stats;
}

Exponentials exponentials_in(float* scratch, int row, int classes, const void* gradient) {
  scratch += row * scratch_floats(classes);
  return {scratch, scratch + classes + kLanes, static_cast<const char*>(gradient)};
}

template <Kind K, class T>
void write_gradient(Positions<K, T>& positions, int begin, int end, float* scratch) {
  const Problem p = positions.p;
  Coefficients<Vec> groups[kMaxGroups];
  positions.make_coefficients(groups);
  Place place = positions.place;
  const int count = positions.batch.count;
  if (!classes_are_adjacent(p)) {
    Planes<K, T>(p, place).write_gradient(groups, count, place.in<T>(p.gradient), begin, end);
    return;
  }
  for (int i = 0; i < count; ++i, ++place.inner) {
    Coefficients<Vec>& group = groups[unsigned(i) / kLanes];
    T* out = place.in<T>(p.gradient);
    const Row<K, T> row(p, place);
    if (!lane<int>(group.active, i)) {
      std::memset(out + begin, 0, (end - begin) * sizeof(T));
    } else if (K == Kind::kPlain && scratch) {
      row.write_gradient(broadcast_lane(group, i), out,
                         exponentials_in(scratch, i, p.classes, out));
    } else {
      row.write_gradient(broadcast_lane(group, i), out, begin, end);
    }
  }
}

template <Kind K, class T>
Totals<double> forward(const Problem& shared, Batch batch, const Partial* partials,
                       float* scratch) {
  const Problem p = shared;
  Positions<K, T> positions(shared, batch);
  // A batch is often one row, so only the groups in use are initialised.
  alignas(OnlineSoftmax<K, Vec>) char storage[kMaxGroups * sizeof(OnlineSoftmax<K, Vec>)];
  auto* online = reinterpret_cast<OnlineSoftmax<K, Vec>*>(storage);
  for (int first = 0; first < batch.count; first += kLanes) {
    const auto read = [&](const float* row) FCE_LAMBDA {
      return load(row + batch.first + first, at_most(kLanes, batch.count - first));
    };
    new (online + first / kLanes) OnlineSoftmax<K, Vec>{initial_stats<K, Vec>(p, read)};
  }

  // Gather each position's statistics into its lane, by the loop that suits the layout.
  Place place = positions.place;
  if (!classes_are_adjacent(p)) {
    Planes<K, T>(p, place).compute_stats(batch.count, positions.labels, online);
  } else if (has_short_rows<K>(p)) {
    for (int g = 0; g * kLanes < batch.count; ++g, place.inner += kLanes) {
      const int rows = batch.count - g * kLanes;
      short_row_stats<K, T>(p, place, rows, positions.labels[g], online[g].stats);
    }
  } else {
    for (int i = 0; i < batch.count; ++i, ++place.inner) {
      if (!positions.is_read(i)) continue;
      const Row<K, T> row(p, place);
      Stats<Vec>& group = online[unsigned(i) / kLanes].stats;
      if (K == Kind::kPlain && scratch) {
        const Exponentials kept = exponentials_in(scratch, i, p.classes, place.in<T>(p.gradient));
        set_lane<K>(group, i, row.compute_stats_and_keep(positions.column(i), kept));
      } else if (!kIsCrossEntropy<K> || p.classes > kSegment) {
        set_lane<K>(group, i, merge_segments<K, T>(shared, batch, i, partials));
      } else {  // a second copy of the loop, to save a call in the losses where that would show
        set_lane<K>(group, i,
                    row.compute_stats(batch.first + i, 0, p.classes, positions.column(i)));
      }
    }
  }
  // Turn them into results, and in two-pass mode write the gradient while the rows are in cache.
  const Totals<double> totals = positions.finalize_all(online);
  if (kIsCrossEntropy<K> && p.gradient.data) write_gradient(positions, 0, p.classes, scratch);
  return totals;
}

template <Kind K, class T>
void backward(const Problem& p, Batch batch, int begin, int end) {
  Positions<K, T> positions(p, batch);
  write_gradient(positions, begin, end, nullptr);
}

}  // namespace

Kernels FUSED_CE_ENTRY(Kind kind, DType dtype) {
  return with_kind(kind, [&]<Kind K>(std::integral_constant<Kind, K>) {
    return with_dtype(dtype, []<class T>(T) {
      return Kernels{compute_stats<K, T>, forward<K, T>, backward<K, T>, kLongestKeptRow};
    });
  });
}

}  // namespace fused_ce::cpu

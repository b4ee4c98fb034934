// Kernels for classes that are adjacent in memory: a group of threads shares each row.
#pragma once

#include "cuda/reduce.cuh"

namespace fused_ce::cuda {
namespace {

// One slice of one row: single elements up to a 16-byte boundary, vectors, then single elements.
// The boundaries are the gradient's if it is written, since only loads can be realigned.
template <Kind K, class T, Pass P, bool Alone>
class Row {
  static constexpr int V = kWidth<T>;
  // Vectors of logits that a thread loads before it uses the first. A second operand doubles the
  // bytes, and the general kind's two passes would spill with four.
  static constexpr int kInFlight = Alone && !(K == Kind::kGeneral && P == Pass::kTwoPass) ? 4 : 2;

 public:
  FCE_INLINE Row(const Position<K, T>& position, const Shape& shape)
      : p_(Alone ? without_other_operands(position.p) : position.p),
        logits_(position.place.template in<T>(p_.logits)),
        gradient_(P == Pass::kForward ? nullptr : position.place.template in<T>(p_.gradient)),
        soft_target_(static_cast<const char*>(p_.soft_target.data) +
                     position.place.offset(p_.soft_target) * bytes_of(p_.soft_target.dtype)),
        slice_(slice_of<P>(p_, shape)),
        lane_(position.lane),
        group_(shape.group),
        stashed_(P == Pass::kTwoPass ? shape.stash_vectors : 0),
        stash_(dynamic_shared() + (threadIdx.x >> shape.group_shift) * stashed_) {
    body_ = slice_.begin + head_of((P == Pass::kForward ? logits_ : gradient_) + slice_.begin);
    skew_ = P == Pass::kForward ? 0 : skew_of(logits_ + body_);
    // A skewed load reaches up to one vector to either side, which must stay inside the row.
    const bool skewed = skew_ || (has_soft_target<K>(p_) && skew_of(soft_target_at(body_))) ||
                        (is_dense<K>(p_) && p_.weight && skew_of(weight_at(body_)));
    if (skewed) body_ += V;
    if (body_ > slice_.end) body_ = slice_.end;
    vectors_ = (slice_.end - body_) / V;
    if (skewed && vectors_ > 0) --vectors_;
  }

  FCE_INLINE Classes<T> logits() const { return {logits_, 1}; }

  FCE_INLINE Stats<float> compute_stats(const Stats<float>& start, int omitted) const {
    OnlineSoftmax<K, float> online = {start};
    for (int first = lane_; first < vectors_; first += kInFlight * group_) {
      for_each_vector<false>(first, [&](int vector, uint4 raw) {
        if (P == Pass::kTwoPass && vector < stashed_) stash_[vector] = raw;
        const int column = column_of(vector);
        Element<float> elements[V];
        read_vector(raw, column, elements);
        // The target's vector has a copy of the code, so that the others pay nothing for it.
        if (!kHasTeacher<K> && __builtin_expect(unsigned(omitted - column) < V, 0)) {
          FCE_UNROLL
          for (int i = 0; i < V; ++i) elements[i].omit_if(omitted - column == i);
          return online.add_elements(p_, elements, column);
        }
        online.add_elements(p_, elements, column);
      });
    }
    for_each_single([&](int column) {
      Element<float> single[1];
      read_single(column, single);
      if constexpr (!kHasTeacher<K>) single[0].omit_if(column == omitted);
      online.add_elements(p_, single, column);
    });
    return online.finish(p_);
  }

  // Each thread writes just the elements that it reads, so this works in place, and the stash
  // needs no barrier.
  FCE_INLINE void write_gradient(const Coefficients<float>& coeffs) const {
    write_vectors(coeffs);
    for_each_single([&](int column) {
      Element<float> single[1];
      if (coeffs.active) read_single(column, single);
      gradient_[column] =
          narrow<T>(coeffs.active ? gradient_of<K>(p_, coeffs, single[0], column) : 0.f);
    });
  }

 private:
  const Problem p_;
  T* logits_;
  T* gradient_;
  const char* soft_target_;
  Slice slice_;
  int lane_, group_;
  int stashed_;
  uint4* stash_;
  int body_, vectors_;  // the first vector's column, and how many there are
  int skew_;            // of the logits' vectors

  // Tells the compiler what the launch knows. Without smoothing, each class has a share of 0.
  static FCE_INLINE Problem without_other_operands(Problem p) {
    p.soft_target.data = nullptr;
    p.weight = nullptr;
    p.dense = true;
    return p;
  }

  FCE_INLINE int column_of(int vector) const { return body_ + vector * V; }

  // The head and the tail. They come after the vectors, whose loads then wait for nothing.
  template <class Use>
  FCE_INLINE void for_each_single(Use use) const {
    const int skipped = vectors_ * V;
    FCE_NO_UNROLL
    for (int column = slice_.begin + lane_; column < slice_.end - skipped; column += group_) {
      use(column < body_ ? column : column + skipped);
    }
  }

  FCE_INLINE void write_vectors(const Coefficients<float>& coeffs) const {
    uint4* const sink = reinterpret_cast<uint4*>(gradient_ + body_);
    if (!coeffs.active) {
      FCE_NO_UNROLL
      for (int vector = lane_; vector < vectors_; vector += group_) {
        stream16(sink + vector, uint4{});
      }
      return;
    }
    const auto write_vector = [&](int vector, uint4 raw) {
      const int column = column_of(vector);
      Element<float> elements[V];
      read_vector(raw, column, elements);
      float out[V];
      FCE_UNROLL
      for (int i = 0; i < V; ++i) out[i] = dense_gradient<K>(p_, coeffs, elements[i]);
      if (!kHasTeacher<K> && unsigned(coeffs.column - column) < V) {
        FCE_UNROLL
        for (int i = 0; i < V; ++i) out[i] = less_target(coeffs, out[i], column + i);
      }
      if (is_capped<K>(p_)) {
        FCE_UNROLL
        for (int i = 0; i < V; ++i) out[i] = through_cap(out[i], elements[i].u);
      }
      stream16(sink + vector, pack<T>(out));
    };
    const int step = kInFlight * group_;
    if constexpr (P == Pass::kTwoPass) {
      // Backwards, because the end of the row is the likeliest to be still in the L2 cache.
      const int last = vectors_ > lane_ ? ((vectors_ - 1 - lane_) & -step) + lane_ : -1;
      for (int first = last; first >= 0; first -= step) {
        for_each_vector<true>(first, write_vector);
      }
    } else {
      for (int first = lane_; first < vectors_; first += step) {
        for_each_vector<false>(first, write_vector);
      }
    }
  }

  // The aligned 16 bytes in which a vector of logits starts. A 32-bit offset saves registers.
  FCE_INLINE uint4 load_around(int vector) const {
    return load16(reinterpret_cast<const char*>(logits_) +
                  (unsigned(column_of(vector)) * unsigned(sizeof(T)) - skew_));
  }

  FCE_INLINE const void* soft_target_at(int column) const {
    return soft_target_ + unsigned(column) * unsigned(bytes_of(p_.soft_target.dtype));
  }

  FCE_INLINE const float* weight_at(int column) const {
    return p_.weight + p_.class_offset + column;
  }

  template <int N>
  FCE_INLINE void complete(const float (&x)[N], int column, Element<float> (&out)[N]) const {
    const auto read_soft_target = [&](float* to) {
      with_dtype(p_.soft_target.dtype, [&](auto element) {
        load_floats<N>(static_cast<const decltype(element)*>(soft_target_at(column)), to);
      });
    };
    make_elements<K>(
        p_, x, read_soft_target, [&](float* to) { load_floats<N>(weight_at(column), to); }, out);
  }

  FCE_INLINE void read_single(int column, Element<float> (&out)[1]) const {
    const float x[] = {widen(logits_[column])};
    complete(x, column, out);
  }

  FCE_INLINE void read_vector(uint4 raw, int column, Element<float> (&out)[V]) const {
    float x[V];
    unpack<T>(raw, x);
    complete(x, column, out);
  }

  // Loads this thread's next few vectors, and only then calls use(vector, raw) on each. The first
  // must exist.
  template <bool FromStash, class Use>
  FCE_INLINE void for_each_vector(int first, Use use) const {
    uint4 raw[kInFlight];
    FCE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int vector = first + i * group_;
      if (i > 0 && vector >= vectors_) continue;
      if (FromStash && vector < stashed_) raw[i] = stash_[vector];
      else raw[i] = load_around(vector);
    }
    if (has_soft_target<K>(p_)) {
      FCE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int vector = first + i * group_;
        if (i == 0 || vector < vectors_) prefetch(soft_target_at(column_of(vector)));
      }
    }
    if (skew_) {
      // The next lane has just asked for the other half, so it comes from the L1 cache.
      FCE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int vector = first + i * group_;
        if ((i > 0 && vector >= vectors_) || (FromStash && vector < stashed_)) continue;
        raw[i] = realign(raw[i], load_around(vector + 1), skew_);
      }
    }
    FCE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i == 0 || first + i * group_ < vectors_) use(first + i * group_, raw[i]);
    }
  }
};

template <Kind K, class T, Pass P, bool Alone>
FCE_KERNEL(max_row_threads(Alone), 1)
rows_kernel(const Problem p, const Shape shape, Workspace workspace) {
  // Two-pass mode has left backward nothing to do, if the upstream gradient is the one expected.
  if (P == Pass::kBackward && guess_was_right(p, is_first_thread())) return;
  // Find this thread's row, read its target, and cut the row into head, vectors and tail.
  const Position<K, T> position(p, shape.group_shift);
  if (P != Pass::kBackward) position.assert_target();
  const Row<K, T, P, Alone> row(position, shape);
  if constexpr (P == Pass::kBackward) {
    if (position.exists) row.write_gradient(position.saved_coefficients());
  } else {
    // Each thread gathers the statistics of its own share of the row.
    Stats<float> stats = position.start();
    if (position.is_read()) stats = row.compute_stats(stats, position.column());
    // Start the few loads that the result needs, so that the merge hides their latency.
    const Label<float> label = position.label();
    const T target_logit = position.logit_at_target(label, row.logits());
    Upstream<K, float> upstream = {};
    if (P == Pass::kTwoPass) upstream = position.upstream(workspace.divisor_parts);
    // Merge the threads' statistics. A slice of a row stops here, and merge_slices goes on.
    stats = merge_group<K>(p, stats, shape.group);
    if (P == Pass::kForward && shape.slices > 1) return position.write_slice(stats, workspace);
    // Every thread works out the result, and the first writes it.
    const Result<K, float> result = finalize<K>(p, stats, label, widen(target_logit));
    position.write(result, label, stats.argmax, shape.group, workspace);
    // The second pass reads the row from shared memory or the L2 cache.
    if (P == Pass::kTwoPass) upstream = with_whole_divisor(upstream, workspace);
    if (P == Pass::kTwoPass && position.exists) {
      row.write_gradient(gradient_coefficients<K>(p, result.saved, label, upstream));
    }
  }
}

}  // namespace
}  // namespace fused_ce::cuda

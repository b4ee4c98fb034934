// Copies a block's positions to shared memory and back, 16 bytes at a time. There a thread can walk
// its own classes, which in global memory would take narrow or scattered accesses.
#pragma once

#include "cuda/reduce.cuh"

namespace fused_ce::cuda {
namespace {

// Packed rows keep their layout and their alignment. Planes become (classes, kSmallBlock).
template <class T>
class Stage {
  static constexpr int V = kWidth<T>, kInFlight = 4;

 public:
  FCE_INLINE Stage(const Problem& p, const Operand& operand, int first_vector) {
    const int thread = threadIdx.x;
    const int64_t left = p.positions - first_position();
    const int positions = left < kSmallBlock ? int(left) : kSmallBlock;
    shared_ = start(p, operand, first_vector);
    if (has_planes(operand)) {
      constexpr int kAcross = kSmallBlock / V;  // threads for each plane
      const int offset = thread % kAcross * V;
      global_ = Place(p, first_position() + offset).in<T>(operand) +
                thread / kAcross * operand.class_stride;
      shared_ += thread * V;
      global_step_ = V * operand.class_stride;
      body_ = offset < positions ? p.classes * kSmallBlock - thread * V : 0;
    } else {
      global_ = rows_in(p, operand);
      const int count = positions * p.classes;
      const int head = head_of(global_) < count ? head_of(global_) : count;
      const int tail = count - (count - head) % V, skip = head + thread * V;
      const int single = thread < head ? thread : tail + thread - head;
      has_single_ = single < count;
      single_ = single - skip;
      global_ += skip;
      shared_ += skip;
      global_step_ = kSmallBlock * V;
      body_ = tail - skip;
    }
  }

  static FCE_INLINE Classes<T> own_classes(const Problem& p, const Operand& operand,
                                           int first_vector) {
    T* block = start(p, operand, first_vector);
    if (has_planes(operand)) return {block + threadIdx.x, kSmallBlock};
    return {block + threadIdx.x * p.classes, 1};
  }

  FCE_INLINE void load() const {
    const T single = has_single_ ? global_[single_] : T{};
    const T* from = global_;
    FCE_NO_UNROLL
    for (int first = 0; first < body_; first += kInFlight * kStep) {
      uint4 vectors[kInFlight];
      FCE_UNROLL
      for (int i = 0; i < kInFlight; ++i, from += global_step_) {
        if (first + i * kStep < body_) vectors[i] = load16(from);
      }
      FCE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStep < body_) store16(shared_ + first + i * kStep, vectors[i]);
      }
    }
    if (has_single_) shared_[single_] = single;
  }

  FCE_INLINE void store() const {
    T* to = global_;
    FCE_NO_UNROLL
    for (int at = 0; at < body_; at += kStep, to += global_step_) store16(to, load16(shared_ + at));
    if (has_single_) global_[single_] = shared_[single_];
  }

 private:
  static constexpr int kStep = kSmallBlock * V;  // between a thread's vectors in shared memory

  T *global_, *shared_;  // this thread's first vector
  int64_t global_step_;
  int body_;                 // its vectors lie below this offset from `shared_`
  bool has_single_ = false;  // an element of the rows' head or tail
  int single_ = 0;

  static FCE_INLINE int64_t first_position() { return int64_t{blockIdx.x} * kSmallBlock; }

  static FCE_INLINE bool has_planes(const Operand& operand) {
    return sizeof(T) == 2 && operand.class_stride != 1;
  }

  static FCE_INLINE T* rows_in(const Problem& p, const Operand& operand) {
    return static_cast<T*>(operand.data) + first_position() * p.classes;
  }

  static FCE_INLINE T* start(const Problem& p, const Operand& operand, int first_vector) {
    // A block's rows are a whole number of vectors, so all blocks have the same skew.
    return reinterpret_cast<T*>(dynamic_shared() + first_vector) +
           skew_of(operand.data) / sizeof(T);
  }
};

}  // namespace
}  // namespace fused_ce::cuda

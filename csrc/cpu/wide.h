// Several vectors that go through each operation together, so that their chains of dependent
// instructions interleave. The algebra runs on this as it does on one vector.
#pragma once

#include "cpu/simd.h"

namespace fused_ce {
namespace {

constexpr int kWide = 4;
constexpr int kWideLanes = kWide * kLanes;

// How closely an exponential is fitted: for float32, or for a result that is rounded to bfloat16.
enum class Accuracy { kFloat32, kBFloat16 };

struct Mask {
  IntVec at[kWide];
};

// A Wide or a Mask with f(i) as its vector i.
template <class W, class F>
FCE_INLINE W generate(F f) {
  W out;
  FCE_UNROLL
  for (int i = 0; i < kWide; ++i) out.at[i] = f(i);
  return out;
}

template <Accuracy A = Accuracy::kFloat32>
struct Wide {
  Vec at[kWide];

  Wide() = default;
  FCE_INLINE Wide(Vec x) : at{x, x, x, x} {}
  FCE_INLINE Wide(float x) : Wide(x - Vec{}) {}

#define FCE_OPERATOR(Result, op)                                                   \
  friend FCE_INLINE Result operator op(const Wide& a, const Wide& b) {             \
    return generate<Result>([&](int i) FCE_LAMBDA { return a.at[i] op b.at[i]; }); \
  }
  FCE_OPERATOR(Wide, +)
  FCE_OPERATOR(Wide, -)
  FCE_OPERATOR(Wide, *)
  FCE_OPERATOR(Wide, /)
  FCE_OPERATOR(Mask, <)
  FCE_OPERATOR(Mask, >)
  FCE_OPERATOR(Mask, ==)
#undef FCE_OPERATOR

  FCE_INLINE void operator+=(const Wide& other) { *this = *this + other; }
  FCE_INLINE void operator-=(const Wide& other) { *this = *this - other; }
  FCE_INLINE void operator*=(const Wide& other) { *this = *this * other; }
};

template <Accuracy A>
FCE_INLINE Wide<A> select(const Mask& mask, const Wide<A>& a, const Wide<A>& b) {
  return generate<Wide<A>>([&](int i) FCE_LAMBDA { return mask.at[i] ? a.at[i] : b.at[i]; });
}

template <class F>
constexpr int kVectorsIn = sizeof(F) / sizeof(Vec);

FCE_INLINE Vec& vector_of(Vec& x, int) { return x; }

template <Accuracy A>
FCE_INLINE Vec& vector_of(Wide<A>& x, int i) {
  return x.at[i];
}

// Applies a function of vectors, to vectors or to Wides.
template <class F, class... Others>
FCE_INLINE Vec each(F f, Vec x, Others... others) {
  return f(x, others...);
}

template <class F, Accuracy A, class... Others>
FCE_INLINE Wide<A> each(F f, const Wide<A>& x, const Others&... others) {
  return generate<Wide<A>>([&](int i) FCE_LAMBDA { return f(x.at[i], others.at[i]...); });
}

// Combines the vectors, lane by lane.
template <class Combine>
FCE_INLINE Vec fold(Vec x, Combine) {
  return x;
}

template <Accuracy A, class Combine>
FCE_INLINE Vec fold(const Wide<A>& x, Combine combine) {
  return combine(combine(x.at[0], x.at[1]), combine(x.at[2], x.at[3]));
}

// Adjacent elements of any type, in the order that load_pair gives to those of type Order.
template <class W, class Order, class T>
FCE_INLINE W load_wide(const T* from) {
  W out;
  FCE_UNROLL
  for (int i = 0; i < kWide; i += 2) load_pair<Order>(from + i * kLanes, out.at + i);
  return out;
}

template <class T, Accuracy A>
FCE_INLINE void store_wide(T* to, const Wide<A>& x) {
  FCE_UNROLL
  for (int i = 0; i < kWide; i += 2) store_pair(to + i * kLanes, x.at[i], x.at[i + 1]);
}

}  // namespace
}  // namespace fused_ce

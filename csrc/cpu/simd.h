// The vector type of this build, and its loads and stores. The only file that names instructions
// besides math.h.
#pragma once

#include <cstring>
#include <utility>

#include "problem.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif
#ifndef __F16C__
#include <torch/headeronly/util/Half.h>
#endif

namespace fused_ce {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

FCE_INLINE IntVec lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec out;
  std::memcpy(&out, numbers, sizeof out);
  return out;
}

// Reads `count` lanes and touches no memory past them. The other lanes are 0.
template <class V>
FCE_INLINE V read(const void* from, int count) {
  constexpr size_t kWidth = sizeof(V) / kLanes;
  V out = {};
  if (count == kLanes) {
    std::memcpy(&out, from, sizeof out);
    return out;
  }
#if defined(__AVX512F__)
  if constexpr (kWidth == 4) return V(_mm512_maskz_loadu_epi32((1u << count) - 1, from));
  else return V(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#elif defined(__AVX2__)
  const int* words = static_cast<const int*>(from);
  if constexpr (kWidth == 4) {
    return V(_mm256_maskload_epi32(words, __m256i(lane_numbers() < count)));
  } else {
    // Masks cover pairs, so the last element comes on its own.
    const __m128i pairs = _mm_cmpgt_epi32(_mm_set1_epi32(count / 2), _mm_setr_epi32(0, 1, 2, 3));
    const V last = V{} + static_cast<const uint16_t*>(from)[count - 1];
    return V{0, 1, 2, 3, 4, 5, 6, 7} == uint16_t(count - 1) ? last
                                                            : V(_mm_maskload_epi32(words, pairs));
  }
#else
  std::memcpy(&out, from, count * kWidth);
  return out;
#endif
}

template <class V>
FCE_INLINE void write(void* to, V value, int count) {
  constexpr size_t kWidth = sizeof(V) / kLanes;
  if (count == kLanes) {
    std::memcpy(to, &value, sizeof value);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (kWidth == 4) _mm512_mask_storeu_epi32(to, (1u << count) - 1, __m512i(value));
  else _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(value));
#else
  // Fixed-size pieces compile to plain stores. AVX2's masked store is microcoded on AMD.
  int done = 0;
  FCE_UNROLL
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    if (!(count & piece)) continue;
    std::memcpy(static_cast<char*>(to) + done * kWidth,
                reinterpret_cast<const char*>(&value) + done * kWidth, piece * kWidth);
    done += piece;
  }
#endif
}

FCE_INLINE Vec widen(BFloat16, ShortVec bits) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
  return Vec(__builtin_convertvector(bits, Bits) << 16);
#endif
}

// Rounds to nearest. Ties go away from zero, which saves three instructions over ties to even.
FCE_INLINE Bits round_to_high_half(Vec value) { return Bits(value) + 0x8000; }

// The carry could turn a NaN into a number, so a NaN gets all its bits set.
FCE_INLINE ShortVec narrow(BFloat16, Vec value) {
  const Bits rounded = (round_to_high_half(value) | Bits(value != value)) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i words = __m256i(rounded);
  return ShortVec(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return __builtin_convertvector(rounded, ShortVec);
#endif
}

FCE_INLINE Vec widen(Half, ShortVec bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(bits));
#else
  Vec out;
  for (int i = 0; i < kLanes; ++i) out[i] = c10::Half(bits[i], c10::Half::from_bits());
  return out;
#endif
}

FCE_INLINE ShortVec narrow(Half, Vec value) {
#if defined(__AVX512F__)
  return ShortVec(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return ShortVec(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  ShortVec out;
  for (int i = 0; i < kLanes; ++i) out[i] = c10::Half(value[i]).x;
  return out;
#endif
}

template <class T>
FCE_INLINE Vec load(const T* from, int count = kLanes) {
  if constexpr (sizeof(T) == 4) return read<Vec>(from, count);
  else return widen(T{}, read<ShortVec>(from, count));
}

template <class T>
FCE_INLINE void store(T* to, Vec value, int count = kLanes) {
  if constexpr (sizeof(T) == 4) write(to, value, count);
  else write(to, narrow(T{}, value), count);
}

constexpr std::make_index_sequence<kLanes> kEveryLane;

// Lane i comes from lane From[i] of `a` and `b` laid end to end.
template <int... From>
FCE_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, IntVec{From...});
#endif
}

template <int First, size_t... Lane>
FCE_INLINE Vec every_other(Vec a, Vec b, std::index_sequence<Lane...>) {
  return shuffle<(First + 2 * Lane)...>(a, b);
}

// Two vectors, for work that treats all elements alike. bfloat16 comes as the even elements and
// then the odd ones, which needs no shuffle. So does whatever goes with it, as Order says.
template <class Order, class T>
FCE_INLINE void load_pair(const T* from, Vec* to) {
  if constexpr (!std::is_same_v<Order, BFloat16>) {
    to[0] = load(from);
    to[1] = load(from + kLanes);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits both = read<Bits>(from, kLanes);
    to[0] = Vec(both << 16);
    to[1] = Vec(both & 0xffff0000u);
  } else {
    // A NaN may have any bits here; see store_pair.
    const auto plain = [](Vec x) FCE_LAMBDA { return x == x ? x : __builtin_nanf("") - Vec{}; };
    const Vec first = plain(load(from)), second = plain(load(from + kLanes));
    to[0] = every_other<0>(first, second, kEveryLane);
    to[1] = every_other<1>(first, second, kEveryLane);
  }
}

// The element that load_pair puts in each lane of its vector i, in a run of pairs.
template <class T>
FCE_INLINE IntVec elements_in_pairs(int i) {
  if constexpr (!std::is_same_v<T, BFloat16>) return lane_numbers() + i * kLanes;
  return 2 * lane_numbers() + (i / 2 * 2 * kLanes + i % 2);
}

// Where load_pair puts an element of a run of pairs, counting through the vectors' lanes.
template <class T>
FCE_INLINE unsigned place_in_pairs(unsigned element) {
  if constexpr (!std::is_same_v<T, BFloat16>) return element;
  const unsigned within = element % (2 * kLanes);
  return element - within + within % 2 * kLanes + within / 2;
}

// Undoes load_pair. A NaN must have its low 16 bits clear, or rounding could carry out of it.
template <class T>
FCE_INLINE void store_pair(T* to, Vec first, Vec second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    write(to, round_to_high_half(first) >> 16 | (round_to_high_half(second) & 0xffff0000u), kLanes);
  } else {
    store(to, first);
    store(to + kLanes, second);
  }
}

template <class T>
FCE_INLINE float widen(T x) {
  if constexpr (sizeof(T) == 4) return x;
  else return widen(T{}, ShortVec{x.bits})[0];
}

// Ties go to even, as in torch, so that a guess at a gradient is rounded as the real one is.
template <class T>
FCE_INLINE T narrow(float x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    const Vec value = x - Vec{};
    const bool down = std::is_same_v<T, BFloat16> && (Bits(value)[0] & 0x1ffff) == 0x8000;
    return T{narrow(T{}, Vec(Bits(value) - unsigned{down}))[0]};
  }
}

FCE_INLINE bool any_greater(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(a > b));
#else
  const IntVec greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
#endif
}

// Keeps the first `count` lanes, and fills the rest.
FCE_INLINE Vec first_lanes(Vec v, int count, float fill) {
  return count == kLanes ? v : lane_numbers() < count ? v : fill - Vec{};
}

// Lane i comes from lane i ^ Flip: of `b` where i has the bit Side, else of `a`.
template <int Flip, int Side, size_t... Lane>
FCE_INLINE Vec mix_lanes(Vec a, Vec b, std::index_sequence<Lane...>) {
  return shuffle<((Lane ^ Flip) + (Lane & Side ? kLanes : 0))...>(a, b);
}

// Combines all lanes, and leaves the result in each.
template <int Distance = kLanes / 2, class Combine>
FCE_INLINE Vec across_lanes(Vec v, Combine combine) {
  v = combine(v, mix_lanes<Distance, 0>(v, v, kEveryLane));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(v, combine);
  return v;
}

// Combines the lanes of v[i] into lane i of the result, halving the vectors at each step.
template <int Distance = kLanes / 2, class Combine>
FCE_INLINE Vec across_each(Vec* v, Combine combine) {
  FCE_UNROLL
  for (int i = 0; i < Distance; ++i) {
    v[i] = combine(mix_lanes<0, Distance>(v[i], v[i + Distance], kEveryLane),
                   mix_lanes<Distance, Distance>(v[i], v[i + Distance], kEveryLane));
  }
  if constexpr (Distance > 1) return across_each<Distance / 2>(v, combine);
  return v[0];
}

}  // namespace
}  // namespace fused_ce

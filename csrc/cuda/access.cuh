// Moves elements between memory and registers, 16 bytes at a time at any alignment.
#pragma once

#include "cuda/math.cuh"

namespace fused_ce::cuda {
namespace {

// Elements in 16 bytes.
template <class T>
constexpr int kWidth = 16 / sizeof(T);

template <class T>
FCE_INLINE void unpack(uint4 vector, float* out) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  FCE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      out[i] = as_float(words[i]);
    } else {
      out[2 * i] = widen(T{uint16_t(words[i])});
      out[2 * i + 1] = std::is_same_v<T, BFloat16> ? as_float(words[i] & 0xffff0000u)
                                                   : widen(T{uint16_t(words[i] >> 16)});
    }
  }
}

template <class T>
FCE_INLINE uint4 pack(const float* values) {
  uint32_t words[4];
  FCE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) words[i] = as_bits(values[i]);
    else words[i] = round_pair(T{}, values[2 * i], values[2 * i + 1]);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Bytes past the last 16-byte boundary.
FCE_INLINE int skew_of(const void* address) { return reinterpret_cast<uintptr_t>(address) & 15; }

// Elements before the next 16-byte boundary.
template <class T>
FCE_INLINE int head_of(const T* address) {
  return (-skew_of(address) & 15) / int(sizeof(T));
}

// The 16 bytes that start `skew` bytes into a pair of vectors.
FCE_INLINE uint4 realign(uint4 low, uint4 high, int skew) {
  uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // Selects, since a run-time index would move the array to local memory.
  FCE_UNROLL
  for (int i = 0; i < 6; ++i) w[i] = skew & 8 ? w[i + 2] : w[i];
  FCE_UNROLL
  for (int i = 0; i < 5; ++i) w[i] = skew & 4 ? w[i + 1] : w[i];
  const int bits = (skew & 3) * 8;
  return {funnel_shift(w[0], w[1], bits), funnel_shift(w[1], w[2], bits),
          funnel_shift(w[2], w[3], bits), funnel_shift(w[3], w[4], bits)};
}

// N adjacent elements of an operand whose alignment the row was not cut for. Whole vectors are cut
// out of the aligned ones around them, so the caller must own those too.
template <int N, class T>
FCE_INLINE void load_floats(const T* from, float* out) {
  if constexpr (N < kWidth<T>) {
    FCE_UNROLL
    for (int i = 0; i < N; ++i) out[i] = widen(from[i]);
  } else {
    const int skew = skew_of(from);
    const char* aligned = reinterpret_cast<const char*>(from) - skew;
    FCE_UNROLL
    for (int i = 0; i < N; i += kWidth<T>, aligned += 16) {
      const uint4 low = load16(aligned);
      unpack<T>(skew ? realign(low, load16(aligned + 16), skew) : low, out + i);
    }
  }
}

}  // namespace
}  // namespace fused_ce::cuda

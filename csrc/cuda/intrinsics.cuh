// Everything that the kernels need from the GPU and its runtime. The tests replace this one header
// to run the same kernel source on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>
#include <stdexcept>
#include <string>

#include "problem.h"

#define FCE_KERNEL(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define FCE_SHARED __shared__
#define FCE_ASSERT(condition) assert(condition)

namespace fused_ce::cuda {
namespace {

// Every thread of the warp must call this.
template <class V>
FCE_INLINE V shuffle_xor(V value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}
FCE_INLINE void sync_warp() { __syncwarp(); }
FCE_INLINE void sync_block() { __syncthreads(); }

FCE_INLINE uint4* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return memory;
}

// Not __ldg: the gradient may be written over the logits.
FCE_INLINE uint4 load16(const void* from) { return *static_cast<const uint4*>(from); }
FCE_INLINE void store16(void* to, uint4 value) { *static_cast<uint4*>(to) = value; }
// Evict-first, to leave the L2 cache to logits that will be read again.
FCE_INLINE void stream16(void* to, uint4 value) { __stcs(static_cast<uint4*>(to), value); }
FCE_INLINE void prefetch(const void* global) { asm volatile("prefetch.L2 [%0];" ::"l"(global)); }

FCE_INLINE uint32_t funnel_shift(uint32_t low, uint32_t high, int bits) {
  return __funnelshift_r(low, high, bits);
}
FCE_INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
FCE_INLINE uint32_t as_bits(float value) { return __float_as_uint(value); }

FCE_INLINE float fast_exp2(float x) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

FCE_INLINE float fast_reciprocal(float x) {
  float out;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

FCE_INLINE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// Rounds two values; the first goes to the low half, which is the lower address.
FCE_INLINE uint32_t round_pair(BFloat16, float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}
FCE_INLINE uint32_t round_pair(Half, float first, float second) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fused_ce: CUDA error: ") + cudaGetErrorString(error));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}
inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
inline int shared_bytes_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// Throws if the library has no code that this device can run.
template <class Kernel>
void require_code(Kernel kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
}

template <class Kernel>
void allow_shared_bytes(Kernel kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

template <class... Args>
void launch(void (*kernel)(Args...), unsigned blocks, unsigned slices, int threads,
            int shared_bytes, void* stream, Args... args) {
  kernel<<<dim3(blocks, slices), threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      args...);
  check(cudaGetLastError());
}

}  // namespace
}  // namespace fused_ce::cuda

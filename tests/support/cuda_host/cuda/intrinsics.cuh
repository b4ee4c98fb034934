// Stands in for csrc/cuda/intrinsics.cuh, so that g++ can run the kernels. It checks alignment and
// launch limits, and says nothing of speed or of the memory model.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "fibres.h"
#include "problem.h"

#define FCE_KERNEL(threads, blocks) void
#define FCE_SHARED static
#define FCE_ASSERT(condition) ::fused_ce::cuda::expect(condition, "device-side assert: " #condition)
#define threadIdx ::host::machine.thread
#define blockIdx ::host::machine.block
#define blockDim ::host::machine.block_size
#define gridDim ::host::machine.grid_size

struct uint4 {
  uint32_t x, y, z, w;
};

namespace fused_ce::cuda {
namespace {

using host::machine;
using host::Planted;

inline void expect(bool condition, const char* fault) {
  if (!condition) machine.fault = fault;
}

inline void sync_warp() { machine.wait(host::Waiting::kWarp); }
inline void sync_block() { machine.wait(host::Waiting::kBlock); }

template <class V>
V shuffle_xor(V value, int distance) {
  const unsigned self = threadIdx.x, slot = machine.fibres[self].shuffles++ % 2;
  expect(distance < 32, "a shuffle leaves its warp");
  std::memcpy(&machine.fibres[self].offered[slot], &value, sizeof value);
  sync_warp();
  if (machine.planted == Planted::kShuffle && distance == 16) return value;
  std::memcpy(&value, &machine.fibres[self ^ distance].offered[slot], sizeof value);
  return value;
}

// Poisoned before each block, with a margin that must stay so.
constexpr int kSharedMargin = 4096;
constexpr uint4 kPoison = {~0u, ~0u, ~0u, ~0u};
std::vector<uint4> shared_memory;
inline uint4* dynamic_shared() { return shared_memory.data(); }

template <class T>
T* aligned(T* address) {
  expect(reinterpret_cast<uintptr_t>(address) % 16 == 0, "misaligned address");
  ++machine.vector_accesses;
  return address;
}
inline uint4 load16(const void* from) { return *static_cast<const uint4*>(aligned(from)); }
inline void store16(void* to, uint4 value) {
  if (machine.planted == Planted::kStore) value.w = 0;
  *static_cast<uint4*>(aligned(to)) = value;
}
inline void stream16(void* to, uint4 value) { store16(to, value); }
inline void prefetch(const void* global) { *static_cast<const volatile char*>(global); }

inline uint32_t funnel_shift(uint32_t low, uint32_t high, int bits) {
  return uint32_t((uint64_t{high} << 32 | low) >> (bits & 31));
}
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline float fast_exp2(float x) {
  if (machine.planted == Planted::kExp) x *= 1.0002f;
  return x < -126.f ? 0.f : exp2f(x);
}
inline float fast_reciprocal(float x) { return 1.f / x; }
inline float half_to_float(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }

inline uint32_t round_pair(BFloat16, float first, float second) {
  return c10::BFloat16(first).x | uint32_t{c10::BFloat16(second).x} << 16;
}
inline uint32_t round_pair(Half, float first, float second) {
  if (machine.planted == Planted::kHalfRounding) std::swap(first, second);
  return c10::Half(first).x | uint32_t{c10::Half(second).x} << 16;
}

inline int multiprocessors() { return machine.multiprocessors; }
inline int shared_bytes_limit() { return 99 << 10; }  // as on consumer GPUs

template <class Kernel>
void require_code(Kernel) {}

std::set<void*> opted_in;

template <class Kernel>
void allow_shared_bytes(Kernel kernel, int) {
  opted_in.insert(reinterpret_cast<void*>(kernel));
}

template <class... Args>
void launch(void (*kernel)(Args...), unsigned blocks, unsigned slices, int threads,
            int shared_bytes, void*, Args... args) {
  constexpr int kStaticBytes = 3072;  // test_machine_code.py holds the kernels to this
  const int limit = opted_in.count(reinterpret_cast<void*>(kernel)) ? shared_bytes_limit() : 49152;
  if (blocks < 1 || slices < 1 || slices > 65535 || threads > 1024 || threads % 32 ||
      shared_bytes + kStaticBytes > limit || machine.planted == Planted::kLaunch ||
      (machine.planted == Planted::kSharedMemory && shared_bytes > 49152)) {
    throw std::logic_error("invalid launch configuration");
  }
  ++machine.launches;
  machine.fault.clear();
  gridDim = {blocks, slices};
  blockDim = {unsigned(threads), 1};
  machine.body = [&] { kernel(args...); };
  for (unsigned i = 0; i < blocks * slices; ++i) {
    const unsigned block = machine.nth(i, blocks * slices);
    blockIdx = {block % blocks, block / blocks};
    if (machine.planted == Planted::kSlices && blockIdx.y == 1) blockIdx.y = 0;
    shared_memory.assign((shared_bytes + kSharedMargin) / 16, kPoison);
    machine.run_block();
    for (size_t at = shared_bytes / 16; at < shared_memory.size(); ++at) {
      expect(!std::memcmp(&shared_memory[at], &kPoison, 16), "shared memory overrun");
    }
  }
  if (!machine.fault.empty()) throw std::runtime_error(machine.fault);
}

}  // namespace
}  // namespace fused_ce::cuda

// Runs one CUDA block on the host, with a fibre for each thread.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace host {

struct Index {
  unsigned x, y;
};

enum class Waiting { kNothing, kWarp, kBlock, kFinished };

struct Fibre {
  static constexpr size_t kStackBytes = 64 << 10;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Waiting waiting;
  unsigned shuffles;
  uint64_t offered[2];  // alternating, so that a lane may run one shuffle ahead
};

struct Machine {
  int multiprocessors = 1;
  int64_t vector_accesses = 0;
  bool reversed = false;
  std::string fault;
  Index thread, block, block_size, grid_size;
  std::vector<Fibre> fibres{1024};
  ucontext_t scheduler;
  std::function<void()> body;

  void wait(Waiting what) {
    fibres[thread.x].waiting = what;
    swapcontext(&fibres[thread.x].context, &scheduler);
  }

  unsigned nth(unsigned i, unsigned count) const { return reversed ? count - 1 - i : i; }

  // Each warp runs as far ahead of the next as it can, which exposes a missing barrier.
  Waiting run_warp(unsigned first) {
    for (;;) {
      for (unsigned i = 0; i < 32; ++i) {
        thread.x = first + nth(i, 32);
        swapcontext(&scheduler, &fibres[thread.x].context);
      }
      const Waiting waiting = fibres[first].waiting;
      for (unsigned i = 1; i < 32; ++i) {
        if (fibres[first + i].waiting != waiting) throw std::logic_error("a warp diverged");
      }
      if (waiting != Waiting::kWarp) return waiting;
    }
  }

  void run_block();
};

inline Machine machine;

inline void Machine::run_block() {
  const auto entry = [] {
    machine.body();
    machine.wait(Waiting::kFinished);
  };
  for (unsigned i = 0; i < block_size.x; ++i) {
    Fibre& fibre = fibres[i];
    getcontext(&fibre.context);
    fibre.context.uc_stack = {.ss_sp = fibre.stack.get(), .ss_size = Fibre::kStackBytes};
    makecontext(&fibre.context, entry, 0);
    fibre.shuffles = 0;
  }
  const unsigned warps = block_size.x / 32;
  for (unsigned finished = 0; finished < warps;) {
    for (unsigned i = 0; i < warps; ++i) {
      finished += run_warp(32 * nth(i, warps)) == Waiting::kFinished;
    }
    if (finished % warps) throw std::logic_error("some warps skipped a barrier");
  }
}

}  // namespace host

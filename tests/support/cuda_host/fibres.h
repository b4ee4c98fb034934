// Runs one CUDA block on the host, with a fibre for each thread.
#pragma once

#include <setjmp.h>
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
  std::unique_ptr<char[]> stack;
  jmp_buf start, paused;
  jmp_buf* next;
  Waiting waiting;
  unsigned shuffles;
  uint64_t offered[2];  // alternating, so that a lane may run one shuffle ahead
};

// A fault that a test may plant, in the order of FAULTS in __init__.py.
enum class Planted {
  kNone,
  kShuffle,
  kExp,
  kStore,
  kHalfRounding,
  kSlices,
  kSharedMemory,
  kLaunch
};

struct Machine {
  Planted planted = Planted::kNone;
  int multiprocessors = 1;
  int64_t vector_accesses = 0, launches = 0;
  bool reversed = false;
  std::string fault;
  Index thread, block, block_size, grid_size;
  std::vector<Fibre> fibres{1024};
  jmp_buf scheduler;
  std::function<void()> body;

  // swapcontext would make a system call each time, for the signal mask.
  static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
  }

  void wait(Waiting what) {
    Fibre& fibre = fibres[thread.x];
    fibre.waiting = what;
    fibre.next = &fibre.paused;
    jump(fibre.paused, scheduler);
  }

  unsigned nth(unsigned i, unsigned count) const { return reversed ? count - 1 - i : i; }

  // Each warp runs as far ahead of the next as it can, which exposes a missing barrier.
  Waiting run_warp(unsigned first) {
    for (;;) {
      for (unsigned i = 0; i < 32; ++i) {
        thread.x = first + nth(i, 32);
        jump(scheduler, *fibres[thread.x].next);
      }
      const Waiting waiting = fibres[first].waiting;
      for (unsigned i = 1; i < 32; ++i) {
        if (fibres[first + i].waiting != waiting) throw std::logic_error("a warp diverged");
      }
      if (waiting != Waiting::kWarp) return waiting;
    }
  }

  void create(unsigned index);
  void run_block();
};

inline Machine machine;

// Runs a new fibre up to the point from which each block starts it.
inline void Machine::create(unsigned index) {
  const auto entry = [] {
    if (!_setjmp(machine.fibres[machine.thread.x].start)) _longjmp(machine.scheduler, 1);
    machine.body();
    machine.wait(Waiting::kFinished);
  };
  thread.x = index;
  fibres[index].stack.reset(new char[Fibre::kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibres[index].stack.get(), .ss_size = Fibre::kStackBytes};
  makecontext(&context, entry, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline void Machine::run_block() {
  for (unsigned i = 0; i < block_size.x; ++i) {
    if (!fibres[i].stack) create(i);
    fibres[i].next = &fibres[i].start;
    fibres[i].shuffles = 0;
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

// Runs a kernel on the CPU, with one fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts. So a missing block barrier lets the
// first warp read what the others have not yet written.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include <opdock/device.h>

extern "C" char __start_block_memory[], __stop_block_memory[];

namespace opdock {
namespace {

// Passed by value, it lands on the stack just as any kernel's smaller struct would.
struct alignas(8) Arguments {
  char bytes[4096];
};

enum class State { ready, at_warp_barrier, at_block_barrier, done };

struct Place {
  ucontext_t context;
  void* saved[5];
  bool is_saved;
};

__attribute__((noinline)) void jump_to(Place& to) {
  if (to.is_saved) __builtin_longjmp(to.saved, 1);
  setcontext(&to.context);
}

// swapcontext would make a system call each time.
__attribute__((noinline)) void switch_to(Place& to, Place& from) {
  from.is_saved = true;
  if (!__builtin_setjmp(from.saved)) jump_to(to);
}

struct Fiber : Place {
  State state;
  u32 offered;
  alignas(64) char stack[48 << 10];
} fibers[kThreads];

Place scheduler;
void (*kernel)(Arguments);
Arguments arguments;
int thread, block, blocks, lanes;

void pause(State state) {
  fibers[thread].state = state;
  switch_to(scheduler, fibers[thread]);
}

void run_fiber() {
  for (;;) {
    kernel(arguments);
    pause(State::done);
  }
}

// Releases the fibers if all of them wait at this kind of barrier.
bool release(int first, int count, State barrier) {
  for (int i = first; i < first + count; ++i)
    if (fibers[i].state != barrier) return false;
  for (int i = first; i < first + count; ++i) fibers[i].state = State::ready;
  return true;
}

bool run_block() {
  // Shared memory starts as garbage, and never as what the last block left.
  for (char* byte = __start_block_memory; byte < __stop_block_memory; ++byte) *byte = -1;
  for (Fiber& fiber : fibers) {
    if (fiber.state != State::done) {  // it is new, or a failed block left it waiting
      getcontext(&fiber.context);
      fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
      makecontext(&fiber.context, run_fiber, 0);
      fiber.is_saved = false;
    }
    fiber.state = State::ready;
  }
  do {
    for (int first = 0; first < kThreads; first += lanes) {
      do {
        for (thread = first; thread < first + lanes; ++thread)
          if (fibers[thread].state == State::ready) switch_to(fibers[thread], scheduler);
      } while (release(first, lanes, State::at_warp_barrier));
    }
  } while (release(0, kThreads, State::at_block_barrier));
  for (const Fiber& fiber : fibers)
    if (fiber.state != State::done) return false;  // it waits for others that have left
  return true;
}

}  // namespace

int thread_index() { return thread; }
int block_index() { return block; }
int block_count() { return blocks; }
int warp_size() { return lanes; }
void sync_block() { pause(State::at_block_barrier); }

u32 shuffle_xor(u32 x, int mask) {
  if (mask >= lanes) std::abort();
  fibers[thread].offered = x;
  pause(State::at_warp_barrier);
  const u32 taken = fibers[thread ^ mask].offered;
  pause(State::at_warp_barrier);
  return taken;
}

}  // namespace opdock

bool emulate(void* function, unsigned grid, unsigned threads, int warp, const void* packed) {
  using namespace opdock;
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  if (threads != kThreads || grid == 0) return false;
  kernel = reinterpret_cast<void (*)(Arguments)>(function);
  std::memcpy(&arguments, packed, sizeof arguments);
  blocks = int(grid), lanes = warp;
  for (block = blocks - 1; block >= 0; --block)  // backwards, since no order is promised
    if (!run_block()) return false;
  return true;
}

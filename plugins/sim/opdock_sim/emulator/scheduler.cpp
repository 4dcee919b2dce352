// Runs a kernel on the CPU, one block at a time, with a fiber for each thread of the block.
//
// A warp runs until it must wait, or its turn ends, before the next one starts. So a missing
// barrier lets the first warp read what the others have not yet written.
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include "emulator.h"

namespace opdock_sim {

Launch launch;
Dim3 thread_id, block_id, block_size, grid_size;
int running;
Range own_stack;

namespace {

enum class State { unstarted, ready, yielded, at_active_mask, at_warp_barrier, at_block_barrier, done };

struct Context {
  jmp_buf registers;
};

struct Fiber : Context {
  State state;
  Dim3 id;
  int line;        // of the block barrier or the __activemask that it waits at
  uint64_t lanes;  // those that it waits for at a warp barrier, and then those that came
  uint64_t offered;
  bool orders_memory;
};

template <size_t kBytes>
struct alignas(8) Bytes {
  char bytes[kBytes];
};

Fiber fibers[kMostThreads];
int threads;  // in a block
// The odd size keeps the stacks' tops in different cache sets.
using Stack = char[(128 << 10) + 192];
Stack* stacks;  // outside this library's segments, which a kernel may write to
Context scheduler;
Bytes<4096> arguments;
uint64_t exchanged[kMostThreads];
uint64_t barriers, last_block_barrier;
// For each thread, the time before which __syncwarp has ordered each lane's accesses ahead of its own.
uint64_t synced[kMostThreads][64];
int votes;
time_t deadline;
char fault[512];
pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

// swapcontext would make a system call each time.
[[noreturn]] void jump(Context& to) { _longjmp(to.registers, 1); }

void pause(State state) {
  finish_write();
  if (state != State::yielded) finish_read();
  Fiber& fiber = fibers[running];
  fiber.state = state;
  if (!_setjmp(fiber.registers)) jump(scheduler);
}

// The kernel's struct is of an unknown type, so it is put wherever the ABI might want it.
template <size_t kBytes>
__attribute__((noinline)) void call_kernel() {
  uint64_t words[2];
  double second;
  memcpy(words, &arguments, sizeof words);
  memcpy(&second, words + 1, sizeof second);
  const auto& whole = reinterpret_cast<const Bytes<kBytes>&>(arguments);
#if defined(__x86_64__)
  reinterpret_cast<void (*)(uint64_t, uint64_t, double, Bytes<kBytes>)>(launch.kernel)(words[0], words[1], second, whole);
#else
  if (launch.argument_bytes <= sizeof words) reinterpret_cast<void (*)(uint64_t, uint64_t)>(launch.kernel)(words[0], words[1]);
  else reinterpret_cast<void (*)(Bytes<kBytes>)>(launch.kernel)(whole);
#endif
}

void run_fiber() {
  for (;;) {
    launch.argument_bytes <= 512 ? call_kernel<512>() : call_kernel<sizeof arguments>();
    pause(State::done);
  }
}

__attribute__((noinline)) void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof stacks[thread];
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  running = thread, thread_id = fibers[thread].id;
  own_stack = {stacks[thread], sizeof stacks[thread]};
  if (_setjmp(scheduler.registers)) return;
  fibers[thread].state == State::unstarted ? start(thread) : jump(fibers[thread]);
}

Name name_of(Dim3 id, Dim3 size) {
  Name name;
  snprintf(name.text, sizeof name.text, size.y == 1 && size.z == 1 ? "%u" : "(%u, %u, %u)", id.x, id.y, id.z);
  return name;
}

void note_fault(const char* format, va_list values) {
  const int used = snprintf(fault, sizeof fault, "thread %s of block %s ", name_of(fibers[running].id, block_size).text,
                            name_of(block_id, grid_size).text);
  vsnprintf(fault + used, sizeof fault - used, format, values);
}

__attribute__((format(printf, 2, 3))) void blame(int thread, const char* format, ...) {
  va_list values;
  va_start(values, format);
  running = thread;
  note_fault(format, values);
  va_end(values);
}

// A block's last warp may be partial.
int width_of_warp(int first) { return threads - first < launch.warp_size ? threads - first : launch.warp_size; }

template <class Test>
uint64_t lanes_where(int first, Test test) {
  uint64_t lanes = 0;
  for (int lane = width_of_warp(first); lane--;) lanes |= uint64_t(test(fibers[first + lane])) << lane;
  return lanes;
}

uint64_t lanes_in(int first, State state) {
  return lanes_where(first, [=](const Fiber& each) { return each.state == state; });
}

template <class Visit>
void for_each_lane(uint64_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctzll(lanes));
}

// Each of these lanes now follows all that any of them had done, or had followed.
void order_memory(int first, uint64_t lanes) {
  uint64_t times[64] = {};
  ++barriers;
  for_each_lane(lanes, [&](int lane) {
    for (int other = 0; other < launch.warp_size; ++other)
      if (times[other] < synced[first + lane][other]) times[other] = synced[first + lane][other];
    times[lane] = barriers;
  });
  for_each_lane(lanes, [&](int lane) { memcpy(synced[first + lane], times, sizeof times); });
}

void release_lanes(int first, uint64_t group) {
  for_each_lane(group, [=](int lane) {
    Fiber& fiber = fibers[first + lane];
    exchanged[first + lane] = fiber.offered;
    fiber.lanes = group, fiber.state = State::ready;
  });
}

// A shuffle waits for each lane that its mask names, unless that lane has returned.
bool release_warp(int first) {
  uint64_t waiting = lanes_in(first, State::at_warp_barrier);
  if (!waiting) return false;
  const uint64_t done = lanes_in(first, State::done), live = ~done & ~0ull >> (64 - width_of_warp(first));
  bool is_released = false;
  while (waiting) {
    const Fiber& leader = fibers[first + __builtin_ctzll(waiting)];
    const uint64_t group = waiting & lanes_where(first, [&](const Fiber& each) {
      return each.lanes == leader.lanes && each.orders_memory == leader.orders_memory;
    });
    waiting &= ~group;
    if (group != (leader.lanes & live)) continue;
    if (leader.orders_memory) order_memory(first, group | (leader.lanes & done));
    release_lanes(first, group);
    is_released = true;
  }
  return is_released;
}

// Once no lane can run on, the earliest line goes first, so that branches join again.
bool release_active_lanes(int first) {
  const uint64_t waiting = lanes_in(first, State::at_active_mask);
  if (!waiting || lanes_in(first, State::yielded)) return false;
  int line = __INT_MAX__;
  for_each_lane(waiting, [&](int lane) { line = fibers[first + lane].line < line ? fibers[first + lane].line : line; });
  release_lanes(first, waiting & lanes_where(first, [=](const Fiber& each) { return each.line == line; }));
  return true;
}

void run_warp(int first) {
  const int end = first + width_of_warp(first);
  do {
    for (int thread = first; thread < end && !*fault; ++thread) {
      const State state = fibers[thread].state;
      if (state == State::ready || state == State::yielded || state == State::unstarted) resume(thread);
    }
  } while (!*fault && (release_warp(first) || release_active_lanes(first)));
}

const char* describe(const Fiber& fiber) {
  static char text[64];
  if (fiber.state == State::at_warp_barrier) return "waits at a shuffle or a warp's barrier";
  snprintf(text, sizeof text, "waits at the barrier on line %d", fiber.line);
  return text;
}

// Returns whether any thread can run on. As on a card, a thread that has returned counts as arrived.
bool release_block() {
  int waiter = -1;
  for (int thread = threads - 1; thread >= 0; --thread) {
    if (fibers[thread].state == State::yielded) return true;
    if (fibers[thread].state != State::done) waiter = thread;
  }
  if (waiter < 0) return false;
  const Fiber& first = fibers[waiter];
  if (first.state == State::at_warp_barrier)
    return blame(waiter, "is deadlocked at a shuffle or a warp's barrier: a lane that its mask names never arrives"), false;
  votes = 0;
  for (int thread = waiter; thread < threads; ++thread) {
    const Fiber& other = fibers[thread];
    if (other.state == State::done) continue;
    if (other.state != State::at_block_barrier || other.line != first.line) {
      blame(waiter, "is deadlocked at the barrier on line %d: thread %s %s", first.line, name_of(other.id, block_size).text,
            describe(other));
      return false;
    }
    votes += int(other.offered);
  }
  for (int thread = waiter; thread < threads; ++thread)
    if (fibers[thread].state != State::done) fibers[thread].state = State::ready;
  last_block_barrier = ++barriers;
  return true;
}

time_t seconds_of_work() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);  // which a debugger's pause does not advance
  return time.tv_sec;
}

void check_deadline() {
  if (!deadline) deadline = seconds_of_work() + launch.timeout;  // only now, since most blocks are brief
  if (seconds_of_work() > deadline)
    fail("is still running after %d s. It may be waiting for another block, and blocks run one at a time here", launch.timeout);
}

void wait_at(State state) {
  static unsigned waits;
  if (++waits % (1 << 16) == 0) check_deadline();
  pause(state);
}

void run_block() {
  begin_block();
  last_block_barrier = ++barriers;
  deadline = 0;
  for (int thread = 0; thread < threads; ++thread)
    if (fibers[thread].state == State::done) fibers[thread].state = State::ready;
  do {
    for (int first = 0; first < threads && !*fault; first += launch.warp_size) run_warp(first);
  } while (!*fault && release_block());
}

Dim3 id_in(Dim3 size, uint64_t place) {
  return {unsigned(place % size.x), unsigned(place / size.x % size.y), unsigned(place / size.x / size.y)};
}

Dim3 dim3_of(const int64_t (&size)[3]) { return {unsigned(size[0]), unsigned(size[1]), unsigned(size[2])}; }

void run_grid() {
  grid_size = dim3_of(launch.blocks), block_size = dim3_of(launch.threads);
  threads = block_size.x * block_size.y * block_size.z;
  for (int thread = 0; thread < threads; ++thread) fibers[thread].id = id_in(block_size, thread);
  *fault = 0;
  begin_launch();
  // Backwards, since a GPU promises no order.
  for (uint64_t block = uint64_t(grid_size.x) * grid_size.y * grid_size.z; block-- && !*fault;) {
    block_id = id_in(grid_size, block);
    run_block();
  }
  if (*fault)  // it leaves fibers midway, and may have corrupted any stack
    for (Fiber& fiber : fibers) fiber.state = State::unstarted;
}

bool fits(const int64_t (&size)[3], int64_t x, int64_t y, int64_t z) {
  return size[0] >= 1 && size[1] >= 1 && size[2] >= 1 && size[0] <= x && size[1] <= y && size[2] <= z;
}

// The limits are those of NVIDIA's cards.
const char* broken_limit(const Launch& asked) {
  if (!fits(asked.blocks, __INT_MAX__, 65535, 65535)) return "a grid has from 1 to (2147483647, 65535, 65535) blocks";
  if (!fits(asked.threads, kMostThreads, kMostThreads, 64) || asked.threads[0] * asked.threads[1] * asked.threads[2] > kMostThreads)
    return "a block has from 1 to 1024 threads, and at most 64 along z";
  if (asked.shared_bytes < 0 || asked.shared_bytes > kMostSharedBytes) return "a block has from 0 to 49152 bytes of shared memory";
  return asked.argument_bytes > sizeof arguments ? "a kernel's arguments take at most 4096 bytes" : nullptr;
}

bool map_stacks() {
  // The extra stack takes what the last thread writes past its own.
  void* memory = mmap(nullptr, kSpareStackBytes + (kMostThreads + 1) * sizeof(Stack), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory != MAP_FAILED) stacks = reinterpret_cast<Stack*>(static_cast<char*>(memory) + kSpareStackBytes);
  return stacks;
}

int first_of_warp(int thread) { return thread & -launch.warp_size; }

}  // namespace

int sync_block(int line, bool vote) {
  fibers[running].line = line;
  fibers[running].offered = vote;
  wait_at(State::at_block_barrier);
  return votes;
}

WarpExchange meet(uint64_t lanes, uint64_t value, bool orders_memory) {
  Fiber& fiber = fibers[running];
  if (lanes == 0xffffffff) lanes = ~0ull;  // CUDA code's way to name a whole warp, of any size
  if (!(lanes >> running % launch.warp_size & 1)) fail("calls a warp function with a mask that leaves its own lane out");
  fiber.lanes = lanes, fiber.offered = value, fiber.orders_memory = orders_memory;
  wait_at(State::at_warp_barrier);
  return {fiber.lanes, exchanged + first_of_warp(running)};
}

uint64_t active_lanes(int line) {
  fibers[running].line = line;
  wait_at(State::at_active_mask);
  return fibers[running].lanes;
}

void yield() { wait_at(State::yielded); }

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  note_fault(format, values);
  va_end(values);
  jump(scheduler);
}

Name name_of(int thread) { return name_of(fibers[thread].id, block_size); }

uint64_t now() { return barriers; }

bool is_ordered(int thread, uint64_t time) {
  if (thread == running || time < last_block_barrier) return true;
  return first_of_warp(thread) == first_of_warp(running) && time < synced[running][thread % launch.warp_size];
}

}  // namespace opdock_sim

opdock_sim::Outcome opdock_sim_run(const opdock_sim::Launch* asked, char* reason, size_t reason_bytes) {
  using namespace opdock_sim;
  pthread_mutex_lock(&one_at_a_time);
  const char* refusal = broken_limit(*asked);
  if (!refusal && !stacks && !map_stacks()) refusal = "the host has no memory for the threads' stacks";
  if (!refusal) {
    launch = *asked;
    arguments = {};
    memcpy(&arguments, launch.arguments, launch.argument_bytes);
    run_grid();
    end_launch();
  }
  const Outcome outcome = refusal ? Outcome::refused : *fault ? Outcome::faulted : Outcome::finished;
  snprintf(reason, reason_bytes, "%s", refusal ? refusal : fault);  // before another host thread's launch begins
  pthread_mutex_unlock(&one_at_a_time);
  return outcome;
}

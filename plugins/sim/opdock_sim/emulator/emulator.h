// What the emulator's two halves and a kernel's view of CUDA share.
#pragma once

#include "launch.h"

#pragma GCC visibility push(hidden)
namespace opdock_sim {

constexpr int kMostThreads = 1024;
constexpr int kMostSharedBytes = 48 << 10;
constexpr size_t kSpareStackBytes = 64 << 20;  // below the lowest stack, for a frame that overflows it

struct Dim3 {
  unsigned x, y, z;
};

// scheduler.cpp
extern Launch launch;
extern Dim3 thread_id, block_id, block_size, grid_size;
extern int running;      // the running thread's place in its block, with x counting fastest
extern Range own_stack;  // the running thread's

// What the lanes of one warp brought to a shuffle or a vote.
struct WarpExchange {
  uint64_t lanes;  // a bit for each that came
  const uint64_t* values;
};

// `line` tells one barrier from another. Returns how many threads gave a true vote.
int sync_block(int line, bool vote = false);
// Only __syncwarp orders memory: shuffles and votes do not.
WarpExchange meet(uint64_t lanes, uint64_t value, bool orders_memory = false);
// The lanes that reach this line together.
uint64_t active_lanes(int line);
// Lets other threads run, in case this one spins while it waits for them.
void yield();
// Ends the launch. The text follows "thread T of block B ".
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// "7", or "(3, 1, 0)" where there is more than one dimension.
struct Name {
  char text[40];
};
Name name_of(int thread);

// A count of the barriers so far, and whether one orders another thread's access before this one's.
uint64_t now();
bool is_ordered(int thread, uint64_t time);

// checks.cpp
void begin_launch();
void end_launch();
void begin_block();
void* dynamic_shared();
// A thread's last read and write of shared memory are judged late: see check_shared.
void finish_read();
void finish_write();
void discard_pending_read(const void* address);
void load_atomically(const void* address, void* value, size_t bytes);
void store_atomically(void* address, const void* value, size_t bytes);

}  // namespace opdock_sim
#pragma GCC visibility pop

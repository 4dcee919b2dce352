// Runs many short parallel loops, one after another, inside one parallel region.
//
// Every thread walks the same sequence of loops, and draws numbered tasks from one counter. A task
// waits only for the tasks of earlier loops, so a thread that is late, or never starts, holds nobody
// up. And a waiting thread knows its next task, so it can fetch that task's memory meanwhile.
#pragma once

#include <opdock/parallel.h>

namespace opdock {

struct Bytes {
  const char* begin = nullptr;
  i64 count = 0;
};

class Phases {
 public:
  // Calls program(phases) on each thread.
  template <class Program>
  static void run(const Threads& threads, const Program& program) {
    Counters counters;
    parallel_for(threads, threads.count, 1, [&](i64, i64) {
      Phases phases(counters, threads.count);
      program(phases);
    });
  }

  // Calls body(begin, end) on ranges that cover [0, size), and start at multiples of `grain`.
  // `bytes` is what the loop reads in all, and first_read(begin, end) what a range starts with.
  template <class FirstRead, class Body>
  void loop(i64 size, i64 grain, i64 bytes, const FirstRead& first_read, const Body& body) {
    const i64 grains = (size + grain - 1) / grain, tasks = tasks_for(grains, bytes);
    for (; task_ < earlier_ + tasks; task_ = draw()) {
      const i64 index = task_ - earlier_, begin = index * grains / tasks * grain;
      const i64 end = index + 1 == tasks ? size : (index + 1) * grains / tasks * grain;
      wait(first_read(begin, end));
      body(begin, end);
      __atomic_fetch_add(&counters_.finished, 1, __ATOMIC_RELEASE);
    }
    earlier_ += tasks;
  }

  template <class Body>
  void alone(const Body& body) {
    loop(1, 1, 0, [](i64, i64) { return Bytes{}; }, [&](i64, i64) { body(); });
  }

 private:
  struct Counters {
    alignas(128) i64 drawn = 0;
    alignas(128) i64 finished = 0;
  };

  static constexpr i64 kLeastBytes = 8 << 10, kLongBytes = 512 << 10, kMostFetched = 192 << 10;

  Phases(Counters& counters, i64 threads) : counters_(counters), threads_(threads), task_(draw()) {}

  i64 draw() { return __atomic_fetch_add(&counters_.drawn, 1, __ATOMIC_RELAXED); }

  // A task starts with a wait for memory, so each thread gets one, unless there is enough to balance.
  i64 tasks_for(i64 grains, i64 bytes) const {
    i64 tasks = 1 + bytes / kLeastBytes;
    if (tasks >= threads_) tasks = threads_ * (1 + bytes / (threads_ * kLongBytes));
    return tasks < grains ? tasks : grains;
  }

  void wait(Bytes next) {
    const i64 most = next.count < kMostFetched ? next.count : kMostFetched;
    for (i64 fetched = 0; __atomic_load_n(&counters_.finished, __ATOMIC_ACQUIRE) < earlier_;) {
      if (fetched < most) {
        for (int line = 0; line < 8; ++line, fetched += 64) __builtin_prefetch(next.begin + fetched, 0, 2);
      } else {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
      }
    }
  }

  Counters& counters_;
  const i64 threads_;
  i64 task_, earlier_ = 0;
};

}  // namespace opdock

// How a host asks the emulator to run a kernel. _runtime.py has the same layout.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace opdock_sim {

struct Range {
  const char* begin;
  size_t bytes;

  bool holds(const void* address, size_t size) const {
    const size_t offset = uintptr_t(address) - uintptr_t(begin);
    return offset < bytes && size <= bytes - offset;
  }
};

struct Launch {
  void* kernel;           // it takes one struct, by value
  const void* arguments;  // that struct
  size_t argument_bytes;
  // Finds the device's allocation that holds an address. Only instrumented kernels need it.
  bool (*find_allocation)(const void* address, int device, Range* range);
  int64_t blocks[3], threads[3];
  int64_t shared_bytes;  // of dynamic shared memory
  int device, warp_size;
  int timeout;  // seconds, for one block
  // If given, it is told afterwards of some bytes that the kernel read or wrote in each allocation.
  void (*note_access)(const char* address, int device, bool is_write);
  // If given, it is told afterwards how many bytes the kernel read and wrote in each allocation.
  void (*note_traffic)(size_t bytes, uint64_t read, uint64_t written);
};

enum class Outcome { finished, refused, faulted };

}  // namespace opdock_sim

// Unless the kernel finished, `reason` gets a text that says why not.
extern "C" __attribute__((visibility("default"))) opdock_sim::Outcome opdock_sim_run(
    const opdock_sim::Launch* launch, char* reason, size_t reason_bytes);

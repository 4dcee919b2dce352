// For users' ops: one source that builds for the CPU, CUDA and ROCm.
#pragma once

#include "types.h"

namespace opdock {

// What `launch(name, *arguments, size=...)` sends. Each argument takes 8 bytes: a tensor is a
// pointer, a float a double, and an int, a bool or a dtype an i64.
template <class Arguments>
struct Launch {
  i64 size;
  Arguments arguments;
};

}  // namespace opdock

// OPDOCK_FOR_EACH(name, Arguments, element) makes a kernel that calls element(arguments, i) for
// every i below `size`, in parallel and in no fixed order.
#if defined(__CUDACC__) || defined(__HIP__) || defined(OPDOCK_DEVICE_HEADER)
#include "device.h"

#define OPDOCK_FOR_EACH(name, Arguments, element)                                             \
  OPDOCK_KERNEL name(const opdock::Launch<Arguments> launch) {                                \
    const opdock::i64 stride = opdock::i64(opdock::block_count()) * opdock::kThreads;         \
    opdock::i64 i = opdock::i64(opdock::block_index()) * opdock::kThreads;                    \
    for (i += opdock::thread_index(); i < launch.size; i += stride) element(launch.arguments, i); \
  }

#else
#include "parallel.h"

#define OPDOCK_FOR_EACH(name, Arguments, element)                                                 \
  OPDOCK_EXPORT void name(const opdock::Threads* threads, const opdock::Launch<Arguments>* launch) { \
    opdock::parallel_for(*threads, launch->size, 16384, [launch](opdock::i64 i, opdock::i64 end) { \
      for (const Arguments arguments = launch->arguments; i < end; ++i) element(arguments, i);    \
    });                                                                                           \
  }

#endif

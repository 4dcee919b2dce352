// For users' ops: one source that builds for the CPU, CUDA and ROCm.
#pragma once

#include "types.h"

namespace opdock {
namespace layout {

template <class T>
struct Kind { static constexpr char letter = 'q'; };
template <class T>
struct Kind<T*> { static constexpr char letter = 'P'; };
template <>
struct Kind<double> { static constexpr char letter = 'd'; };

// Initialises any member of 8 bytes, and notes its kind.
struct Word {
  char* kind;
  template <class T, class = char[sizeof(T) == 8 ? 1 : -1]>
  OPDOCK_INLINE operator T() const {
    return *kind = Kind<T>::letter, T{};
  }
};

template <class, class Struct, class... Words>
struct Takes { static constexpr bool value = false; };
template <class Struct, class... Words>
struct Takes<decltype(void(Struct{Words{}...})), Struct, Words...> { static constexpr bool value = true; };

// A struct as a list of words.
template <class Struct, int kMissing = sizeof(Struct) / 8, class... Words>
struct Of : Of<Struct, kMissing - 1, Words..., Word> {};

template <class Struct, class... Words>
struct Of<Struct, 0, Words...> {
  static constexpr bool is_whole_words =
      sizeof(Struct) % 8 == 0 && Takes<void, Struct, Words...>::value;

  static OPDOCK_INLINE void describe(char* kinds) {
    if constexpr (is_whole_words) (void)Struct{Words{kinds++}...};
  }
};

}  // namespace layout

// What `launch(name, *arguments, size=...)` sends. Each argument takes 8 bytes: a tensor is a
// pointer, a float a double, and an int, a bool or a dtype an i64.
template <class Arguments>
struct Launch {
  static_assert(sizeof(Arguments) <= 400 * 8, "a launch holds at most 400 arguments");
  static_assert(layout::Of<Arguments>::is_whole_words,
                "each argument must be a pointer, a double or an opdock::i64");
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

// NAME_layout lets `launch` check its arguments against the struct.
#define OPDOCK_FOR_EACH(name, Arguments, element)                                                 \
  OPDOCK_EXPORT void name##_layout(const opdock::Threads*, char* kinds) {                         \
    opdock::layout::Of<Arguments>::describe(kinds);                                               \
  }                                                                                               \
  OPDOCK_EXPORT void name(const opdock::Threads* threads, const opdock::Launch<Arguments>* launch) { \
    opdock::parallel_for(*threads, launch->size, 16384, [launch](opdock::i64 i, opdock::i64 end) { \
      for (const Arguments arguments = launch->arguments; i < end; ++i) element(arguments, i);    \
    });                                                                                           \
  }

#endif

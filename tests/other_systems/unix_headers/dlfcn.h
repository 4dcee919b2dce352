// What tests/gpu/stand_ins needs of Unix and of the emulator, to be built as nvcuda.dll.
// That driver lists devices, checks binaries and finds their kernels. It refuses every launch.
#pragma once

#include <launch.h>

struct Dl_info {
  const char* dli_fname;
};

constexpr int RTLD_NOW = 0;
inline int dladdr(void*, Dl_info*) { return 0; }
inline void* dlopen(const char*, int) { return nullptr; }
inline void* dlsym(void*, const char* name) { return const_cast<char*>(name); }
inline void pause() {}

extern "C" opdock_sim::Outcome opdock_sim_run(const opdock_sim::Launch*, char*, size_t) {
  return opdock_sim::Outcome::refused;
}

// Huge pages for the large results of CPU kernels.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "types.h"

namespace opdock {

// malloc maps a result this large anew on every call, and faulting in its small pages takes far
// longer than computing it. Only pages that will be filled are advised, so no memory is wasted.
// Only Linux takes such advice.
inline void prefer_huge_pages([[maybe_unused]] void* result, [[maybe_unused]] i64 bytes) {
#if defined(__linux__)
  constexpr u64 kHugePage = 2 << 20;
  if (bytes < 31 << 20) return;
  const u64 begin = (u64(result) + kHugePage - 1) & -kHugePage, end = (u64(result) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal costs only speed
#endif
}

}  // namespace opdock

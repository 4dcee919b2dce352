// The kernel that flatten would have: threads share the bytes of all tensors evenly.
#include <opdock/parallel.h>

#include <algorithm>
#include <cstring>

using namespace opdock;

OPDOCK_EXPORT void gather(const Threads* threads, char* flat, const char* const* tensors,
                          const i64* ends, i64 count) {
  parallel_for(*threads, ends[count - 1], 65536, [&](i64 begin, i64 end) {
    for (i64 i = std::upper_bound(ends, ends + count, begin) - ends; begin < end; ++i) {
      const i64 stop = std::min(ends[i], end);
      std::memcpy(flat + begin, tensors[i] + begin - (i ? ends[i - 1] : 0), stop - begin);
      begin = stop;
    }
  });
}

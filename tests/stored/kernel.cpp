#include <opdock/kernel.h>

struct Arguments {
  float* out;
  double scale;
  opdock::i64 shift;
};

OPDOCK_INLINE void element(const Arguments& a, opdock::i64 i) { a.out[i] = float(a.scale * i + a.shift); }

OPDOCK_FOR_EACH(ramp, Arguments, element)

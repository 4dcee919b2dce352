#include <opdock/kernel.h>

struct Arguments {  // in the order that `launch` gets them
  const float *x, *y;
  float* out;
  double alpha;
};

OPDOCK_INLINE void element(const Arguments& a, opdock::i64 i) {
  a.out[i] = float(a.alpha) * a.x[i] + a.y[i];
}

OPDOCK_FOR_EACH(old_axpy_kernel, Arguments, element)

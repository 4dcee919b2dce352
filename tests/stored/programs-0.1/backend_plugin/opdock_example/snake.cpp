#include <math.h>
#include <opdock/kernel.h>

struct Arguments {  // in the order that `launch` gets them
  const float* x;
  float* out;
  double alpha;
};

OPDOCK_INLINE void element(const Arguments& a, opdock::i64 i) {
  const float alpha = float(a.alpha), wave = sinf(alpha * a.x[i]);
  a.out[i] = a.x[i] + wave * wave / alpha;
}

OPDOCK_FOR_EACH(snake, Arguments, element)

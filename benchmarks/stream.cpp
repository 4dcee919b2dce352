// The memory traffic of a step and nothing else: the floor for any implementation.
#define STREAM(name)                                                                      \
  extern "C" void name(float* __restrict p, const float* __restrict g, float* __restrict m, \
                       float* __restrict v, long long count, int threads)

STREAM(adam) {
#pragma omp parallel for simd num_threads(threads)
  for (long long i = 0; i < count; ++i) {
    const float gradient = g[i], a = p[i], b = m[i], c = v[i];
    p[i] = a + gradient;
    m[i] = b + gradient;
    v[i] = c + gradient;
  }
}

STREAM(one_state) {
#pragma omp parallel for simd num_threads(threads)
  for (long long i = 0; i < count; ++i) {
    const float gradient = g[i], a = p[i], b = m[i];
    p[i] = a + gradient;
    m[i] = b + gradient;
  }
}

// The least that Lamb can move: no parameter is written until all has been read once.
STREAM(lamb) {
  float sum = 0;
#pragma omp parallel for simd num_threads(threads) reduction(+ : sum)
  for (long long i = 0; i < count; ++i) {
    const float gradient = g[i], a = p[i], b = m[i], c = v[i];
    m[i] = b + gradient;
    v[i] = c + gradient;
    sum += a;
  }
#pragma omp parallel for simd num_threads(threads)
  for (long long i = 0; i < count; ++i) p[i] = m[i] + v[i] + (p[i] < sum);
}

// The memory traffic of an Adam step and nothing else: the floor for any implementation.
extern "C" void stream(float* __restrict p, const float* __restrict g, float* __restrict m,
                       float* __restrict v, long long count, int threads) {
#pragma omp parallel for simd num_threads(threads)
  for (long long i = 0; i < count; ++i) {
    const float gradient = g[i], a = p[i], b = m[i], c = v[i];
    p[i] = a + gradient;
    m[i] = b + gradient;
    v[i] = c + gradient;
  }
}

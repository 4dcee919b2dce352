// Runs the shipped CPU kernels with no Python, so that qemu and sanitizers can. Each request is a
// kernel's name, its arguments and the memory that they point to, which is then sent back.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <opdock/rows.h>  // first, so that packs have their usual length
#include "common/bias_gelu.cpp"
#include "common/layer_norm.cpp"
#include "common/rms_norm.cpp"
#include "common/rotary_embedding.cpp"
#include "common/scaled_masked_softmax.cpp"
#include "common/swiglu.cpp"

#include "attention.cpp"

static void take(void* to, u64 bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class Launched>
static void call(void (*kernel)(const opdock::Threads*, const Launched*), const u64* words, u64 count) {
  if (count * 8 != sizeof(Launched)) std::abort();
  Launched launched;
  std::memcpy(static_cast<void*>(&launched), words, sizeof launched);
  const opdock::Threads threads{nullptr, 1};
  kernel(&threads, &launched);
}

#define OFFER(kernel) \
  if (!std::strcmp(name, #kernel)) call(kernel, moved, count)
#define OFFER_BOTH(kernel) OFFER(kernel); OFFER(kernel##_backward)

int main() {
  for (;;) {
    char name[64], *data[16];
    u64 count, regions, words[128], moved[128], start, sizes[16];
    take(name, sizeof name), take(&count, 8), take(&regions, 8), take(words, count * 8);
    std::memcpy(moved, words, count * 8);
    for (u64 r = 0; r < regions; ++r) {
      take(&start, 8), take(&sizes[r], 8);
      // Exactly as long as the tensor, so that a sanitizer sees overruns.
      take(data[r] = static_cast<char*>(std::malloc(sizes[r])), sizes[r]);
      for (u64 i = 0; i < count; ++i)
        if (words[i] - start < sizes[r]) moved[i] = u64(data[r]) + (words[i] - start);
    }
    OFFER_BOTH(opdock_rms_norm);
    OFFER_BOTH(opdock_layer_norm);
    OFFER_BOTH(opdock_bias_gelu);
    OFFER_BOTH(opdock_bias_gelu_tanh);
    OFFER_BOTH(opdock_swiglu);
    OFFER_BOTH(opdock_scaled_masked_softmax);
    OFFER_BOTH(opdock_attention);
    OFFER(opdock_rotary_embedding);
    for (u64 r = 0; r < regions; ++r) std::fwrite(data[r], 1, sizes[r], stdout), std::free(data[r]);
    std::fflush(stdout);
  }
}

// Runs the shipped CPU kernels with no Python, so that qemu and sanitizers can.
//
// Each job on standard input is a `Job`, then its values. The codes, scales, offsets and
// dequantized values go to standard output.
#include <cstdio>
#include <initializer_list>

#include "dequantize.cpp"
#include "quantize.cpp"

struct Job {
  i64 count, group_size, bits, dtype, symmetric, seed;  // a seed below 0: round to the nearest
};

// It ends where its allocation does, so that a sanitizer sees overruns, and is aligned to nothing.
struct Buffer {
  const i64 bytes;
  char* const data = new char[bytes + 1] + 1;
  ~Buffer() { delete[] (data - 1); }
};

int main() {
  const Threads threads{nullptr, 1};
  for (Job job; std::fread(&job, sizeof job, 1, stdin) == 1;) {
    const i64 groups = (job.count + job.group_size - 1) / job.group_size;
    const Buffer values{job.count * size_of(DType(job.dtype))}, result{values.bytes};
    const Buffer codes{(job.count * job.bits + 7) / 8};
    const Buffer scales{4 * groups}, offsets{job.symmetric ? 0 : 4 * groups};
    if (std::fread(values.data, values.bytes, 1, stdin) != 1) return 1;
    const u64 seed = job.seed;
    Quantization q{values.data, reinterpret_cast<u8*>(codes.data), scales.data,
                   job.symmetric ? nullptr : offsets.data, job.seed < 0 ? nullptr : &seed,
                   job.count, job.group_size, job.bits, job.dtype};
    opdock_quantize(&threads, &q);
    q.values = result.data;
    opdock_dequantize(&threads, &q);
    for (const Buffer* each : {&codes, &scales, &offsets, &result})
      std::fwrite(each->data, 1, each->bytes, stdout);
  }
}

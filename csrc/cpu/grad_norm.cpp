// The sum of the squares of a table's gradients.
#include <opdock/simd.h>

#include "table.h"

OPDOCK_REVISION(1)

using namespace opdock;

namespace {

// In fp64, where no square overflows or vanishes.
__attribute__((noinline)) double exact_sum(const char* data, DType dtype, i64 count) {
  double sums[kLanes] = {}, sum = 0;
  const auto add = [&](const char* from, i64 index) {
    const Floats x = load(from, index, dtype);
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += double(x[lane]) * double(x[lane]);
  };
  const i64 whole = count - count % kLanes;
  for (i64 i = 0; i < whole; i += kLanes) add(data, i);
  char tail[sizeof(Floats)] = {};
  __builtin_memcpy(tail, data + whole * size_of(dtype), (count - whole) * size_of(dtype));
  add(tail, 0);
  for (double each : sums) sum += each;
  return sum;
}

// Memory is read as several far-apart streams, since one cannot keep enough reads in flight.
constexpr int kStreams = 4;
constexpr i64 kRun = 32 * kLanes;

// A run from each stream: few enough to sum in fp32, unless the squares leave its range.
OPDOCK_INLINE double sum_of_runs(const char* data, DType dtype, i64 apart) {
  Floats sums[kStreams] = {};
  Words any{};
#pragma GCC unroll 4  // clang advances eight pointers in each turn
  for (i64 i = 0; i < kRun; i += kLanes) {
    OPDOCK_UNROLL for (int k = 0; k < kStreams; ++k) {
      prefetch(data, i + k * apart, dtype);
      const Floats x = load(data, i + k * apart, dtype);
      sums[k] += x * x;
      any |= Words(x);
    }
  }
  const Floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  if (sum > 1e-30 && sum < 1e38) return sum;
  u32 bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= any[lane];
  sum = 0;
  for (int k = 0; k < kStreams && bits << 1; ++k)
    sum += exact_sum(data + k * apart * size_of(dtype), dtype, kRun);
  return sum;
}

OPDOCK_INLINE double sum_of_squares(const char* data, DType dtype, i64 count) {
  const i64 apart = count / (kStreams * kRun) * kRun, done = kStreams * apart;
  double sum = 0;
  for (i64 i = 0; i < apart; i += kRun) sum += sum_of_runs(data + i * size_of(dtype), dtype, apart);
  return sum + exact_sum(data + done * size_of(dtype), dtype, count - done);
}

}  // namespace

OPDOCK_EXPORT double opdock_grad_norm(const Threads* threads, const Table* table) {
  double total = 0;
  for_each_piece(*threads, *table, [&](i64 row, i64 begin, i64 end) {
    const DType dtype = table->kinds[row].grad;
    const char* data = table->grads[row] + begin * size_of(dtype);
    const double sum = dtype == DType::f32    ? sum_of_squares(data, DType::f32, end - begin)
                       : dtype == DType::bf16 ? sum_of_squares(data, DType::bf16, end - begin)
                                              : sum_of_squares(data, DType::f16, end - begin);
    add_atomically(total, sum);
  });
  return total;
}

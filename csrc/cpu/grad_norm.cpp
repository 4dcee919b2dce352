// The sum of the squares of a table's gradients.
#include "table.h"
#include "vec.h"

using namespace opdock;

namespace {

typedef double Doubles __attribute__((vector_size(8 * kLanes)));

// In fp64, where no square overflows or vanishes.
__attribute__((noinline)) double exact_sum(const char* data, DType dtype, i64 count) {
  double sum = 0;
  for (i64 i = 0; i < count; i += kLanes) {
    char staged[sizeof(Floats)] = {};
    const i64 lanes = count - i < kLanes ? count - i : kLanes;
    __builtin_memcpy(staged, data + i * size_of(dtype), lanes * size_of(dtype));
    const Floats x = load(staged, 0, dtype);
    for (int lane = 0; lane < kLanes; ++lane) sum += double(x[lane]) * double(x[lane]);
  }
  return sum;
}

constexpr i64 kBlock = 64 * kLanes;

// A block is short enough to sum in fp32. One whose squares leave fp32's range is summed again.
OPDOCK_INLINE double block_sum(const char* data, DType dtype) {
  Floats sums[4] = {};
  Words any{};
  for (i64 i = 0; i < kBlock; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      const Floats x = load(data, i + k * kLanes, dtype);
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
  return bits << 1 ? exact_sum(data, dtype, kBlock) : 0;
}

OPDOCK_INLINE double sum_of_squares(const char* data, DType dtype, i64 count) {
  double sum = 0;
  i64 i = 0;
  for (; i + kBlock <= count; i += kBlock) sum += block_sum(data + i * size_of(dtype), dtype);
  return sum + exact_sum(data + i * size_of(dtype), dtype, count - i);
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
    double seen, next;
    __atomic_load(&total, &seen, __ATOMIC_RELAXED);
    do next = seen + sum;
    while (!__atomic_compare_exchange(&total, &seen, &next, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED));
  });
  return total;
}

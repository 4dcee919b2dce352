// A linear layer for a few rows of input. For many, the op unpacks tiles for a dense product instead.
#include <opdock/kernel.h>

#include "quantized_product.h"

OPDOCK_REVISION(1)

using namespace opdock;

namespace {

constexpr int kStackFloats = 8192;  // a longer x comes with scratch memory
constexpr int kRows = 64, kInputs = 16;

// Adds the bias to `count` sums, and rounds them into the result.
void finish(const QuantizedLinear& a, const float* sums, i64 input, i64 row, i64 count) {
  const DType dtype = DType(a.dtype), bias_dtype = DType(a.bias_dtype);
  char* const out = a.out + input * a.rows * size_of(dtype);
  i64 i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats sum = get(sums + i);
    store(out, row + i, dtype, a.bias ? sum + load(a.bias, row + i, bias_dtype) : sum);
  }
  if (i == count) return;
  // The last few go through the stack, so nothing outside is touched.
  Floats sum{};
  char tail[sizeof sum] = {};
  __builtin_memcpy(&sum, sums + i, (count - i) * sizeof(float));
  if (a.bias) __builtin_memcpy(tail, a.bias + (row + i) * size_of(bias_dtype), (count - i) * size_of(bias_dtype));
  store(tail, 0, dtype, a.bias ? sum + load(tail, 0, bias_dtype) : sum);
  __builtin_memcpy(out + (row + i) * size_of(dtype), tail, (count - i) * size_of(dtype));
}

}  // namespace

OPDOCK_EXPORT void opdock_quantized_linear(const Threads* threads, const Launch<QuantizedLinear>* launch) {
  const QuantizedLinear& a = launch->arguments;
  const PackedMatrix weight = a.weight();
  alignas(64) float on_stack[kStackFloats];
  float* const x = a.scratch ? a.scratch : on_stack;
  arrange(a.x, DType(a.dtype), a.inputs * a.columns, a.bits, x);
  share_rows(*threads, a.rows, a.inputs * a.columns * a.bits / 8, [&](i64 row, i64 end) {
    alignas(64) float sums[kInputs * kRows];
    prefetch_rows(weight, row);
    for (; row < end; row += kRows) {
      const i64 count = end - row < kRows ? end - row : kRows;
      for (i64 first = 0; first < a.inputs; first += kInputs) {
        const i64 inputs = a.inputs - first < kInputs ? a.inputs - first : kInputs;
        multiply_packed(weight, row, row + count, x + first * a.columns, inputs, sums, kRows);
        for (i64 m = 0; m < inputs; ++m) finish(a, sums + m * kRows, first + m, row, count);
      }
    }
  });
}

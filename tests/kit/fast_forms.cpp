// Describes its tensors one at a time, and reads in `each` what it wrote in `each_of`.
#include <opdock/rows.h>

using namespace opdock;

struct Twice {
  Matrix x, out, first, second;

  static constexpr Budget kBudget{4, 2, 256, 1};

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x), tensors.alike(out), tensors.column_sums(first), tensors.column_sums(second);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const auto xs = row.keep(x[row.index]);
    row.each_of(row.width, [&](At at) { at.store(out[row.index], at.load(xs) * 2.0f); });
    row.each([&](At at) {
      row.add_to_column_sums(first, at, at.load(xs, 5.0f) + xs[0]);
      row.add_to_column_sums(second, at, at.load(out[row.index]));
    });
  }
};

OPDOCK_ROWS(twice, Twice)

// Rotates pairs of elements. The backward pass is the same kernel, rotating the other way.
#include <opdock/rows.h>

OPDOCK_REVISION(1)

using namespace opdock;

struct Rotary {
  double direction;
  i64 interleaved, pairs;
  Nest nest;
  Strided x, cos, sin, out;
  Matrix whole_out;  // `out` again, as a Matrix for results()

  OPDOCK_INLINE Results results() { return {&whole_out}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, out), tensors.others(cos, sin), tensors.require(pairs % kPack == 0);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 pairs = per_thread(this->pairs);
    const Place place = nest.place_of(row.index);
    const Line from = x[place], cosines = cos[place], sines = sin[place];
    Line to = out[place];
    to.streams = whole_out.flags & kStreams;
    row.each_of(pairs, [&](At at) {
      if (row.is_aligned) at = {at.column, kPack, true};
      // Where these pairs' elements lie: in each half, or in two packs side by side.
      const int spill = at.count - kPack / 2;
      const At low = interleaved ? At{2 * at.column, spill < 0 ? 2 * at.count : kPack, at.is_whole} : at;
      const At high = interleaved ? At{2 * at.column + kPack, spill < 0 ? 0 : 2 * spill, at.is_whole}
                                  : At{at.column + pairs, at.count, at.is_whole};
      Pack a = low.load(from), b = high.load(from);
      if (interleaved) unzip(a, b);
      const Pack c = at.load(cosines), s = at.load(sines) * float(direction);
      Pack first = a * c - b * s, second = b * c + a * s;
      if (interleaved) zip(first, second);
      low.store(to, first), high.store(to, second);
    });
    row.each_of(row.width - 2 * pairs, [&](At at) {
      const At rest{at.column + 2 * pairs, at.count, row.is_aligned};
      rest.store(to, rest.load(from));
    });
  }

  // From (a0 b0 a1 b1 ...), across two packs, to (a0 a1 ...) and (b0 b1 ...).
  OPDOCK_INLINE static void unzip(Pack& a, Pack& b) {
    const Pack both[2] = {a, b};
    OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) {
      const Floats* two = both[2 * k / kVectors].vectors + 2 * k % kVectors;
      a.vectors[k] = evens(two[0], two[1]), b.vectors[k] = odds(two[0], two[1]);
    }
  }

  OPDOCK_INLINE static void zip(Pack& a, Pack& b) {
    Pack both[2];
    OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) {
      Floats* two = both[2 * k / kVectors].vectors + 2 * k % kVectors;
      two[0] = zip_low(a.vectors[k], b.vectors[k]), two[1] = zip_high(a.vectors[k], b.vectors[k]);
    }
    a = both[0], b = both[1];
  }
};

OPDOCK_ROWS(opdock_rotary_embedding, Rotary)

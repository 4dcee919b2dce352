// Which keys a query attends to, and which of its weights dropout keeps.
//
// A tile of queries never crosses a block of the block mask, so all its queries have the same keys
// but for the causal mask. Only those keys are gathered: padding and masked blocks cost nothing.
#pragma once

#include "tiles.h"

namespace opdock::attention {

// What both passes are given. The tensors are (batch, heads, positions, size).
struct Problem {
  i64 batches, heads, key_heads, queries, keys, size, value_size;
  i64 causal, block_size;
  double scale, dropout;
  const i64* seed;
  Strided q, k, v, key_mask, block_mask;

  OPDOCK_INLINE i64 group() const { return heads / key_heads; }
  OPDOCK_INLINE float kept_weight() const { return dropout < 1 ? float(1 / (1 - dropout)) : 0.0f; }

  OPDOCK_INLINE i64 query_block() const { return block_mask ? least(block_size, queries) : queries; }
  OPDOCK_INLINE i64 tiles_in_block() const { return steps(query_block(), kQueries); }
  OPDOCK_INLINE i64 tiles() const { return steps(queries, query_block()) * tiles_in_block(); }
};

// A tile of queries. In a last block that is cut short, `count` may be zero or less.
struct Queries {
  i64 batch, head, block, first, count;

  OPDOCK_INLINE Queries(const Problem& p, i64 batch, i64 head, i64 tile) : batch(batch), head(head) {
    block = tile / p.tiles_in_block();
    first = block * p.query_block() + tile % p.tiles_in_block() * kQueries;
    count = least(kQueries, least((block + 1) * p.query_block(), p.queries) - first);
  }

  // Among the queries of all heads.
  OPDOCK_INLINE i64 index(const Problem& p) const { return (batch * p.heads + head) * p.queries + first; }
};

// Walks the keys that some query of a tile attends to, in order, a tile at a time.
class Keys {
 public:
  i64 rows[kKeys];
  i64 count = 0;

  Keys(const Problem& p, const Queries& queries)
      : causal_(p.causal),
        end_(p.causal ? least(p.keys, queries.first + queries.count) : p.keys),
        block_size_(p.block_mask ? least(p.block_size, p.keys) : p.keys),
        blocks_(p.block_mask ? p.block_mask[{0, queries.head, queries.block}].data : nullptr),
        present_(p.key_mask ? p.key_mask[{0, 0, queries.batch}].data : nullptr) {}

  bool advance() {
    i64 found = 0, key = next_;
    while (key < end_ && found < kKeys) {
      const i64 stop = least(end_, (block_ + 1) * block_size_);
      if (blocks_ && !blocks_[block_]) key = stop;
      for (; key < stop && found < kKeys; ++key) {
        rows[found] = key;
        found += !present_ || present_[key];
      }
      block_ += key == stop;
    }
    next_ = key;
    return (count = found) > 0;
  }

  // How many of them this query sees.
  OPDOCK_INLINE i64 seen_by(i64 query) const {
    if (causal_ && rows[0] > query) return 0;
    i64 seen = count;
    while (causal_ && rows[seen - 1] > query) --seen;
    return seen;
  }

 private:
  bool causal_;
  i64 end_, block_size_, block_ = 0, next_ = 0;
  const char *blocks_, *present_;
};

// Scores are strips too, with a row for each key and a query in each lane. So a softmax needs no
// sum across lanes. A pack holds this many rows.
constexpr int kRowsInPack = kPack / kStrip;

OPDOCK_INLINE Pack get_pack(const float* from) {
  Pack pack;
  OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) pack.vectors[k] = get(from + k * kLanes);
  return pack;
}

OPDOCK_INLINE void put_pack(float* to, const Pack& pack, int vectors = kVectors) {
  OPDOCK_UNROLL for (int k = 0; k < vectors; ++k) put(to + k * kLanes, pack.vectors[k]);
}

// One value for each query, in every row of a pack.
OPDOCK_INLINE Pack get_for_queries(const float* from) {
  Pack pack;
  OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) pack.vectors[k] = get(from + k % 2 * kLanes);
  return pack;
}

OPDOCK_INLINE void put_for_queries(float* to, const Pack& pack) { put_pack(to, pack, 2); }

// Gives every row the sum, or the maximum, of all rows.
template <class Join>
OPDOCK_INLINE Pack join_rows(Pack pack, Join join) {
  OPDOCK_UNROLL for (int k = 2; k < kVectors; ++k) pack.vectors[k % 2] = join(pack.vectors[k % 2], pack.vectors[k]);
  OPDOCK_UNROLL for (int k = 2; k < kVectors; ++k) pack.vectors[k] = pack.vectors[k % 2];
  return pack;
}

// Sets to minus infinity the scores of keys after their query, and the rows that fill the last pack.
OPDOCK_INLINE void mask_scores(float* scores, const Keys& keys, i64 seen, i64 first_query) {
  for (i64 i = keys.seen_by(first_query); i < seen; ++i)
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      float* at = scores + i * kStrip + lane;
      put(at, lane_indices() + u32(lane) < u32(keys.rows[i] - first_query) ? splat(-INFINITY) : get(at));
    }
  if (seen % kRowsInPack) put_for_queries(scores + seen * kStrip, filled(-INFINITY));
}

// A weight's fate is a hash of the seed, its query and its key, so any thread can tell it in either
// pass. `_dropout` in opdock.ops._builtin._attention_reference is the same, bit for bit.
class Dropout {
 public:
  explicit Dropout(const Problem& p)
      : is_on_(p.dropout > 0),
        seed_(is_on_ ? u64(*p.seed) : 0),
        lowest_kept_(i32(least(i64(p.dropout * 0x1p32), 0xffffffff) - 0x80000000ll)) {}

  OPDOCK_INLINE explicit operator bool() const { return is_on_; }

  OPDOCK_INLINE void set_queries(i64 first) {
    for (int i = 0; is_on_ && i < kQueries; ++i) queries_[i] = noise(u32(seed_), u32(first + i));
  }

  OPDOCK_INLINE void set_keys(const Keys& keys) {
    for (int i = 0; is_on_ && i < keys.count; ++i) keys_[i] = noise(u32(seed_ >> 32), u32(keys.rows[i]));
  }

  // All ones where a weight is kept, for the pack of this strip that starts at this key.
  OPDOCK_INLINE Pack kept(i64 strip, i64 key) const {
    typedef i32 Signed __attribute__((vector_size(4 * kLanes)));
    Pack pack;
    OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) {
      Words queries;
      __builtin_memcpy(&queries, queries_ + strip + k % 2 * kLanes, sizeof queries);
      pack.vectors[k] = Floats(Signed(mix(queries + keys_[key + k / 2])) >= lowest_kept_);
    }
    return pack;
  }

 private:
  bool is_on_;
  u64 seed_;
  i32 lowest_kept_;
  u32 queries_[kQueries], keys_[kKeys] = {};
};

OPDOCK_INLINE Pack only(const Pack& kept, const Pack& x) {
  return map([](Floats a, Floats b) { return Floats(Words(a) & Words(b)); }, kept, x);
}

}  // namespace opdock::attention

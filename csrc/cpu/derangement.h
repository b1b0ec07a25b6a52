// The permutation of random_permute, as attnkern/_core/hashing.py defines it.
#pragma once

#include "memory.h"
#include "row.h"

namespace attnkern {
namespace {

// Keeps the last permutation of each output, which under a padding mask serves a whole sentence.
class Deranger {
 public:
  Deranger(int64_t outputs, int64_t keys, Arena& arena)
      : keys_(keys),
        drawn_(arena.take<Drawn>(outputs)),
        sources_(arena.take<int32_t>(outputs * keys)),
        starts_(arena.take<int32_t>(outputs ? keys + 1 : 0)),
        entries_(arena.take<uint64_t>(outputs ? 2 * keys : 0)) {
    for (int64_t i = 0; drawn_ && i < outputs; ++i) drawn_[i] = {0, -1, 0};
  }

  // For each key before row.end, the key whose weight it takes.
  const int32_t* source(int64_t output, int64_t seed, const Row& row, int64_t version) {
    int32_t* source = sources_ + output * keys_;
    Drawn& last = drawn_[output];
    if (last.seed != seed || last.end != row.end || last.version != version) draw(seed, row, source);
    last = {seed, row.end, version};
    return source;
  }

 private:
  struct Drawn {
    int64_t seed, end, version;
  };

  // The hashes are uniform, so n buckets leave an insertion sort almost nothing to do.
  void draw(int64_t seed, const Row& row, int32_t* source) {
    const uint64_t n = row.count;
    const uint32_t state = absorb(absorb_seed(seed), static_cast<uint32_t>(n));
    const auto bucket = [n](uint64_t entry) { return (entry >> 32) * n >> 32; };
    uint64_t *unsorted = entries_, *order = entries_ + keys_;  // the hash above, the key below
    std::memset(starts_, 0, (n + 1) * sizeof(int32_t));
    uint32_t rank = 0;
    for (int32_t key = 0; key < row.end; ++key) {
      source[key] = key;
      if (!is_allowed(row, key)) continue;
      unsorted[rank] = static_cast<uint64_t>(absorb(state, rank)) << 32 | key;
      ++starts_[bucket(unsorted[rank++]) + 1];
    }
    for (uint64_t i = 0; i < n; ++i) starts_[i + 1] += starts_[i];
    for (uint64_t i = 0; i < n; ++i) order[starts_[bucket(unsorted[i])]++] = unsorted[i];
    for (uint64_t i = 1; i < n; ++i) {
      const uint64_t entry = order[i];
      uint64_t place = i;
      for (; place > 0 && order[place - 1] > entry; --place) order[place] = order[place - 1];
      order[place] = entry;
    }
    for (uint64_t i = 0; i < n; ++i) {
      source[static_cast<uint32_t>(order[i])] = static_cast<int32_t>(order[i > 0 ? i - 1 : n - 1]);
    }
  }

  const int64_t keys_;
  Drawn* const drawn_;
  int32_t *const sources_, *const starts_;
  uint64_t* const entries_;
};

}  // namespace
}  // namespace attnkern

// The permutation of random_permute, as attnkern/_core/hashing.py defines it.
#pragma once

#include "memory.h"
#include "row.h"

namespace attnkern {
namespace {

// Keeps the last permutation that was drawn in each slot. Under a padding mask, one serves a whole sentence.
class Deranger {
 public:
  Deranger(int64_t slots, int64_t keys, Arena& arena)
      : keys_(keys),
        drawn_(arena.take<Drawn>(slots)),
        sources_(arena.take<int32_t>(slots * keys)),
        starts_(arena.take<int32_t>(slots ? keys + 1 : 0)),
        hashes_(arena.take<uint32_t>(slots ? round_up(keys, kLanes) : 0)),
        order_(arena.take<uint64_t>(slots ? keys : 0)) {
    for (int64_t i = 0; drawn_ && i < slots; ++i) drawn_[i] = {0, -1, 0};
  }

  // For each key before row.end, the key whose weight it takes.
  const int32_t* source(int64_t slot, int64_t seed, const Row& row, int64_t version) {
    int32_t* source = sources_ + slot * keys_;
    Drawn& last = drawn_[slot];
    if (last.seed != seed || last.end != row.end || last.version != version) draw(seed, row, source);
    last = {seed, row.end, version};
    return source;
  }

 private:
  struct Drawn {
    int64_t seed, end, version;
  };

  // Sorts the allowed keys by their hashes. Those are uniform, so n buckets leave almost nothing out of place.
  void draw(int64_t seed, const Row& row, int32_t* __restrict source) {
    const uint64_t n = row.count;
    const uint32_t state = absorb(absorb_seed(seed), static_cast<uint32_t>(n));
    uint32_t* __restrict hashes = hashes_;
    int32_t* __restrict starts = starts_;
    uint64_t* __restrict order = order_;  // the hash above, the key below
    for (uint64_t rank = 0; rank < n; rank += kLanes) {
      const Words bits = absorb(state, (Words)counting_from(rank));
      std::memcpy(hashes + rank, &bits, sizeof bits);
    }
    std::memset(starts, 0, (n + 1) * sizeof(int32_t));
    for (uint64_t i = 0; i < n; ++i) ++starts[(hashes[i] * n >> 32) + 1];
    for (int32_t i = 1, sum = 0; i < static_cast<int32_t>(n); ++i) starts[i] = sum += starts[i];
    for (int32_t key = 0, rank = 0, end = row.end; key < end; ++key) {
      if (is_allowed(row, key)) {
        const uint64_t hash = hashes[rank++];
        order[starts[hash * n >> 32]++] = hash << 32 | key;
      } else {
        source[key] = key;
      }
    }
    finish_sort(order, n);
    for (uint64_t i = 0, before = n - 1; i < n; before = i++) {
      source[static_cast<uint32_t>(order[i])] = static_cast<int32_t>(order[before]);
    }
  }

  // An insertion sort that holds its last three entries in registers. The processor cannot predict where an entry
  // belongs, so that is settled without a branch, but for the rare one that must go further back.
  static void finish_sort(uint64_t* order, uint64_t n) {
    uint64_t last[3] = {};
    for (uint64_t i = 0, written = 0; i < n + 3; ++i) {
      uint64_t entry = i < n ? order[i] : UINT64_MAX;
      ATTNKERN_UNROLL
      for (int held = 0; held < 3; ++held) {  // from the largest down
        const uint64_t swap = (entry ^ last[held]) & -static_cast<uint64_t>(entry > last[held]);
        entry ^= swap, last[held] ^= swap;
      }
      if (i < 3) continue;
      uint64_t place = written++;
      for (; place > 0 && order[place - 1] > entry; --place) order[place] = order[place - 1];
      order[place] = entry;
    }
  }

  const int64_t keys_;
  Drawn* const drawn_;
  int32_t *const sources_, *const starts_;
  uint32_t* const hashes_;
  uint64_t* const order_;
};

}  // namespace
}  // namespace attnkern

// The few keys of highest rank in one row.
#pragma once

#include "simd.h"

namespace attnkern {
namespace {

constexpr int kMostTopKeys = 32;

// A rank that at least `k` keys reach, and few more. The keys are dealt out to 64 piles, and this is the k-th largest
// of the piles' maxima.
inline float rank_to_reach(const float* ranks, int64_t span, int64_t k) {
  constexpr int kPiles = 2 * kMostTopKeys, kVectors = kPiles / kLanes;
  if (span < kPiles) return -kInfinity;
  Floats maxima[kVectors];
  for (Floats& x : maxima) x = splat(-kInfinity);
  for (int64_t j = 0; j + kPiles <= span; j += kPiles) {
    ATTNKERN_UNROLL
    for (int v = 0; v < kVectors; ++v) maxima[v] = larger(load(ranks + j + v * kLanes), maxima[v]);
  }
  float each[kPiles];
  std::memcpy(each, maxima, sizeof each);
  Floats found = splat(-kInfinity);
  for (const Floats x : maxima) {
    Ints as_large{};
    for (const float other : each) as_large -= splat(other) >= x;
    found = as_large >= static_cast<int32_t>(k) ? larger(x, found) : found;
  }
  return largest(found)[0];
}

// Writes up to `k` keys in falling order of rank, the lowest index first on a tie, and returns how many. A key whose
// rank is -inf or NaN is left out. `span` is whole vectors.
inline int64_t find_top_keys(const float* ranks, int64_t span, int64_t k, int32_t* keys) {
  const Floats least = splat(rank_to_reach(ranks, span, k));
  float listed[kMostTopKeys], to_beat = -kInfinity;
  int64_t count = 0;
  for (int64_t j = 0; j < span; j += kLanes) {
    const Floats x = load(ranks + j);
    for (uint32_t lanes = lane_bits((x >= least) & (x > to_beat)); lanes != 0; lanes &= lanes - 1) {
      const int64_t key = j + __builtin_ctz(lanes);
      if (ranks[key] <= to_beat) continue;
      int64_t place = count < k ? count++ : k - 1;
      for (; place > 0 && listed[place - 1] < ranks[key]; --place) {
        listed[place] = listed[place - 1], keys[place] = keys[place - 1];
      }
      listed[place] = ranks[key], keys[place] = static_cast<int32_t>(key);
      if (count == k) to_beat = listed[k - 1];
    }
  }
  return count;
}

}  // namespace
}  // namespace attnkern

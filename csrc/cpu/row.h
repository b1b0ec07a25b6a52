// One query row: which keys it may see, and how to walk over them. Keys are counted from its panel's origin.
#pragma once

#include "simd.h"

namespace attnkern {
namespace {

struct Row {
  // From the step `forbid`.
  const float* shift;  // bias plus float mask, and -inf at a forbidden key; null if that is 0 all the way to `end`
  int64_t begin;       // the first allowed key
  int64_t end;         // one past the last allowed key, so 0 if there is none
  bool is_range;       // whether all between them are allowed, with nothing added
  int64_t span;        // the whole vectors that cover every row of the panel
  int64_t count;       // n, the number of allowed keys

  // From the step `softmax`, which leaves r[j] = exp(s[j] - base) in a buffer. When the row is split, r leaves out the
  // top key and `base` is the runner-up's score, so that the rest stays exact however far the top leads.
  int64_t top;       // m, or -1 if the row is not split
  float base;        // the largest score that r covers
  float lead;        // of the top score over `base`
  float sum;         // of r
  float gain;        // p[j] = gain * r[j]
  float top_weight;  // p[m]
};

// A vector of keys that are all allowed.
struct AllKeys {
  ATTNKERN_INLINE Floats only(Floats x, float = 0) const { return x; }
  ATTNKERN_INLINE Floats read(const float* from) const { return load(from); }
  // Without the addition the compiler would fuse the scale with the map here and not in SomeKeys, and break ties.
  ATTNKERN_INLINE Floats shifted(Floats x) const { return x + Floats{}; }
};

// A vector of keys of which some may be forbidden, or lie past the end.
struct SomeKeys {
  Ints allowed;
  Floats shift;
  ATTNKERN_INLINE Floats only(Floats x, float otherwise = 0) const { return allowed ? x : splat(otherwise); }
  ATTNKERN_INLINE Floats read(const float* from) const { return load(from, allowed); }
  ATTNKERN_INLINE Floats shifted(Floats x) const { return x + shift; }
};

// Calls visit(first key, AllKeys or SomeKeys) for each vector of the row's span.
template <typename Visit>
ATTNKERN_INLINE void for_keys(const Row& row, Visit visit) {
  const int64_t end = row.end, span = row.span;
  int64_t j = 0;
  if (const float* shift = row.shift) {
    for (; j < end; j += kLanes) {
      const Floats added = load(shift + j);
      visit(j, SomeKeys{first_lanes(end - j) & (added != -kInfinity), added});
    }
  } else {
    for (; j + kLanes <= end; j += kLanes) visit(j, AllKeys{});
  }
  for (; j < span; j += kLanes) visit(j, SomeKeys{first_lanes(end - j), Floats{}});
}

ATTNKERN_INLINE bool is_allowed(const Row& row, int64_t key) { return !row.shift || row.shift[key] != -kInfinity; }

ATTNKERN_INLINE Ints is_key(int64_t first, int64_t key) { return counting_from(first) == static_cast<int32_t>(key); }

}  // namespace
}  // namespace attnkern

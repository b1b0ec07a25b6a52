// What every native kernel shares with attnkern/_core: the call of call.py, and the hash of hashing.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kinds.h"  // `Kind` and `kKinds`. Each build has kinds_header.py write it.

// Forced inline, so that the linker never has a copy built for another instruction set to choose from.
#ifndef ATTNKERN_FORCE_INLINE  // the sanitizer test defines it as nothing, to compile faster
#define ATTNKERN_FORCE_INLINE __attribute__((always_inline))
#endif

#ifdef __CUDACC__
#define ATTNKERN_INLINE __host__ __device__ __forceinline__
#else
#define ATTNKERN_INLINE inline ATTNKERN_FORCE_INLINE
#endif

namespace attnkern {

enum class Op : int { add, multiply, average, replace };
enum class Alignment : int { none, top_left, bottom_right };
enum class Dtype : int { float32, float16, bfloat16, float64, boolean };

// The columns of the table in kinds.py, each as a bit.
enum Needs : unsigned {
  kScores = 1,
  kTop = 2,
  kSoftmaxOutput = 4,
  kValueSum = 8,
  kScoreGradient = 16,
  kDerangement = 32,
};

// The columns of a reading pass's `rows`, as in stats.py. The groups' masses come last.
enum Column : int { kRowMax, kRowSum, kEntropy, kTopWeight, kWeightAt, kMass };

// A 4-D tensor. Strides count elements, and are 0 on an axis of size 1. `data` is null for one that is absent.
struct View {
  void* data;
  Dtype dtype;
  int64_t stride[4];
};

// A call with its sizes, less what varies by output or by head.
struct Call {
  View query, key, value, mask, bias, map;
  View query_groups, key_groups, key_mask, first_keys;  // contiguous; int32, but for the bool mask
  const int64_t* permute_seeds;  // [outputs, batch]
  const int64_t* dropout_seeds;  // [batch]
  int64_t batch, heads, key_heads, rows, keys, width, value_width;
  int64_t table_rows, table_columns;  // of `map`, if there are groups
  int64_t diagonal, lower_diagonal;
  float scale, softcap, mask_threshold;
  uint32_t dropout_threshold;
  float dropout_gain;
  Op op;
  bool on_weights;
  unsigned needs[kKinds];

  ATTNKERN_INLINE unsigned needs_of(Kind kind) const { return needs[static_cast<int>(kind)]; }
};

// A reading pass: `Read` and `Readings` of stats.py. Whatever was not asked for is absent.
struct Reading {
  View groups, at, row_groups, sinks, key_weights;
  int64_t num_groups, top_k, pooled_rows, pooled_columns;
  bool entropy, top, received;
  View output, rows, top_key, received_sums, top_keys, top_weights, pooled;
  // In the backward pass, which also reads `rows` and `top_key`. The last three are `ReadGradients`.
  View row_grads, pooled_grads, sink_grads, key_weight_grads;
};

// Python has checked the labels, but they may have been changed since.
ATTNKERN_INLINE int64_t clamp_label(int32_t label, int64_t groups) {
  return label < 0 ? 0 : label < groups ? label : groups - 1;
}

// One sentence's labels, or key indices.
ATTNKERN_INLINE const int32_t* ints_at(const View& x, int64_t batch) {
  return static_cast<const int32_t*>(x.data) + batch * x.stride[0];
}

struct Selection {
  std::vector<int> compose_heads;  // [heads]
  std::vector<int> kinds;          // [outputs]
  std::vector<int> kind_heads;     // [outputs, heads]
};

// Word is uint32_t, or a vector of them.
template <typename Word>
ATTNKERN_INLINE Word absorb(uint32_t state, Word word) {
  Word x = state + 0x9E3779B9u * (word + 1u);
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

ATTNKERN_INLINE uint32_t absorb_seed(int64_t seed) {
  const auto bits = static_cast<uint64_t>(seed);
  return absorb(absorb(0, static_cast<uint32_t>(bits)), static_cast<uint32_t>(bits >> 32));
}

// The two operands are the scores or the weights, and the map. Value is float, or a vector of them.
template <typename Value>
ATTNKERN_INLINE Value combine(Op op, Value x, Value e) {
  switch (op) {
    case Op::add: return x + e;
    case Op::multiply: return x * e;
    case Op::average: return (x + e) * 0.5f;
    case Op::replace: break;
  }
  return e;
}

}  // namespace attnkern

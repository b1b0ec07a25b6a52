// What every native kernel shares with attnkern/backends: the codes of _call.py and the hash of _hashing.py.
#pragma once

#include <cstdint>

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

enum class Kind : int { plain, random_permute, uniform, zero_out_max, zero_out, last_state, only_max, keep_max_uniform };
enum class Op : int { add, multiply, average, replace };
enum class Dtype : int { float32, float16, bfloat16, float64, boolean };

constexpr float kForbidden = -9000.0f;

// A 4-D tensor. Strides count elements, and are 0 on an axis of size 1. `data` is null for one that is absent.
struct View {
  void* data;
  Dtype dtype;
  int64_t stride[4];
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

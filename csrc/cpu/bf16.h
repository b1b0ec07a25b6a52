// Products in bfloat16, for AVX-512 BF16. Its instruction multiplies pairs of bfloat16 and adds both products to a
// float. A pair takes the room of a float, so the float kernels serve, on half the inner axis.
#pragma once

#include "problem.h"
#include "simd.h"

// The two instructions are written in assembly, so that this object needs no flag that other AVX-512 CPUs lack.
#if defined(__AVX512F__) && ATTNKERN_HAS_BF16 && !defined(ATTNKERN_EMULATE_BF16)
#define ATTNKERN_NATIVE_BF16
#endif

namespace attnkern {
namespace {

constexpr bool kHasPairs = kLanes == 16;

ATTNKERN_INLINE Floats add_pair_products(Floats sums, Floats a, Floats b) {
#if defined(ATTNKERN_NATIVE_BF16)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  sums += (Floats)((Words)a & 0xFFFF0000u) * (Floats)((Words)b & 0xFFFF0000u);
  return sums + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
#endif
}

// The lanes of `first` and then of `second`, each rounded to the nearest bfloat16, two to a lane.
ATTNKERN_INLINE Floats to_pairs(Floats first, Floats second) {
  Floats pairs;
#if defined(ATTNKERN_NATIVE_BF16)
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));  // the last source fills the low half
#else
  uint16_t halves[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) {
    const uint32_t bits = ((Words)(i < kLanes ? first : second))[i % kLanes];
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    halves[i] = (is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  std::memcpy(&pairs, halves, sizeof pairs);
#endif
  return pairs;
}

// Unlike `splat`, this does no arithmetic, which would change a pair whose bits spell a NaN.
ATTNKERN_INLINE Floats splat_pair(const float* from) {
  uint32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Floats)(Words{} + bits);
}

// `count` floats as pairs, with zeros to the end of the last vector. `from` has whole vectors, and 0 after `count`.
inline void round_to_pairs(const float* from, int64_t count, float* to) {
  for (int64_t j = 0; j < count; j += 2 * kLanes) {
    store(to + j / 2, to_pairs(load(from + j), j + kLanes < count ? load(from + j + kLanes) : Floats{}));
  }
}

// A row of a bfloat16 tensor, as it is. An odd one ends in a zero.
inline void copy_pairs(const View& x, int64_t offset, int64_t count, float* to) {
  const uint16_t* from = static_cast<const uint16_t*>(x.data) + offset;
  char* bytes = reinterpret_cast<char*>(to);
  if (x.stride[3] == 1) std::memcpy(bytes, from, 2 * count);
  for (int64_t i = 0; x.stride[3] != 1 && i < count; ++i) std::memcpy(bytes + 2 * i, from + i * x.stride[3], 2);
  if (count % 2) std::memset(bytes + 2 * count, 0, 2);
}

// Pairs each element of a row with the one below it, or with 0 if that row is not wanted.
inline void interleave_rows(const View& x, int64_t offset, int64_t count, bool has_second, float* to) {
  const uint16_t *first = static_cast<const uint16_t*>(x.data) + offset, *second = first + has_second * x.stride[2];
  const auto interleave = [=](int64_t step) ATTNKERN_LAMBDA {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t pair = first[i * step] | (has_second ? static_cast<uint32_t>(second[i * step]) << 16 : 0);
      std::memcpy(to + i, &pair, sizeof pair);
    }
  };
  x.stride[3] == 1 ? interleave(1) : interleave(x.stride[3]);
}

}  // namespace
}  // namespace attnkern

// Vectors of ATTNKERN_LANES floats, on GCC's and Clang's vector extensions.
#pragma once

#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../contract.h"

#define ATTNKERN_LAMBDA ATTNKERN_FORCE_INLINE
#define ATTNKERN_UNROLL _Pragma("GCC unroll 16")

namespace attnkern {
namespace {

constexpr int kLanes = ATTNKERN_LANES;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also a mask: all bits set where true
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using LaneSequence = std::make_integer_sequence<int, kLanes>;

// A number or a vector. Both give `b` where either is NaN.
template <typename T>
ATTNKERN_INLINE T larger(T a, T b) { return a > b ? a : b; }
template <typename T>
ATTNKERN_INLINE T smaller(T a, T b) { return a < b ? a : b; }

#if defined(__AVX2__) && ATTNKERN_LANES == 8  // GCC would compare and blend when one side is a constant
ATTNKERN_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif

constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

ATTNKERN_INLINE Floats splat(float x) { return x - Floats{}; }

template <int... I>
ATTNKERN_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) { return Ints{I...}; }
ATTNKERN_INLINE Ints counting_from(int64_t first) { return lane_numbers(LaneSequence{}) + static_cast<int32_t>(first); }
ATTNKERN_INLINE Ints first_lanes(int64_t count) { return counting_from(0) < static_cast<int32_t>(count); }

// A typedef, because Clang ignores `aligned` in a `using` alias and would emit aligned loads.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));
ATTNKERN_INLINE Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }
ATTNKERN_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }

// Lanes outside `mask` are zero, and their memory is not touched.
ATTNKERN_INLINE Floats load(const float* from, Ints mask) {
#if defined(__AVX512F__) && ATTNKERN_LANES == 16
  return _mm512_maskz_loadu_ps(_mm512_test_epi32_mask((__m512i)mask, (__m512i)mask), from);
#elif defined(__AVX2__) && ATTNKERN_LANES == 8
  return _mm256_maskload_ps(from, (__m256i)mask);
#else
  Floats x{};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (mask[lane]) x[lane] = from[lane];
  }
  return x;
#endif
}

// For a row with `left` floats to go, which may be fewer than a vector.
ATTNKERN_INLINE Floats load_up_to(const float* from, int64_t left) {
  return left >= kLanes ? load(from) : load(from, first_lanes(left));
}
ATTNKERN_INLINE void store_first(float* to, Floats x, int64_t count) {
  float lanes[kLanes];
  store(lanes, x);
  std::memcpy(to, lanes, count * sizeof(float));
}

// Bit i is set where lane i of `mask` is true.
ATTNKERN_INLINE uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__) && ATTNKERN_LANES == 16
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__) && ATTNKERN_LANES == 8
  return _mm256_movemask_ps((__m256)mask);
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & 1u << lane;
  return bits;
#endif
}

// Writes exactly `count` floats, each vector from value(read), where read(row) gives the same columns of another row.
template <typename Value>
ATTNKERN_INLINE void fill_row(float* to, int64_t count, Value value) {
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) store(to + j, value([j](const float* row) { return load(row + j); }));
  if (j == count) return;
  const Ints present = first_lanes(count - j);
  store_first(to + j, value([=](const float* row) { return load(row + j, present); }), count - j);
}

// Lane i of the result is lane Pick::at(i) of `a` followed by `b`.
template <typename Pick, typename Vector, int... I>
ATTNKERN_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(I)...});
#endif
}
template <int Step>
struct Partner { static constexpr int at(int i) { return i ^ Step; } };
template <int Step>
struct EvenBlocks { static constexpr int at(int i) { return i & Step ? kLanes + i - Step : i; } };
template <int Step>
struct OddBlocks { static constexpr int at(int i) { return i & Step ? kLanes + i : i + Step; } };

// Reductions leave their result in every lane.
template <int Step = kLanes / 2, typename Vector, typename Merge>
ATTNKERN_INLINE Vector across_lanes(Vector x, Merge merge) {
  x = merge(x, shuffle<Partner<Step>>(x, x, LaneSequence{}));
  if constexpr (Step > 1) x = across_lanes<Step / 2>(x, merge);
  return x;
}
template <typename Vector>
ATTNKERN_INLINE Vector total(Vector x) { return across_lanes(x, [](Vector a, Vector b) { return a + b; }); }
template <typename Vector>
ATTNKERN_INLINE Vector largest(Vector x) { return across_lanes(x, [](Vector a, Vector b) { return larger(a, b); }); }
template <typename Vector>
ATTNKERN_INLINE Vector smallest(Vector x) { return across_lanes(x, [](Vector a, Vector b) { return smaller(a, b); }); }

template <int Step = kLanes / 2>
ATTNKERN_INLINE void transpose(Floats (&square)[kLanes]) {
  ATTNKERN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Step) continue;
    const Floats a = square[i], b = square[i | Step];
    square[i] = shuffle<EvenBlocks<Step>>(a, b, LaneSequence{});
    square[i | Step] = shuffle<OddBlocks<Step>>(a, b, LaneSequence{});
  }
  if constexpr (Step > 1) transpose<Step / 2>(square);
}

// Lane i of the result is the sum of the lanes of square[i]. Every lane adds in the same order, so ties stay ties.
template <int Step = kLanes / 2>
ATTNKERN_INLINE Floats totals(Floats (&square)[kLanes]) {
  ATTNKERN_UNROLL
  for (int i = 0; i < Step; ++i) {
    const Floats a = square[i], b = square[i + Step];
    square[i] = shuffle<EvenBlocks<Step>>(a, b, LaneSequence{}) + shuffle<OddBlocks<Step>>(a, b, LaneSequence{});
  }
  if constexpr (Step > 1) totals<Step / 2>(square);
  return square[0];
}

// Below this e^x is 0, since the exponent's bits are. NaN stays NaN.
ATTNKERN_INLINE Floats floored(Floats x) { return larger(splat(-88), x); }

// e^x for x <= 0, to about one unit in the last place. It is 0 below -87.7, and NaN stays NaN. Each result is a long
// chain of dependent instructions, so several are computed in step. With LessOne it is e^x - 1, as exact near 0.
template <bool LessOne = false, int N>
ATTNKERN_INLINE void exponentiate(Floats (&x)[N]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves round(y) + 127, a float's exponent, in the low bits
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461833e-5f;
  // A minimax fit of e^r on |r| <= ln(2) / 2, highest power first.
  constexpr float kSeries[] = {0.0013814613f, 0.00836870984f, 0.0416683874f, 0.166665207f, 0.499999935f, 1, 1};
  Floats power[N], r[N];
  ATTNKERN_UNROLL
  for (int i = 0; i < N; ++i) {
    const Floats clamped = floored(x[i]);
    const Floats rounded = clamped * 1.44269504f + kRounder, n = rounded - kRounder;
    power[i] = (Floats)((Words)rounded << 23);
    r[i] = clamped - n * kLn2High - n * kLn2Low;
    x[i] = splat(kSeries[0]);
  }
  ATTNKERN_UNROLL
  for (int term = 1; term < 7 - LessOne; ++term) {
    ATTNKERN_UNROLL
    for (int i = 0; i < N; ++i) x[i] = x[i] * r[i] + kSeries[term];
  }
  ATTNKERN_UNROLL
  for (int i = 0; i < N; ++i) x[i] = LessOne ? x[i] * r[i] * power[i] + (power[i] - 1) : x[i] * power[i];
}

template <int N>
ATTNKERN_INLINE void hyperbolic_tangent(Floats (&x)[N]) {
  constexpr uint32_t kSign = 0x80000000u;
  Floats e[N];
  ATTNKERN_UNROLL
  for (int i = 0; i < N; ++i) e[i] = (Floats)((Words)x[i] | kSign) * 2;  // -2|x|
  exponentiate<true>(e);
  ATTNKERN_UNROLL
  for (int i = 0; i < N; ++i) x[i] = (Floats)(((Words)(e[i] / (e[i] + 2)) & ~kSign) | ((Words)x[i] & kSign));
}

}  // namespace
}  // namespace attnkern

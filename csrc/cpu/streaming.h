// Products of a few rows with keys or values that come from memory once, a block at a time, and are never packed.
#pragma once

#include "memory.h"

namespace attnkern {
namespace {

constexpr int64_t kBlock = 16;  // keys, which stay in L1 while all the rows use them

// Fetches a later block, a few cache lines at each step of the arithmetic on this one, so that neither waits.
class BlockFetcher {
 public:
  BlockFetcher(const View& x, int64_t offset, int64_t rows, int64_t width, int64_t steps) {
    const int64_t size = x.dtype == Dtype::float32 ? 4 : 2;
    const bool is_one_run = x.stride[2] == width;
    at_ = reinterpret_cast<uintptr_t>(x.data) + offset * size;
    row_bytes_ = round_up(width * size * (is_one_run ? rows : 1), kLine);
    row_end_ = at_ + row_bytes_, row_stride_ = is_one_run ? row_bytes_ : x.stride[2] * size;
    const int64_t lines = rows <= 0 || x.stride[3] != 1 ? 0 : row_bytes_ / kLine * (is_one_run ? 1 : rows);
    pace_ = (lines + steps - 1) / steps;
  }

  ATTNKERN_INLINE void step() {
    _Pragma("GCC unroll 1")
    for (int64_t line = 0; line < pace_; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
      if ((at_ += kLine) == row_end_) row_end_ += row_stride_, at_ = row_end_ - row_bytes_;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  uintptr_t at_, row_end_;
  int64_t row_bytes_, row_stride_, pace_;
};

// to[i][j] = a[i] · b[j] for `rows` rows and a whole block. The rows of `a` are padded with zeros to whole vectors.
// Each sum is taken in the order of `dot_products`, so the backward pass finds the same top key.
template <int Rows = 4>
ATTNKERN_INLINE void block_dots(Matrix a, Matrix b, Scratch to, int64_t rows, int64_t width, BlockFetcher& next) {
  constexpr int kKeys = kLanes / Rows;
  for (; rows >= Rows; rows -= Rows, a.data = a[Rows], to.data = to[Rows]) {
    for (int64_t j = 0; j < kBlock; j += kKeys) {
      Floats sums[kLanes] = {};
      const auto add = [&](int64_t k, auto read) ATTNKERN_LAMBDA {
        next.step();
        ATTNKERN_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats right = read(b[j + key] + k);
          ATTNKERN_UNROLL
          for (int i = 0; i < Rows; ++i) sums[i * kKeys + key] += load(a[i] + k) * right;
        }
      };
      int64_t k = 0;
      for (; k + kLanes <= width; k += kLanes) add(k, [](const float* from) { return load(from); });
      if (k < width) add(k, [&](const float* from) { return load(from, first_lanes(width - k)); });
      float dots[kLanes];
      store(dots, totals(sums));
      ATTNKERN_UNROLL
      for (int i = 0; i < Rows; ++i) std::memcpy(to[i] + j, dots + i * kKeys, kKeys * sizeof(float));
    }
  }
  if constexpr (Rows > 1) block_dots<Rows / 2>(a, b, to, rows, width, next);
}

template <int Rows, int Vectors, typename Read>
ATTNKERN_INLINE void mix_tile(Matrix weights, Matrix b, Scratch to, int64_t column, BlockFetcher& next, Read read) {
  Floats sums[Rows][Vectors] = {};
  _Pragma("GCC unroll 1")
  for (int64_t j = 0; j < kBlock; ++j) {
    next.step();
    ATTNKERN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats right = read(b[j] + column + v * kLanes);
      ATTNKERN_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][v] += weights[i][j] * right;
    }
  }
  ATTNKERN_UNROLL
  for (int i = 0; i < Rows; ++i) {
    ATTNKERN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* place = to[i] + column + v * kLanes;
      store(place, load(place) + sums[i][v]);
    }
  }
}

// to[i] += Σ weights[i][j] * b[j] for `rows` rows and a whole block.
template <int Rows = 4>
ATTNKERN_INLINE void block_mix(Matrix weights, Matrix b, Scratch to, int64_t rows, int64_t width, BlockFetcher& next) {
  for (; rows >= Rows; rows -= Rows, weights.data = weights[Rows], to.data = to[Rows]) {
    int64_t k = 0;
    for (; k + kTileColumns <= width; k += kTileColumns) {
      mix_tile<Rows, kTileVectors>(weights, b, to, k, next, [](const float* from) { return load(from); });
    }
    for (; k < width; k += kLanes) {
      mix_tile<Rows, 1>(weights, b, to, k, next, [&](const float* from) { return load_up_to(from, width - k); });
    }
  }
  if constexpr (Rows > 1) block_mix<Rows / 2>(weights, b, to, rows, width, next);
}

// How often `block_dots` and `block_mix` call `step`.
inline int64_t dot_steps(int64_t rows, int64_t width) {
  return rows * kBlock / kLanes * (round_up(width, kLanes) / kLanes);
}
inline int64_t mix_steps(int64_t rows, int64_t width) {
  const int64_t down = rows / 4 + rows / 2 % 2 + rows % 2;
  return down * (width / kTileColumns + round_up(width % kTileColumns, kLanes) / kLanes) * kBlock;
}

}  // namespace
}  // namespace attnkern

// Register-blocked matrix products.
#pragma once

#include "bf16.h"
#include "lookahead.h"

namespace attnkern {
namespace {

// A tile's sums, one row of B and one element of A fill the registers: 16 of them, or 32 with AVX-512.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int64_t kDepth = 64;  // of one pass over the inner axis, which keeps A and a strip of B in L1

// The left operand. Its elements are read one by one, so a transpose costs nothing.
struct Left {
  const float* data;
  int64_t row_stride, inner_stride;
};

// The right operand, in strips of kTileColumns. Row-major storage has a strip_stride of kTileColumns.
struct Right {
  const float* data;
  int64_t inner_stride, strip_stride;
};

// Where a product goes. Only its own columns are touched, so this may be the user's memory.
struct Target {
  float* data;
  int64_t stride;
  const float* gains = nullptr;  // if given, row i of the product is multiplied by gains[i * gain_stride]
  int64_t gain_stride = 0;
  Target from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride, gains + row * gain_stride, gain_stride};
  }
};

// Row-major, with room in each row for whole vectors.
struct Scratch {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
  Left left() const { return {data, stride, 1}; }
  Target target() const { return {data, stride}; }
};

// Row-major, and perhaps the user's own memory.
struct Matrix {
  const float* data;
  int64_t stride;
  const float* operator[](int64_t row) const { return data + row * stride; }
  Left left() const { return {data, stride, 1}; }
  Right right() const { return {data, stride, kTileColumns}; }
};

// With Ragged, the tile is one vector of which only `columns` lanes exist in B and C. With Pairs, each element of
// A and B is two bfloat16, which are neighbours on the inner axis.
template <int Rows, int Vectors, bool Ragged, bool Pairs>
ATTNKERN_INLINE void tile(Left a, const float* b, int64_t b_stride, Target c, int64_t inner, int64_t columns, bool add) {
  Floats sums[Rows][Vectors] = {};
  const Ints present = first_lanes(columns);
  _Pragma("GCC unroll 4")
  for (int64_t k = 0; k < inner; ++k) {
    Floats right[Vectors];
    ATTNKERN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      right[v] = Ragged ? load(b + k * b_stride, present) : load(b + k * b_stride + v * kLanes);
    }
    ATTNKERN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const float* element = a.data + i * a.row_stride + k * a.inner_stride;
      const Floats left = Pairs ? splat_pair(element) : splat(*element);
      ATTNKERN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = Pairs ? add_pair_products(sums[i][v], left, right[v]) : sums[i][v] + left * right[v];
      }
    }
  }
  const auto for_sums = [&](auto visit) ATTNKERN_LAMBDA {
    ATTNKERN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      ATTNKERN_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(i, sums[i][v], c.data + i * c.stride + v * kLanes);
    }
  };
  if (c.gains) for_sums([&](int i, Floats& x, float*) ATTNKERN_LAMBDA { x *= c.gains[i * c.gain_stride]; });
  if (add) for_sums([&](int, Floats& x, float* to) ATTNKERN_LAMBDA { x += Ragged ? load(to, present) : load(to); });
  for_sums([&](int, Floats& x, float* to) ATTNKERN_LAMBDA { Ragged ? store_first(to, x, columns) : store(to, x); });
}

// All the rows of one strip of C, in tiles of Rows and then smaller ones.
template <int Vectors, bool Ragged, bool Pairs, int Rows = kTileRows>
__attribute__((noinline)) void strip(Left a, const float* b, int64_t b_stride, Target c, int64_t rows, int64_t inner,
                                     int64_t columns, bool add, Lookahead& ahead) {
  // A short tile waits on its own sums, so the last rows go in even tiles: 20 as 5 + 5 + 5 + 5, not 6 + 6 + 6 + 2.
  const auto evens_out = [&] { return Rows > 3 && rows < Rows * (Rows - 1) && rows <= (rows + Rows - 1) / Rows * (Rows - 1); };
  for (; rows >= Rows && !evens_out(); rows -= Rows) {
    ahead.step();
    tile<Rows, Vectors, Ragged, Pairs>(a, b, b_stride, c, inner, columns, add);
    a.data += Rows * a.row_stride;
    c = c.from(Rows);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) strip<Vectors, Ragged, Pairs, Rows - 1>(a, b, b_stride, c, rows, inner, columns, add, ahead);
  }
}

// One row of C from Depth rows of B.
template <int Depth>
void sweep(const float* a, int64_t a_stride, Matrix b, float* c, int64_t columns, float gain, bool add) {
  float left[Depth];
  for (int k = 0; k < Depth; ++k) left[k] = a[k * a_stride];
  InOrder next(b.data, b.stride, Depth, columns);
  fill_row(c, columns, [&](auto read) ATTNKERN_LAMBDA {
    if constexpr (Depth > 1) next.fetch<Depth>();
    Floats sum = read(b[0]) * left[0];
    ATTNKERN_UNROLL
    for (int k = 1; k < Depth; ++k) sum += read(b[k]) * left[k];
    return add ? read(c) + sum * gain : sum * gain;
  });
}

// A product that uses each element of B or of C once or twice is bound by memory, which is fastest taken in order.
inline void matmul_by_rows(Left a, Matrix b, Target c, int64_t rows, int64_t columns, int64_t inner, bool add) {
  constexpr int kSweepDepth = 4;
  for (int64_t i = 0; i < rows; ++i) {
    const float gain = c.gains ? c.gains[i * c.gain_stride] : 1;
    for (int64_t k = 0; k < inner;) {
      const auto run = [&](auto kernel, int depth) ATTNKERN_LAMBDA {
        const float* left = a.data + i * a.row_stride + k * a.inner_stride;
        kernel(left, a.inner_stride, {b[k], b.stride}, c.from(i).data, columns, gain, add || k > 0);
        k += depth;
      };
      inner - k >= kSweepDepth ? run(sweep<kSweepDepth>, kSweepDepth) : run(sweep<1>, 1);
    }
  }
}

// C = A B, or C += A B. Each element adds in the same order wherever it lies, and `inner` is at least 1.
template <bool Pairs = false>
void matmul(Left a, Right b, Target c, int64_t rows, int64_t columns, int64_t inner, Lookahead& ahead,
            bool add = false) {
  const bool row_major = b.strip_stride == kTileColumns;
  if (!Pairs && row_major && (inner <= 2 || (rows == 1 && columns > 8 * kLanes))) {
    return matmul_by_rows(a, {b.data, b.inner_stride}, c, rows, columns, inner, add);
  }
  // Each pass reads and writes all of C, so a panel's 66 rows must not leave two for a pass of their own.
  const int64_t step = inner <= kDepth + kTileRows ? inner : kDepth;
  for (int64_t k = 0; k < inner; k += step, add = true) {
    const Left part{a.data + k * a.inner_stride, a.row_stride, a.inner_stride};
    const int64_t depth = smaller(step, inner - k);
    for (int64_t j = 0, done = 0; j < columns; j += done) {
      const float* from = b.data + k * b.inner_stride + j / kTileColumns * b.strip_stride + j % kTileColumns;
      const Target to = c.from(0, j);
      const int64_t left = columns - j;
      const auto run = [&](auto kernel, int vectors) {
        kernel(part, from, b.inner_stride, to, rows, depth, left, add, ahead);
        done = vectors * kLanes;
      };
      if (rows == 1 && row_major && left >= 8 * kLanes) {
        run(strip<8, false, Pairs, 1>, 8);
      } else if (left >= kTileColumns) {
        run(strip<kTileVectors, false, Pairs>, kTileVectors);
      } else if (kTileVectors > 3 && left >= 3 * kLanes) {
        run(strip<kTileVectors - 1, false, Pairs>, 3);
      } else if (left >= 2 * kLanes) {
        run(strip<2, false, Pairs>, 2);
      } else if (left >= kLanes) {
        run(strip<1, false, Pairs>, 1);
      } else {
        run(strip<1, true, Pairs>, 1);
      }
    }
  }
}

// Writes rows [first, end) of `b`, transposed, where a Right{to, kTileColumns, width * kTileColumns} reads them.
// `first` is a multiple of kLanes, and b[0] is that row.
inline void pack_transposed(Matrix b, int64_t first, int64_t end, int64_t width, float* to) {
  for (int64_t j = first; j < end; j += kLanes) {
    float* column = to + j / kTileColumns * width * kTileColumns + j % kTileColumns;
    const float* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = b[smaller(j + i, end - 1) - first];
    Floats square[kLanes];
    int64_t k = 0;
    for (; k + kLanes <= width; k += kLanes) {
      ATTNKERN_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(from[i] + k);
      transpose(square);
      ATTNKERN_UNROLL
      for (int i = 0; i < kLanes; ++i) store(column + (k + i) * kTileColumns, square[i]);
    }
    for (; k < width; ++k) {
      for (int i = 0; i < kLanes; ++i) std::memcpy(column + k * kTileColumns + i, from[i] + k, sizeof(float));
    }
  }
}

// C = A Bᵀ with no packing, for an A of very few rows.
inline void dot_products(Matrix a, Matrix b, Scratch c, int64_t rows, int64_t columns, int64_t inner) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const float* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = b[smaller(j + i, columns - 1)];
    for (int64_t row = 0; row < rows; ++row) {
      Floats sums[kLanes] = {};
      InOrder next(from[0], b.stride, kLanes, inner);
      for (int64_t k = 0; k < inner; k += kLanes) {
        next.fetch<kLanes>();
        const Floats left = load_up_to(a[row] + k, inner - k);
        ATTNKERN_UNROLL
        for (int i = 0; i < kLanes; ++i) sums[i] += left * load_up_to(from[i] + k, inner - k);
      }
      store(c[row] + j, totals(sums));
    }
  }
}

}  // namespace
}  // namespace attnkern

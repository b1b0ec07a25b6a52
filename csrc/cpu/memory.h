// A thread's scratch memory, and the way from tensors of any dtype and strides to rows of floats.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "matmul.h"

namespace attnkern {
namespace {

// Hands out pieces of one allocation, on cache lines. With no memory behind it, it only measures.
class Arena {
 public:
  explicit Arena(void* memory) : memory_(static_cast<char*>(memory)) {}
  size_t used() const { return used_; }

  template <typename T = float>
  T* take(int64_t count) {
    const size_t bytes = count * sizeof(T);
    char* piece = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(bytes, 64);
#if defined(__SANITIZE_ADDRESS__)
    used_ += 64;
    if (piece) ASAN_POISON_MEMORY_REGION(piece + bytes, memory_ + used_ - piece - bytes);
#endif
    return reinterpret_cast<T*>(piece);
  }

  Scratch matrix(int64_t rows, int64_t columns) {
    int64_t stride = round_up(columns, kLanes);
    if (stride % 128 == 0) stride += 16;  // or a column would fall into very few cache sets
    return {take(rows * stride), stride};
  }

 private:
  char* memory_;
  size_t used_ = 0;
};

ATTNKERN_INLINE int64_t offset(const View& x, int64_t batch, int64_t head, int64_t row) {
  return batch * x.stride[0] + head * x.stride[1] + row * x.stride[2];
}

ATTNKERN_INLINE float* floats_at(const View& x, int64_t offset) { return static_cast<float*>(x.data) + offset; }

ATTNKERN_INLINE bool holds_float_rows(const View& x) { return x.dtype == Dtype::float32 && x.stride[3] == 1; }

ATTNKERN_INLINE float from_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

ATTNKERN_INLINE float from_float16(uint16_t bits) {
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000) << 16, size = bits & 0x7FFF;
  const uint32_t rebias = size >= 0x7C00 ? 224 : 112;  // infinities and NaNs keep an exponent of all ones
  const float subnormal = static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24f;
  return __builtin_copysignf(size < 0x400 ? subnormal : from_bits((size << 13) + (rebias << 23)), from_bits(sign));
}

template <typename T, typename Widen>
ATTNKERN_INLINE void widen(const View& x, int64_t offset, int64_t count, float* __restrict to, Widen widen_one) {
  const T* from = static_cast<const T*>(x.data) + offset;
  if (const int64_t step = x.stride[3]; step != 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = widen_one(from[i * step]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = widen_one(from[i]);
  }
}

// A bool becomes the float mask that means the same.
inline void copy_row(const View& x, int64_t offset, int64_t count, float* to) {
  switch (x.dtype) {
    case Dtype::float32: return widen<float>(x, offset, count, to, [](float e) { return e; });
    case Dtype::float64: return widen<double>(x, offset, count, to, [](double e) { return static_cast<float>(e); });
    case Dtype::float16: return widen<uint16_t>(x, offset, count, to, [](uint16_t e) { return from_float16(e); });
    case Dtype::bfloat16:
      return widen<uint16_t>(x, offset, count, to, [](uint32_t e) { return from_bits(e << 16); });
    case Dtype::boolean: return widen<uint8_t>(x, offset, count, to, [](uint8_t e) { return e ? 0 : -kInfinity; });
  }
}

// to = gain * from, or to += gain * from.
ATTNKERN_INLINE void write_row(const float* from, int64_t count, float* to, float gain = 1, bool add = false) {
  if (add) return fill_row(to, count, [=](auto read) { return read(to) + read(from) * gain; });
  fill_row(to, count, [=](auto read) { return read(from) * gain; });
}

// The row itself where that is possible, and otherwise a copy in `spare`.
ATTNKERN_INLINE const float* read_row(const View& x, int64_t offset, int64_t count, float* spare) {
  if (holds_float_rows(x)) return floats_at(x, offset);
  copy_row(x, offset, count, spare);
  return spare;
}

// Rows that are read many times are worth a copy if they lie far apart, as the heads of a model's projection do.
inline Matrix read_rows(const View& x, int64_t offset, int64_t rows, int64_t width, Scratch spare, bool read_often) {
  if (holds_float_rows(x) && (!read_often || x.stride[2] <= width)) return {floats_at(x, offset), x.stride[2]};
  for (int64_t row = 0; row < rows; ++row, offset += x.stride[2]) {
    holds_float_rows(x) ? write_row(floats_at(x, offset), width, spare[row]) : copy_row(x, offset, width, spare[row]);
  }
  return {spare.data, spare.stride};
}

// The keys or the values of one head, prepared only as far as they are asked for: what lies before a window, or in a
// padded tail, is never read. With Pairs its rows stay in bfloat16, and it must be `read_often`.
template <bool Pairs = false>
class Operand {
 public:
  Operand(const View& x, int64_t length, int64_t width, bool read_often, Arena& arena)
      : x_(x),
        elements_(width),
        width_(Pairs ? (width + 1) / 2 : width),
        read_often_(read_often),
        copy_(arena.matrix(length, width_)),
        packed_(arena.take(read_often ? round_up(length, kTileColumns) * width_ : 0)) {}

  // What has been prepared is kept if the rows that are wanted, from `origin` on, continue it.
  void choose(int64_t batch, int64_t head, int64_t origin) {
    const int64_t head_start = offset(x_, batch, head, 0);
    if (head_start != head_start_ || origin < first_ || origin > first_ + larger(copied_, packed_rows_)) {
      head_start_ = head_start, first_ = origin, copied_ = packed_rows_ = 0;
    }
    start_ = head_start + first_ * x_.stride[2], skipped_ = origin - first_;
  }

  // `count` rows from the origin on.
  Matrix rows(int64_t count) {
    const Matrix all = from_first(skipped_ + count);
    return {all[skipped_], all.stride};
  }

  // to[i][j] = a[i] · row j, for `count` rows from the origin on.
  void products(Matrix a, int64_t a_rows, int64_t count, Scratch to, Lookahead& ahead) {
    if (!read_often_) return dot_products(a, rows(count), to, a_rows, count, width_);
    if (const int64_t end = skipped_ + count; packed_rows_ < end) {
      const int64_t first = packed_rows_ / kLanes * kLanes;
      const Matrix all = holds_float_rows(x_) ? Matrix{floats_at(x_, start_), x_.stride[2]} : from_first(end);
      pack_transposed({all[first], all.stride}, first, end, width_, packed_);
      packed_rows_ = end;
    }
    const auto multiply = [&](int64_t j, int64_t columns) {
      const int64_t row = skipped_ + j, strip_size = width_ * kTileColumns;
      const Right packed{packed_ + row / kTileColumns * strip_size + row % kTileColumns, kTileColumns, strip_size};
      matmul<Pairs>(a.left(), packed, to.target().from(0, j), a_rows, columns, width_, ahead);
    };
    if (skipped_ % kTileColumns == 0) return multiply(0, round_up(count, kLanes));
    const int64_t rest_of_strip = smaller(count, kTileColumns - skipped_ % kTileColumns);
    multiply(0, rest_of_strip);
    if (count > rest_of_strip) multiply(rest_of_strip, round_up(count - rest_of_strip, kLanes));
  }

 private:
  Matrix from_first(int64_t count) {
    if constexpr (Pairs) {
      for (; copied_ < count; ++copied_) copy_pairs(x_, start_ + copied_ * x_.stride[2], elements_, copy_[copied_]);
      return {copy_.data, copy_.stride};
    }
    const int64_t done = smaller(copied_, count);
    const Matrix rest = read_rows(x_, start_ + done * x_.stride[2], count - done, width_, {copy_[done], copy_.stride},
                                  read_often_);
    copied_ = larger(copied_, count);
    return {rest.data - done * rest.stride, rest.stride};
  }

  const View& x_;
  const int64_t elements_, width_;  // of a row: in the tensor, and in floats
  const bool read_often_;
  const Scratch copy_;
  float* const packed_;
  int64_t head_start_ = -1, start_ = 0;   // offsets: of the head, and of its row first_
  int64_t first_ = 0, skipped_ = 0;       // the first row that is prepared, and how far the origin lies after it
  int64_t copied_ = 0, packed_rows_ = 0;  // from first_ on
};

// One head's bfloat16 values, each row interleaved with the next, and prepared only as far as they are asked for.
class InterleavedValues {
 public:
  InterleavedValues(const View& x, int64_t length, int64_t width, Arena& arena)
      : x_(x), width_(width), pairs_(arena.matrix((length + 1) / 2, width)) {}

  Matrix rows(int64_t batch, int64_t head, int64_t origin, int64_t count) {
    const int64_t start = offset(x_, batch, head, origin);
    if (start != start_) start_ = start, done_ = 0;
    for (; done_ + 2 <= count; done_ += 2) {
      interleave_rows(x_, start + done_ * x_.stride[2], width_, true, pairs_[done_ / 2]);
    }
    if (count % 2) {  // the row after the last may not exist, or hold anything
      done_ = count - 1;
      interleave_rows(x_, start + done_ * x_.stride[2], width_, false, pairs_[done_ / 2]);
    }
    return {pairs_.data, pairs_.stride};
  }

 private:
  const View& x_;
  const int64_t width_;
  const Scratch pairs_;
  int64_t start_ = -1, done_ = 0;  // the offset of the first row, and how many rows are in whole pairs
};

}  // namespace
}  // namespace attnkern

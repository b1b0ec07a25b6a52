// Short sentences do little arithmetic for each byte, and a core that waited for its inputs would idle half the time.
// So while one panel is multiplied, the rows that come next are fetched into L2, a few after every tile.
#pragma once

#include "simd.h"

namespace attnkern {
namespace {

class Lookahead {
 public:
  void clear() { count_ = next_ = 0, lines_ = pace_ = 0; }

  // Asks for `rows` rows of `width` elements. What would push the working set out of L2 is left to the hardware.
  void add(const View& x, int64_t offset, int64_t rows, int64_t width) {
    if (!x.data || x.stride[3] != 1 || count_ == kMostStreams || rows <= 0) return;
    const int64_t size = x.dtype == Dtype::float32 ? 4 : x.dtype == Dtype::float64 ? 8 : x.dtype == Dtype::boolean ? 1 : 2;
    if (x.stride[2] == width) width *= rows;
    if (x.stride[2] == 0 || x.stride[2] * rows == width) rows = 1;
    const int64_t row_lines = (width * size + kLine - 1) / kLine;
    if (rows * row_lines > kLongestStream) return;
    const auto start = reinterpret_cast<uintptr_t>(x.data) + offset * size;
    streams_[count_++] = {start, start, x.stride[2] * size, row_lines, row_lines, rows};
    lines_ += rows * row_lines;
  }

  // Spreads what was asked for over this many calls of step().
  void spread(int64_t steps) { pace_ = smaller(kFastest, lines_ / larger<int64_t>(steps, 1) + 1); }

  ATTNKERN_INLINE void step() {
    for (int64_t budget = pace_; budget > 0 && next_ < count_;) {
      Stream& s = streams_[next_];
      const int64_t lines = smaller(budget, s.lines_left);
      for (int64_t i = 0; i < lines; ++i) __builtin_prefetch(reinterpret_cast<const void*>(s.at + i * kLine), 0, 2);
      budget -= lines, s.lines_left -= lines, s.at += lines * kLine;
      if (s.lines_left > 0) break;
      s.at = s.row += s.row_stride, s.lines_left = s.row_lines;
      if (--s.rows_left == 0) ++next_;
    }
  }

 private:
  static constexpr int kMostStreams = 16;
  static constexpr int64_t kLine = 64, kLongestStream = 1024, kFastest = 24;

  struct Stream {
    uintptr_t row, at;
    int64_t row_stride, row_lines, lines_left, rows_left;
  };

  Stream streams_[kMostStreams];
  int count_ = 0, next_ = 0;
  int64_t lines_ = 0, pace_ = 0;
};

// Reading several rows side by side hides from the hardware that they are one run of memory. This fetches the rows
// that follow them, in order, and at the same pace.
class InOrder {
 public:
  InOrder(const float* first_row, int64_t stride, int64_t rows, int64_t width)
      : at_(reinterpret_cast<uintptr_t>(first_row) + rows * stride * sizeof(float)), is_one_run_(stride == width) {}

  // Call it for each Vectors vectors that are read.
  template <int Vectors>
  ATTNKERN_INLINE void fetch() {
    if (!is_one_run_) return;
    ATTNKERN_UNROLL
    for (size_t byte = 0; byte < Vectors * sizeof(Floats); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + byte));
    }
    at_ += Vectors * sizeof(Floats);
  }

 private:
  uintptr_t at_;
  const bool is_one_run_;
};

}  // namespace
}  // namespace attnkern

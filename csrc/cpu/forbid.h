// The step `forbid`: from the mask, the bias and the causal rule to each row's allowed keys.
#pragma once

#include "memory.h"
#include "problem.h"
#include "row.h"

namespace attnkern {
namespace {

class Forbidder {
 public:
  Forbidder(const Problem& p, Arena& arena)
      : p_(p),
        by_row_(p.mask.stride[2] != 0 || p.bias.stride[2] != 0),
        shifts_(arena.matrix(by_row_ ? p.panel_rows : 1, p.keys)),
        spare_(arena.matrix(2, p.keys)) {}

  // Describes `count` rows from `first` on, and returns how many keys they need.
  int64_t forbid(int64_t batch, int64_t head, int64_t first, int64_t count, Row* rows) {
    int64_t extent = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t visible = larger<int64_t>(0, smaller(p_.keys, first + i + p_.diagonal + 1));
      if (by_row_) {
        rows[i] = read(batch, head, first + i, visible, shifts_[i]);
      } else {
        if (i == 0) read_shared(batch, head);
        rows[i] = shared_;
        if (visible < shared_.end) cut(rows[i], visible);
      }
      extent = larger(extent, rows[i].end);
    }
    for (int64_t i = 0; i < count; ++i) rows[i].span = round_up(extent, kLanes);
    return extent;
  }

  // Two rows with equal `end` and the same version allow the same keys.
  int64_t version(const Row& row) { return !row.shift ? 0 : by_row_ ? ++version_ : version_; }

 private:
  void read_shared(int64_t batch, int64_t head) {
    const int64_t mask = offset(p_.mask, batch, head, 0), bias = offset(p_.bias, batch, head, 0);
    if (mask == mask_offset_ && bias == bias_offset_) return;
    mask_offset_ = mask, bias_offset_ = bias, ++version_;
    shared_ = read(batch, head, 0, p_.keys, shifts_[0]);
  }

  Row read(int64_t batch, int64_t head, int64_t t, int64_t visible, float* shift) const {
    Row row{};
    row.end = row.count = visible;
    if (!p_.mask.data && !p_.bias.data) return row;
    const float* mask = p_.mask.data ? read_row(p_.mask, offset(p_.mask, batch, head, t), visible, spare_[0]) : nullptr;
    const float* bias = p_.bias.data ? read_row(p_.bias, offset(p_.bias, batch, head, t), visible, spare_[1]) : nullptr;
    const float threshold = p_.mask_threshold;
    Ints end{}, count{}, shifted{};
    for (int64_t j = 0; j < visible; j += kLanes) {
      const Floats a = mask ? load_up_to(mask + j, visible - j) : Floats{};
      const Floats b = bias ? load_up_to(bias + j, visible - j) : Floats{};
      const Ints allowed = first_lanes(visible - j) & ~(a <= threshold) & ~(b <= threshold);
      store(shift + j, allowed ? a + b : splat(-kInfinity));
      end = allowed ? counting_from(j + 1) : end;
      count -= allowed;
      shifted |= allowed & (a + b != 0);
    }
    row.end = largest(end)[0];
    row.count = total(count)[0];
    if (row.count < row.end || smallest(shifted)[0]) row.shift = shift;
    return row;
  }

  static void cut(Row& row, int64_t visible) {
    while (visible > 0 && !is_allowed(row, visible - 1)) --visible;
    row.end = row.count = visible;
    if (!row.shift) return;
    Floats count{};
    for_keys(row, [&](int64_t, auto keys) ATTNKERN_LAMBDA { count += keys.only(splat(1)); });
    row.count = total(__builtin_convertvector(count, Ints))[0];
  }

  const Problem& p_;
  const bool by_row_;
  const Scratch shifts_, spare_;
  Row shared_{};
  int64_t mask_offset_ = -1, bias_offset_ = -1, version_ = 0;
};

}  // namespace
}  // namespace attnkern

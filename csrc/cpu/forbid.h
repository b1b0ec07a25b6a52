// The step `forbid`: from the masks, the bias, the causal rule and the window to each row's allowed keys.
#pragma once

#include "memory.h"
#include "problem.h"
#include "row.h"

namespace attnkern {
namespace {

// The keys that some row of a panel may see. Rows and buffers count their keys from `origin`.
struct KeyRange {
  int64_t origin, extent;
};

class Forbidder {
 public:
  Forbidder(const Problem& p, Arena& arena)
      : p_(p),
        has_terms_(p.mask.data || p.bias.data || p.key_mask.data),
        starts_late_(p.first_keys.data || p.rows - 1 + p.lower_diagonal > 0),
        by_row_(starts_late_ || p.mask.stride[2] != 0 || p.bias.stride[2] != 0),
        shifts_(arena.matrix(by_row_ && has_terms_ ? p.panel_rows : 1, p.keys + kLanes)),
        spare_(arena.matrix(2, p.keys)),
        step_(arena.take(starts_late_ && !has_terms_ ? 2 * p.keys + kLanes : 0)) {}

  // Describes `count` rows from `first` on.
  KeyRange forbid(int64_t batch, int64_t head, int64_t first, int64_t count, Row* rows) {
    const int64_t origin = by_row_ ? read_each(batch, head, first, count, rows) : share(batch, head, first, count, rows);
    int64_t extent = 0;
    for (int64_t i = 0; i < count; ++i) extent = larger(extent, rows[i].end);
    for (int64_t i = 0; i < count; ++i) rows[i].span = round_up(extent, kLanes);
    return {extent > 0 ? origin : 0, extent};
  }

  // Two rows with equal `end` and the same version allow the same keys.
  int64_t version(const Row& row) { return !row.shift ? 0 : by_row_ ? ++version_ : version_; }

 private:
  int64_t end_of(int64_t t) const { return larger<int64_t>(0, smaller(p_.keys, t + p_.diagonal + 1)); }

  int64_t begin_of(int64_t batch, int64_t t) const {
    const int64_t given = p_.first_keys.data ? ints_at(p_.first_keys, batch)[t] : 0;
    return smaller(larger<int64_t>(0, larger(given, t + p_.lower_diagonal)), end_of(t));
  }

  // All rows read the same entries of the terms, and differ only in where they end. Returns the origin.
  int64_t share(int64_t batch, int64_t head, int64_t first, int64_t count, Row* rows) {
    const int64_t mask = offset(p_.mask, batch, head, 0), bias = offset(p_.bias, batch, head, 0);
    const int64_t key_mask = offset(p_.key_mask, batch, head, 0);
    if (mask != mask_offset_ || bias != bias_offset_ || key_mask != key_mask_offset_) {
      mask_offset_ = mask, bias_offset_ = bias, key_mask_offset_ = key_mask, ++version_;
      shared_ = read(batch, head, 0, 0, 0, p_.keys, shifts_[0]);
      shared_origin_ = shared_.begin;
      skip(shared_, shared_origin_);
    }
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = shared_;
      const int64_t visible = larger<int64_t>(0, end_of(first + i) - shared_origin_);
      if (visible < shared_.end) cut(rows[i], visible);
    }
    return shared_origin_;
  }

  // Returns the origin.
  int64_t read_each(int64_t batch, int64_t head, int64_t first, int64_t count, Row* rows) {
    int64_t from = starts_late_ ? p_.keys : 0, unseen = p_.keys;
    for (int64_t t = first; starts_late_ && t < first + count; ++t) {
      if (begin_of(batch, t) < end_of(t)) from = smaller(from, begin_of(batch, t));
    }
    for (int64_t i = 0, t = first; i < count; ++i, ++t) {
      const int64_t begin = begin_of(batch, t), end = end_of(t);
      rows[i] = begin < end ? read(batch, head, t, from, begin - from, end - from, shifts_[has_terms_ ? i : 0]) : Row{};
      if (rows[i].end > 0) unseen = smaller(unseen, rows[i].begin);
    }
    for (int64_t i = 0; i < count; ++i) skip(rows[i], unseen);
    return from + unseen;
  }

  // Row t, counted from the key `from`, of which the keys [begin, end) are within reach.
  Row read(int64_t batch, int64_t head, int64_t t, int64_t from, int64_t begin, int64_t end, float* shift) {
    Row row{};
    row.begin = begin, row.end = end, row.count = end - begin, row.is_range = true;
    if (!has_terms_) {
      if (begin > 0) row.shift = step(begin, end);
      return row;
    }
    const auto entries = [&](const View& x, float* spare) {
      return x.data ? read_row(x, offset(x, batch, head, t) + from * x.stride[3], end, spare) : nullptr;
    };
    const float *mask = entries(p_.mask, spare_[0]), *bias = entries(p_.bias, spare_[1]);
    if (p_.key_mask.data) {
      const uint8_t* flags = static_cast<const uint8_t*>(p_.key_mask.data) + offset(p_.key_mask, batch, 0, 0) + from;
      for (int64_t j = 0; j < end; ++j) spare_[0][j] = !flags[j] ? -kInfinity : mask ? mask[j] : 0;
      mask = spare_[0];
    }
    const float threshold = p_.mask_threshold;
    Ints last{}, count{}, shifted{};
    for (int64_t j = 0; j < end; j += kLanes) {
      const Floats a = mask ? load_up_to(mask + j, end - j) : Floats{};
      const Floats b = bias ? load_up_to(bias + j, end - j) : Floats{};
      Ints allowed = first_lanes(end - j) & ~(a <= threshold) & ~(b <= threshold) & (a + b != -kInfinity);
      if (j < begin) allowed &= ~first_lanes(begin - j);
      store(shift + j, allowed ? a + b : splat(-kInfinity));
      last = allowed ? counting_from(j + 1) : last;
      count -= allowed;
      shifted |= allowed & (a + b != 0);
    }
    row.end = largest(last)[0];
    row.count = total(count)[0];
    row.begin = row.count < row.end ? first_allowed(shift) : 0;
    row.is_range = row.count == row.end - row.begin && !smallest(shifted)[0];
    row.shift = shift;
    return row;
  }

  // There must be one.
  static int64_t first_allowed(const float* shift) {
    int64_t j = 0;
    while (shift[j] == -kInfinity && !smallest(load(shift + j) != -kInfinity)[0]) j += kLanes;
    while (shift[j] == -kInfinity) ++j;
    return j;
  }

  // The shifts of a row that allows [begin, end). All such rows look into one buffer, which steps from -inf to 0.
  const float* step(int64_t begin, int64_t end) {
    float* middle = step_ + p_.keys;
    for (; step_before_ < begin; ++step_before_) middle[-1 - step_before_] = -kInfinity;
    for (; step_after_ < end - begin; ++step_after_) middle[step_after_] = 0;
    return middle - begin;
  }

  // Leaves out some keys at the front, all of which are forbidden.
  static void skip(Row& row, int64_t keys) {
    if (row.end > 0) row.begin -= keys, row.end -= keys;
    row.shift = row.end == 0 || (row.is_range && row.begin == 0) ? nullptr : row.shift + keys;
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
  const bool has_terms_, starts_late_, by_row_;
  const Scratch shifts_, spare_;
  float* const step_;
  Row shared_{};
  int64_t shared_origin_ = 0, mask_offset_ = -1, bias_offset_ = -1, key_mask_offset_ = -1, version_ = 0;
  int64_t step_before_ = 0, step_after_ = 0;  // how much of step_ has been written, on each side of its middle
};

}  // namespace
}  // namespace attnkern

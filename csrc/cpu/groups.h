// Groups of tokens: from a table between them to rows of a map, and from rows back to a sum for each group.
#pragma once

#include "forbid.h"

namespace attnkern {
namespace {

// With up to this many groups of queries, each keeps a row of its own. More of them take turns.
constexpr int64_t kFastGroups = 32;

// Whether a whole vector of keys does, as neighbours mostly do.
ATTNKERN_INLINE bool share_a_group(const int32_t* labels) {
  Ints all;
  std::memcpy(&all, labels, sizeof all);
  return lane_bits(all != labels[0]) == 0;
}

// to[j] = values[group of key j], for j < count.
inline void spread_by_group(const float* values, int64_t groups, const int32_t* labels, int64_t count, float* to) {
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) {
    if (share_a_group(labels + j)) {
      store(to + j, splat(values[clamp_label(labels[j], groups)]));
    } else {
      for (int i = 0; i < kLanes; ++i) to[j + i] = values[clamp_label(labels[j + i], groups)];
    }
  }
  for (; j < count; ++j) to[j] = values[clamp_label(labels[j], groups)];
}

// sums[g] = the sum of x[j], times any weights[j], over the keys j < count of group g.
inline void sum_by_group(const float* x, const float* weights, const int32_t* labels, int64_t count, int64_t groups,
                         double* sums) {
  std::memset(sums, 0, groups * sizeof(double));
  for (int64_t j = 0; j < count; j += kLanes) {
    const Floats terms = load_up_to(x + j, count - j) * (weights ? load_up_to(weights + j, count - j) : splat(1));
    if (j + kLanes <= count && share_a_group(labels + j)) {
      sums[clamp_label(labels[j], groups)] += total(terms)[0];
      continue;
    }
    float each[kLanes];
    store(each, terms);
    for (int64_t i = 0; i < smaller<int64_t>(kLanes, count - j); ++i) sums[clamp_label(labels[j + i], groups)] += each[i];
  }
}

// The same for up to kLanes rows of whole vectors, into sums[g * kLanes + row]. A square of them is transposed, so
// that one addition serves all the rows, however the labels are scattered.
inline void sum_rows_by_group(Matrix x, int64_t rows, const float* weights, const int32_t* labels, int64_t count,
                              int64_t groups, double* sums) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8)));
  std::memset(sums, 0, groups * sizeof(Doubles));
  for (int64_t j = 0; j < count; j += kLanes) {
    const Floats factors = weights ? load_up_to(weights + j, count - j) : splat(1);
    Floats square[kLanes], run{};
    ATTNKERN_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load(x[smaller<int64_t>(i, rows - 1)] + j) * factors;
    transpose(square);
    for (int64_t i = 0, keys = smaller<int64_t>(kLanes, count - j); i < keys; ++i) {
      run += square[i];
      if (i + 1 < keys && labels[j + i + 1] == labels[j + i]) continue;
      *reinterpret_cast<Doubles*>(sums + clamp_label(labels[j + i], groups) * kLanes) +=
          __builtin_convertvector(run, Doubles);
      run = Floats{};
    }
  }
}

// A repeated call has no labels where all queries are in group 0.
ATTNKERN_INLINE int64_t group_of_query(const Problem& p, int64_t batch, int64_t t) {
  return p.query_groups.data ? clamp_label(ints_at(p.query_groups, batch)[t], p.table_rows) : 0;
}

// The rows of a `GroupMap`. All queries of a group have the same one, so it is written out once for them.
class GroupRows {
 public:
  GroupRows(const Problem& p, Arena& arena)
      : p_(p), rows_(arena.matrix(p.key_groups.data ? smaller(p.table_rows, kFastGroups) : 0, p.keys)) {}

  const float* row(int64_t batch, int64_t head, int64_t t, KeyRange keys) {
    const int64_t group = group_of_query(p_, batch, t), end = keys.origin + keys.extent;
    const float* values = floats_at(p_.map, offset(p_.map, batch, head, group));
    const int32_t* labels = ints_at(p_.key_groups, batch);
    Written& kept = written_[group % kFastGroups];
    float* row = rows_[group % kFastGroups];
    const bool is_known = used_ >> group % kFastGroups & 1;
    if (!is_known || kept.values != values || kept.labels != labels || keys.origin < kept.begin || keys.origin > kept.end) {
      kept = {values, labels, keys.origin, keys.origin};
      used_ |= uint64_t{1} << group % kFastGroups;
    }
    spread_by_group(values, p_.table_columns, labels + kept.end, end - kept.end, row + kept.end);
    kept.end = larger(kept.end, end);
    return row + keys.origin;
  }

 private:
  struct Written {
    const float* values;
    const int32_t* labels;
    int64_t begin, end;
  };

  const Problem& p_;
  const Scratch rows_;
  uint64_t used_ = 0;  // a bit for each of written_, which a call without groups should not have to clear
  Written written_[kFastGroups];
};

// The gradient of the table. A panel's rows are first added up for each group of queries, which takes whole vectors.
class TableGradient {
 public:
  TableGradient(const Problem& p, const View& to, Arena& arena)
      : p_(p),
        to_(to),
        slots_(to.data && p.key_groups.data ? smaller(p.table_rows, kFastGroups) : 0),
        pending_(arena.matrix(slots_, p.keys)),
        sums_(arena.take<double>(slots_ ? p.table_columns : 0)) {
    for (int64_t slot = 0; slot < slots_; ++slot) groups_[slot] = -1;
  }

  void add(int64_t batch, int64_t head, int64_t t, const float* row, KeyRange keys) {
    if (!slots_) return;
    const int64_t group = group_of_query(p_, batch, t), slot = group % kFastGroups;
    if (groups_[slot] != group) write(slot, batch, head, keys);
    write_row(row, round_up(keys.extent, kLanes), pending_[slot], 1, groups_[slot] == group);
    groups_[slot] = group;
  }

  void end_panel(int64_t batch, int64_t head, KeyRange keys) {
    for (int64_t slot = 0; slot < slots_; ++slot) write(slot, batch, head, keys);
  }

 private:
  void write(int64_t slot, int64_t batch, int64_t head, KeyRange keys) {
    if (groups_[slot] < 0) return;
    const int32_t* labels = ints_at(p_.key_groups, batch) + keys.origin;
    sum_by_group(pending_[slot], nullptr, labels, keys.extent, p_.table_columns, sums_);
    float* cells = floats_at(to_, offset(to_, batch, head, groups_[slot]));
    for (int64_t g = 0; g < p_.table_columns; ++g) cells[g] = static_cast<float>(cells[g] + sums_[g]);
    groups_[slot] = -1;
  }

  const Problem& p_;
  const View& to_;
  const int64_t slots_;
  const Scratch pending_;
  double* const sums_;
  int64_t groups_[kFastGroups];  // whose rows each slot holds, or -1
};

}  // namespace
}  // namespace attnkern

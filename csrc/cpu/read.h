// The reading pass: plain attention, with statistics of each row and the weight that each key receives.
#pragma once

#include "panel.h"

namespace attnkern {
namespace {

class Reader : Panel {
 public:
  Reader(const Problem& problem, const Reading& reading, Arena& arena)
      : Panel(problem, arena),
        wanted_(reading),
        multiplies_groups_(packs && wanted_.num_groups <= kFastGroups),
        one_hot_stride_(round_up(wanted_.num_groups, kLanes)),
        one_hot_(arena.take(multiplies_groups_ ? p.keys * one_hot_stride_ : 0)),
        masses_(arena.matrix(multiplies_groups_ ? p.panel_rows : 0, wanted_.num_groups)),
        group_sums_(arena.take<double>(wanted_.num_groups)),
        gains_(arena.take(p.panel_rows)),
        column_sums_(arena.take(wanted_.received ? round_up(p.keys, kLanes) : 0)),
        received_(arena.take<double>(wanted_.received ? p.keys : 0)) {}

  // With `received`, one Reader must be given all the panels of a head, in order.
  void run(int64_t to_batch, int64_t to_head, int64_t first_row, int64_t end_row) {
    open(to_batch, to_head, first_row, end_row);
    if (extent > 0) {
      look_ahead(p.value.data ? 2 : 1, !replaces, View{}, p.value);
      if (!replaces) multiply_keys();
    }
    for (int64_t begin = 0; begin < count; begin += kRowGroup) {
      const int64_t end = smaller(begin + kRowGroup, count);
      score_rows<false>(begin, end, {products[begin], products.stride});
      for (int64_t i = begin; i < end; ++i) wanted_.entropy || wanted_.top ? read_row<true>(i) : read_row<false>(i);
    }
    if (wanted_.num_groups > 0 && extent > 0) sum_groups();
    if (p.value.data) mix();
    if (wanted_.received) sum_columns();
  }

 private:
  float* columns(int64_t i) const { return floats_at(wanted_.rows, at(wanted_.rows, i)); }

  // Takes the softmax. `Closely` also finds the entropy and the top key, from the scores as they pass.
  template <bool Closely>
  void read_row(int64_t i) {
    Row& row = rows[i];
    Floats weighted{};
    Ints top = Ints{} + INT32_MAX;
    softmax<false>(row, products[i], products[i], [&](int64_t j, Floats x, Floats r) ATTNKERN_LAMBDA {
      if constexpr (Closely) {
        weighted += r * floored(x);
        top = smaller(top, x == 0 ? counting_from(j) : top);
      }
    });
    gains_[i] = row.gain;

    float* out = columns(i);
    std::memset(out, 0, (kMass + wanted_.num_groups) * sizeof(float));
    const bool is_empty = row.sum == 0;
    out[kRowMax] = is_empty ? -kInfinity : row.base;
    out[kRowSum] = is_empty ? 1 : row.sum;
    if (wanted_.entropy) out[kEntropy] = __builtin_logf(out[kRowSum]) - total(weighted)[0] * row.gain;
    if (wanted_.top) {
      out[kTopWeight] = row.gain;
      const int32_t key = smallest(top)[0];
      static_cast<int64_t*>(wanted_.top_key.data)[at(wanted_.top_key, i)] = key == INT32_MAX ? -1 : origin + key;
    }
    if (wanted_.at.data) {
      const int64_t key = ints_at(wanted_.at, batch)[first + i] - origin;
      out[kWeightAt] = (key >= 0 && key < extent ? products[i][key] : 0) * row.gain;
    }
  }

  // A few groups are one more matrix product, with the keys' one-hot labels in place of values.
  void sum_groups() {
    const int32_t* labels = ints_at(wanted_.groups, batch);
    const int64_t groups = wanted_.num_groups;
    if (multiplies_groups_) {
      if (labels != one_hot_labels_) {
        std::memset(one_hot_, 0, p.keys * one_hot_stride_ * sizeof(float));
        for (int64_t j = 0; j < p.keys; ++j) one_hot_[j * one_hot_stride_ + clamp_label(labels[j], groups)] = 1;
        one_hot_labels_ = labels;
      }
      const Matrix one_hot{one_hot_ + origin * one_hot_stride_, one_hot_stride_};
      matmul(products.left(), one_hot.right(), masses_.target(), count, one_hot_stride_, extent, ahead);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (!multiplies_groups_) sum_by_group(products[i], labels + origin, extent, groups, group_sums_);
      for (int64_t g = 0; g < groups; ++g) {
        columns(i)[kMass + g] = (multiplies_groups_ ? masses_[i][g] : static_cast<float>(group_sums_[g])) * gains_[i];
      }
    }
  }

  void mix() {
    const View& to = wanted_.output;
    if (extent > 0) {
      matmul(products.left(), value_rows().right(), rows_of(to, gains_, 1), count, p.value_width, extent, ahead);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (gains_[i] == 0) clear_row(to, i, 0, p.value_width);  // even if a value is not finite
    }
  }

  // A head's panels are added up in double, since there may be thousands.
  void sum_columns() {
    if (first == 0) std::memset(received_, 0, p.keys * sizeof(double));
    if (wanted_.sinks.data) {
      const float sink = *floats_at(wanted_.sinks, offset(wanted_.sinks, 0, head, 0));
      for (int64_t i = 0; i < count; ++i) gains_[i] = reciprocal(rows[i].sum + __builtin_expf(sink - rows[i].base));
    }
    if (extent > 0) {
      const Matrix r{products.data, products.stride};
      matmul({gains_, 0, 1}, r.right(), {column_sums_, 0}, 1, rows[0].span, count, ahead);
      for (int64_t j = 0; j < extent; ++j) received_[origin + j] += column_sums_[j];
    }
    if (first + count < p.rows) return;
    float* out = floats_at(wanted_.received_sums, offset(wanted_.received_sums, batch, head, 0));
    for (int64_t j = 0; j < p.keys; ++j) out[j] = static_cast<float>(received_[j]);
  }

  const Reading& wanted_;
  const bool multiplies_groups_;
  const int64_t one_hot_stride_;
  float* const one_hot_;  // [keys, groups]
  const Scratch masses_;
  double* const group_sums_;
  float *const gains_, *const column_sums_;
  double* const received_;
  const int32_t* one_hot_labels_ = nullptr;
};

}  // namespace
}  // namespace attnkern

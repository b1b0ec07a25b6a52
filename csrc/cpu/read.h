// The statistics of a reading pass. They watch the step `softmax` of the forward and the decoding pass, and change no
// number in it, so the output has the bits of plain attention.
#pragma once

#include "panel.h"
#include "top_keys.h"

namespace attnkern {
namespace {

class Reader : protected Panel {
 protected:
  // In any other pass `reading` is all zeros.
  Reader(const Problem& problem, const Reading& reading, Arena& arena, bool operands = true)
      : Panel(problem, arena, operands),
        reads(reading.rows.data),
        wanted_(reading),
        groups_(larger(wanted_.num_groups, wanted_.pooled_columns)),
        multiplies_groups_(packs && groups_ <= kFastGroups),
        one_hot_stride_(round_up(groups_, kLanes)),
        one_hot_(arena.take(multiplies_groups_ ? p.keys * one_hot_stride_ : 0)),
        masses_(arena.matrix(multiplies_groups_ ? p.panel_rows : 0, groups_)),
        group_sums_(arena.take<double>(groups_ * kLanes)),
        pooled_(arena.take<double>(wanted_.pooled_rows * wanted_.pooled_columns)),
        has_pooled_(arena.take<bool>(wanted_.pooled_rows)),
        key_logs_(arena.take(wanted_.top_k && wanted_.key_weights.data ? p.keys : 0)),
        ranks_(arena.take(wanted_.top_k && wanted_.key_weights.data ? round_up(p.keys, kLanes) : 0)),
        sink_gains_(arena.take(reads ? p.panel_rows : 0)),
        column_sums_(arena.take(wanted_.received ? round_up(p.keys, kLanes) : 0)),
        received_(arena.take<double>(wanted_.received ? p.keys : 0)) {}

  // Takes the open panel from `products` to r, as `softmax_rows` does, even if it sees no key. With `received` or
  // `pooled`, one Reader must be given all the panels of a head, in order.
  void read_softmax() {
    key_weights_ = key_weights_of(wanted_, batch, head);
    for (int64_t begin = 0; begin < count; begin += kRowGroup) {
      const int64_t end = smaller(begin + kRowGroup, count);
      score_rows<false>(begin, end, {products[begin], products.stride});
      for (int64_t i = begin; i < end; ++i) {
        int32_t top_keys[kMostTopKeys];
        const int64_t listed = wanted_.top_k ? find_top_keys(ranks(i), rows[i].span, wanted_.top_k, top_keys) : 0;
        wanted_.entropy || wanted_.top ? read_row<true>(i) : read_row<false>(i);
        if (wanted_.top_k) write_top_keys(i, top_keys, listed);
        sink_gains_[i] = gain_beside_sink(wanted_, head, rows[i]);
      }
    }
    if (wanted_.pooled.data && first == 0) std::memset(has_pooled_, 0, wanted_.pooled_rows);
    if (groups_ > 0 && extent > 0) sum_groups();
    if (wanted_.pooled.data && first + count == p.rows) write_pooled();
    if (wanted_.received) sum_columns();
  }

  const bool reads;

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

  // The scores, plus the logs of any key weights. Unlike the weights themselves, these never underflow.
  const float* ranks(int64_t i) {
    if (!key_weights_) return products[i];
    if (logs_of_ != key_weights_) {
      for (int64_t j = 0; j < p.keys; ++j) key_logs_[j] = __builtin_logf(key_weights_[j]);
      logs_of_ = key_weights_;
    }
    for (int64_t j = 0; j < extent; j += kLanes) {
      store(ranks_ + j, load(products[i] + j) + load_up_to(key_logs_ + origin + j, extent - j));
    }
    return ranks_;
  }

  void write_top_keys(int64_t i, const int32_t* top_keys, int64_t listed) const {
    int64_t* to_keys = static_cast<int64_t*>(wanted_.top_keys.data) + at(wanted_.top_keys, i);
    float* to_weights = floats_at(wanted_.top_weights, at(wanted_.top_weights, i));
    float last = kInfinity;  // rounding may order two weights otherwise than their ranks
    for (int64_t place = 0; place < listed; ++place) {
      const int64_t key = top_keys[place];
      last = smaller(last, products[i][key] * rows[i].gain * (key_weights_ ? key_weights_[origin + key] : 1));
      to_keys[place] = origin + key, to_weights[place] = last;
    }
    for (int64_t place = listed; place < wanted_.top_k; ++place) to_keys[place] = -1, to_weights[place] = 0;
  }

  void sum_groups() {
    const int32_t* labels = ints_at(wanted_.groups, batch);
    if (multiplies_groups_) return multiply_groups(labels);
    const float* weights = key_weights_ ? key_weights_ + origin : nullptr;
    for (int64_t i = 0, together = 0; i < count; i += together) {
      if (count - i <= kLanes / 4) {  // too few rows to fill a vector
        together = 1;
        sum_by_group(products[i], weights, labels + origin, extent, groups_, group_sums_);
        keep_masses(i, group_sums_, 1);
        continue;
      }
      together = smaller<int64_t>(kLanes, count - i);
      sum_rows_by_group({products[i], products.stride}, together, weights, labels + origin, extent, groups_, group_sums_);
      for (int64_t lane = 0; lane < together; ++lane) keep_masses(i + lane, group_sums_ + lane, kLanes);
    }
  }

  // A few groups are one more matrix product, with the keys' one-hot labels in place of values.
  void multiply_groups(const int32_t* labels) {
    if (labels != one_hot_labels_ || key_weights_ != one_hot_weights_) {
      std::memset(one_hot_, 0, p.keys * one_hot_stride_ * sizeof(float));
      for (int64_t j = 0; j < p.keys; ++j) {
        one_hot_[j * one_hot_stride_ + clamp_label(labels[j], groups_)] = key_weights_ ? key_weights_[j] : 1;
      }
      one_hot_labels_ = labels, one_hot_weights_ = key_weights_;
    }
    const Matrix one_hot{one_hot_ + origin * one_hot_stride_, one_hot_stride_};
    matmul(products.left(), one_hot.right(), masses_.target(), count, one_hot_stride_, extent, ahead);
    for (int64_t i = 0; i < count; ++i) keep_masses(i, masses_[i], 1);
  }

  // sums[g * step] is row i's sum of r over group g. Rows are pooled in double, since there may be thousands.
  template <typename Sum>
  ATTNKERN_INLINE void keep_masses(int64_t i, const Sum* sums, int64_t step) {
    float* masses = columns(i) + kMass;
    const float gain = rows[i].gain;
    for (int64_t g = 0; g < wanted_.num_groups; ++g) masses[g] = static_cast<float>(sums[g * step]) * gain;
    if (!wanted_.pooled.data) return;
    const int64_t group = clamp_label(ints_at(wanted_.row_groups, batch)[first + i], wanted_.pooled_rows);
    double* cells = pooled_ + group * groups_;
    if (!has_pooled_[group]) std::memset(cells, 0, groups_ * sizeof(double));
    has_pooled_[group] = true;
    const double sink_gain = sink_gains_[i];
    for (int64_t g = 0; g < groups_; ++g) cells[g] += sums[g * step] * sink_gain;
  }

  void write_pooled() const {
    for (int64_t group = 0; group < wanted_.pooled_rows; ++group) {
      float* out = floats_at(wanted_.pooled, offset(wanted_.pooled, batch, head, group));
      if (!has_pooled_[group]) {
        std::memset(out, 0, groups_ * sizeof(float));
        continue;
      }
      for (int64_t g = 0; g < groups_; ++g) out[g] = static_cast<float>(pooled_[group * groups_ + g]);
    }
  }

  // A head's panels are added up in double too.
  void sum_columns() {
    if (first == 0) std::memset(received_, 0, p.keys * sizeof(double));
    if (extent > 0) {
      const Matrix r{products.data, products.stride};
      matmul({sink_gains_, 0, 1}, r.right(), {column_sums_, 0}, 1, rows[0].span, count, ahead);
      for (int64_t j = 0; j < extent; ++j) received_[origin + j] += column_sums_[j];
    }
    if (first + count < p.rows) return;
    float* out = floats_at(wanted_.received_sums, offset(wanted_.received_sums, batch, head, 0));
    for (int64_t j = 0; j < p.keys; ++j) out[j] = static_cast<float>(received_[j]);
  }

  const Reading& wanted_;
  const int64_t groups_;  // of keys
  const bool multiplies_groups_;
  const int64_t one_hot_stride_;
  float* const one_hot_;  // [keys, groups]
  const Scratch masses_;
  double *const group_sums_, *const pooled_;
  bool* const has_pooled_;  // for each row of pooled_, whether this head has written to it
  float *const key_logs_, *const ranks_, *const sink_gains_, *const column_sums_;
  double* const received_;
  const float* key_weights_ = nullptr;  // this head's
  // What one_hot_ and key_logs_ were made from.
  const int32_t* one_hot_labels_ = nullptr;
  const float *one_hot_weights_ = nullptr, *logs_of_ = nullptr;
};

}  // namespace
}  // namespace attnkern

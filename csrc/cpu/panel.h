// A panel is a few dozen query rows of one head against all their keys. It stays in cache, and since it holds whole
// rows, the softmax needs no rescaling and the backward pass no saved statistics. This is what both passes share.
#pragma once

#include "counterfactual.h"
#include "derangement.h"
#include "groups.h"

namespace attnkern {
namespace {

// Null if there are none.
ATTNKERN_INLINE const float* key_weights_of(const Reading& reading, int64_t batch, int64_t head) {
  const View& x = reading.key_weights;
  return x.data ? floats_at(x, offset(x, batch, head, 0)) : nullptr;
}

// What turns a row's r into its weights once any sink has taken its share.
ATTNKERN_INLINE float gain_beside_sink(const Reading& reading, int64_t head, const Row& row) {
  if (!reading.sinks.data || row.sum == 0) return row.gain;
  return 1 / (row.sum + __builtin_expf(*floats_at(reading.sinks, offset(reading.sinks, 0, head, 0)) - row.base));
}

class Panel {
 protected:
  static constexpr int64_t kRowGroup = 8;  // rows that take a step together, so that their latencies overlap

  // A pass that reads the keys and values in its own way has no `operands`.
  Panel(const Problem& problem, Arena& arena, bool operands = true)
      : p(problem),
        packs(p.packs),
        in_pairs(kHasPairs && p.in_bf16 && packs),
        keys(p.key, operands ? p.keys : 0, p.width, packs, arena),
        values(p.value, operands ? p.keys : 0, p.value_width, packs, arena),
        rows(arena.take<Row>(p.panel_rows)),
        products(arena.matrix(p.panel_rows, p.keys)),
        score_scale(p.softcap > 0 ? p.softcap : p.scale),
        key_pairs_(p.key, in_pairs ? p.keys : 0, p.width, true, arena),
        query_pairs_(arena.matrix(in_pairs ? p.panel_rows : 0, (p.width + 1) / 2)),
        forbidder_(p, arena),
        group_rows_(p, arena),
        deranger_(p.permute_seeds ? p.outputs + (keeps_draws() ? smaller(band_rows(), p.rows) : 0) : 0, p.keys, arena),
        query_spare_(arena.matrix(p.panel_rows, p.width)),
        map_spare_(arena.take(p.keys)),
        unmoved_(arena.take(round_up(p.keys, kLanes))) {}

  // Moves to another panel, and takes the step `forbid`.
  void open(int64_t to_batch, int64_t to_head, int64_t first_row, int64_t end_row) {
    batch = to_batch, first = first_row, count = end_row - first_row;
    const KeyRange range = forbidder_.forbid(batch, to_head, first, count, rows);
    origin = range.origin, extent = range.extent;
    choose_head(to_head);
    on_scores = p.compose_heads[head] && !p.on_weights;
    on_weights = p.compose_heads[head] && p.on_weights;
    replaces = p.compose_heads[head] && p.op == Op::replace;
    if (p.compose_heads[head] && !p.key_groups.data) ahead.add(p.map, at_origin(p.map, 0), count, extent);
  }

  void choose_head(int64_t to_head) {
    head = to_head, key_head = head / (p.heads / p.key_heads);
    keys.choose(batch, key_head, origin);
    key_pairs_.choose(batch, key_head, origin);
    values.choose(batch, key_head, origin);
    ahead.clear();
  }

  // Ends the list of what to fetch ahead with the panel that most likely comes next. `multiplies` is how many matrix
  // products this panel takes. `by_row` is laid out as the output is, and `by_key` as the values are.
  void look_ahead(int64_t multiplies, bool scores, const View& by_row, const View& by_key) {
    int64_t b = batch, h = head, t = first;
    if (p.heads_inside) {
      const int64_t band_start = t - t % band_rows();
      if ((t += count) == smaller(band_start + band_rows(), p.rows) && ++h < p.heads) t = band_start;
      if (h == p.heads) h = 0;
      if (t == p.rows) t = 0, ++b;
    } else {
      if ((t += count) == p.rows) t = 0, ++h;
      if (h == p.heads) h = 0, ++b;
    }
    if (b < p.batch && packs) {
      const int64_t height = smaller(p.panel_rows, p.rows - t), group = p.heads / p.key_heads;
      const int64_t new_keys = t == 0 && h % group == 0 && origin == 0 ? extent : 0;
      if (scores) ahead.add(p.key, offset(p.key, b, h / group, 0), new_keys, p.width);
      if (scores) ahead.add(p.query, offset(p.query, b, h, t), height, p.width);
      ahead.add(by_row, offset(by_row, b, h, t), height, p.value_width);
      ahead.add(by_key, offset(by_key, b, h / group, 0), new_keys, p.value_width);
    }
    ahead.spread(multiplies * count * extent * p.width / (kTileRows * kTileColumns * kDepth));
  }

  // Whether all rows of the panel allow the same keys.
  bool rows_alike() const {
    for (int64_t i = 1; i < count; ++i) {
      const Row &a = rows[0], &b = rows[i];
      if (a.end != b.end || (a.shift != b.shift && (a.count < a.end || b.count < b.end))) return false;
    }
    return true;
  }

  Kind kind(int64_t output) const {
    return p.kind_heads[output * p.heads + head] ? static_cast<Kind>(p.kinds[output]) : Kind::plain;
  }

  int64_t at(const View& x, int64_t i) const { return offset(x, batch, head, first + i); }

  // For a tensor with a column for each key.
  int64_t at_origin(const View& x, int64_t i) const { return at(x, i) + origin * x.stride[3]; }

  Matrix value_rows() { return values.rows(extent); }

  Target rows_of(const View& x, const float* gains = nullptr, int64_t gain_stride = 0) const {
    return {floats_at(x, at(x, 0)), x.stride[2], gains, gain_stride};
  }

  void clear_row(const View& x, int64_t i, int64_t from_column, int64_t end_column) const {
    std::memset(floats_at(x, at(x, i)) + from_column, 0, (end_column - from_column) * sizeof(float));
  }

  const float* map(int64_t i) {
    if (p.key_groups.data) return group_rows_.row(batch, head, first + i, {origin, extent});
    return read_row(p.map, at_origin(p.map, i), rows[i].end, map_spare_);
  }

  // Fills `products` with what `score_scale` turns into the scores, and returns the queries.
  Matrix multiply_keys() {
    const Matrix queries = read_rows(p.query, at(p.query, 0), count, p.width, query_spare_, packs);
    if (kHasPairs && in_pairs) {
      for (int64_t i = 0; i < count; ++i) copy_pairs(p.query, at(p.query, i), p.width, query_pairs_[i]);
      key_pairs_.products({query_pairs_.data, query_pairs_.stride}, count, extent, products, ahead);
    } else {
      keys.products(queries, count, extent, products, ahead);
    }
    cap_products();
    return queries;
  }

  void cap_products() {
    for (int64_t i = 0; p.softcap > 0 && i < count; ++i) softcap(rows[i], p.scale / p.softcap, products[i]);
  }

  // Takes rows [begin, end) from `products` to r, whose row 0 is row `begin`.
  void softmax_rows(int64_t begin, int64_t end, bool split, Scratch r) {
    if (replaces && on_weights) return;  // a gain of 0 stays in each row, and nothing reads r
    split ? softmax_rows<true>(begin, end, r) : softmax_rows<false>(begin, end, r);
  }

  // The first half of that, which leaves the scores in r.
  template <bool Split>
  void score_rows(int64_t begin, int64_t end, Scratch r) {
    for (int64_t i = begin; i < end; ++i) {
      score<Split>(rows[i], products[i], score_scale, p.op, on_scores ? map(i) : nullptr, r[i - begin]);
    }
  }

  const int32_t* source(int64_t output, int64_t i) {
    const bool ends_alike = count > 1 && rows[0].end == rows[count - 1].end;
    const int64_t slot = keeps_draws() && !ends_alike ? p.outputs + (first + i) % band_rows() : output;
    return deranger_.source(slot, p.permute_seeds[output * p.batch + batch], rows[i], forbidder_.version(rows[i]));
  }

  // The weights of row i that meet the values: the steps `compose` or `counterfactual`, and `dropout`.
  void weigh(int64_t output, int64_t i, const float* r, float* weights) {
    const Row& row = rows[i];
    const Kind chosen = kind(output);
    if (chosen == Kind::random_permute) {
      spell_out(row, blend(chosen, row), r, unmoved_);
      const int32_t* from = source(output, i);
      _Pragma("GCC unroll 4")
      for (int64_t j = 0, end = row.end; j < end; ++j) weights[j] = unmoved_[from[j]];
      for (int64_t j = row.end; j < row.span; ++j) weights[j] = 0;
    } else if (!(on_weights && replaces)) {
      spell_out(row, blend(chosen, row), r, weights);
    }
    if (on_weights) compose_weights(row, p.op, map(i), weights);
    drop(i, weights);
  }

  void drop(int64_t i, float* x) const {
    if (!p.dropout_seeds) return;
    const uint32_t of_head = absorb(absorb_seed(p.dropout_seeds[batch]), static_cast<uint32_t>(head));
    dropout(rows[i], origin, absorb(of_head, static_cast<uint32_t>(first + i)), p.dropout_threshold, p.dropout_gain, x);
  }

  const Problem& p;
  const bool packs, in_pairs;
  Operand<> keys, values;
  Row* const rows;
  const Scratch products;
  const float score_scale;
  Lookahead ahead;

  int64_t batch = 0, head = 0, key_head = 0, first = 0, count = 0;
  int64_t origin = 0, extent = 0;              // the panel's rows see only the `extent` keys from `origin` on
  bool on_scores = false, on_weights = false;  // where this head composes the map
  bool replaces = false;                       // so that q·k does not matter

 private:
  int64_t band_rows() const { return p.band * p.panel_rows; }

  // Whether each row keeps its derangement for the heads that follow.
  bool keeps_draws() const { return p.heads_inside && !p.heads_alike; }

  template <bool Split>
  void softmax_rows(int64_t begin, int64_t end, Scratch r) {
    score_rows<Split>(begin, end, r);
    const bool reads_map = (on_scores || on_weights) && holds_float_rows(p.map) && !p.key_groups.data;
    for (int64_t i = begin; i < end; ++i) {
      const bool fetches = reads_map && first + i + kRowGroup < p.rows;
      const float* soon = fetches ? floats_at(p.map, at_origin(p.map, i + kRowGroup)) : r[i - begin];
      softmax<Split>(rows[i], r[i - begin], soon, [](int64_t, Floats, Floats) {});
    }
  }

  Operand<kHasPairs> key_pairs_;
  const Scratch query_pairs_;
  Forbidder forbidder_;
  GroupRows group_rows_;
  Deranger deranger_;
  const Scratch query_spare_;
  float *const map_spare_, *const unmoved_;
};

}  // namespace
}  // namespace attnkern

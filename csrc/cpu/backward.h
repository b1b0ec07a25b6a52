// The backward pass. It recomputes each panel, then takes the forward steps in reverse.
#pragma once

#include "panel.h"
#include "sums.h"

namespace attnkern {
namespace {

class Backward : Panel {
 public:
  Backward(const Problem& problem, const Gradients& gradients, Arena& arena)
      : Panel(problem, arena),
        g_(gradients),
        values_only_(!g_.query.data && !g_.key.data && !g_.mask.data && !g_.bias.data && !g_.map.data),
        score_grads_(arena.matrix(p.panel_rows, p.keys)),
        more_grads_(arena.matrix(p.outputs > 1 ? p.panel_rows : 0, p.keys)),
        weights_(arena.matrix(p.outputs > 1 ? p.panel_rows : 0, p.keys)),
        r_(arena.matrix(kRowGroup, p.keys)),
        logs_(arena.matrix(g_.reading && g_.reading->entropy ? kRowGroup : 0, p.keys)),
        spare_(arena.matrix(2, p.keys)),
        output_spare_(arena.matrix(p.panel_rows, p.value_width)),
        output_row_(arena.take(p.value_width)),
        eaches_(arena.take(p.panel_rows)),
        key_sums_(g_.key, p.keys, p.width, p.scale, p.rows == p.panel_rows, arena),
        value_sums_(g_.value, p.keys, p.value_width, 1, p.rows == p.panel_rows || shares_weights(), arena),
        mask_(g_.mask, p.keys, arena),
        bias_(g_.bias, p.keys, arena),
        map_(p.key_groups.data ? no_gradient_ : g_.map, p.keys, arena),
        key_weights_(g_.reading ? g_.reading->key_weight_grads : no_gradient_, p.keys, arena),
        table_(p, g_.map, arena) {}

  void run(const Share& share) {
    if (shares_weights()) return run_shared(share);
    const int64_t group = p.heads / p.key_heads, written = share.is_first ? 0 : p.keys;
    for (int64_t to_key_head = share.first_key_head; to_key_head < share.end_key_head; ++to_key_head) {
      key_sums_.open(share.batch, to_key_head, written);
      value_sums_.open(share.batch, to_key_head, written);
      for (int64_t h = to_key_head * group; h < (to_key_head + 1) * group; ++h) {
        for (int64_t t = share.first_row; t < share.end_row; t += p.panel_rows) {
          open(share.batch, h, t, smaller(t + p.panel_rows, share.end_row));
          if (extent > 0 && run_panel()) continue;
          for (int64_t i = 0; g_.query.data && i < count; ++i) clear_row(g_.query, i, 0, p.width);
        }
      }
      key_sums_.close();
      value_sums_.close();
    }
  }

 private:
  bool shares_weights() const { return p.heads_alike && values_only_; }

  // The first head leaves a panel's weights in `products`, and the others take them from there.
  void run_shared(const Share& share) {
    const int64_t group = p.heads / p.key_heads, first_head = share.first_key_head * group;
    int64_t written = share.is_first ? 0 : p.keys;
    for (int64_t t = share.first_row; t < share.end_row; t += p.panel_rows) {
      open(share.batch, first_head, t, smaller(t + p.panel_rows, share.end_row));
      for (int64_t h = first_head; extent > 0 && h < share.end_key_head * group; ++h) {
        if (h % group == 0) value_sums_.open(batch, h / group, written);
        h == first_head ? void(run_panel()) : repeat(h);
      }
      written = larger(written, origin + extent);
    }
    for (int64_t to_key_head = share.first_key_head; to_key_head < share.end_key_head; ++to_key_head) {
      value_sums_.open(share.batch, to_key_head, written);
      value_sums_.close();
    }
  }

  void repeat(int64_t to_head) {
    choose_head(to_head);
    fetch_ahead(false);
    value_sums_.add(products, read_output_grads(0), count, origin, extent, ahead);
  }

  void fetch_ahead(bool scores) {
    if (first == 0 && !values_only_) {
      ahead.add(g_.value, offset(g_.value, batch, key_head, 0), p.keys, p.value_width);
      ahead.add(g_.key, offset(g_.key, batch, key_head, 0), p.keys, p.width);
    }
    ahead.add(g_.query, at(g_.query, 0), count, p.width);
    look_ahead(scores && !values_only_ ? 5 : 1, scores, g_.outputs[0], values_only_ ? g_.value : p.value);
  }

  // Outputs of one kind have the same weights, as all do on a head that no kind selects. The last stands for them all.
  bool are_twins(int64_t a, int64_t b) const {
    return kind(a) == kind(b) && kind(a) != Kind::random_permute && p.value.data;
  }

  bool has_later_twin(int64_t output) const {
    for (int64_t later = output + 1; later < p.outputs; ++later) {
      if (are_twins(output, later)) return true;
    }
    return false;
  }

  // Summed over the output and its earlier twins.
  Matrix read_output_grads(int64_t output) {
    Matrix sums = read_rows(g_.outputs[output], at(g_.outputs[output], 0), count, p.value_width, output_spare_, packs);
    for (int64_t twin = 0; twin < output; ++twin) {
      if (!are_twins(twin, output)) continue;
      for (int64_t i = 0; i < count; ++i) {
        const View& given = g_.outputs[twin];
        const float *sum = sums[i], *more = read_row(given, at(given, i), p.value_width, output_row_);
        fill_row(output_spare_[i], p.value_width, [=](auto read) { return read(sum) + read(more); });
      }
      sums = {output_spare_.data, output_spare_.stride};
    }
    return sums;
  }

  // Returns whether it has written the queries' gradient.
  bool run_panel() {
    unsigned all = 0;
    for (int64_t output = 0; output < p.outputs; ++output) all |= p.needs_of(kind(output));
    const bool scores = (all & kScores) && !replaces;
    fetch_ahead(scores);
    const Matrix queries = scores ? multiply_keys() : Matrix{};

    bool has_score_grads = false;
    for (int64_t output = 0; output < p.outputs; ++output) {
      if (kind(output) == Kind::zero_out || has_later_twin(output)) continue;
      has_score_grads |= run_output(output, has_score_grads);
    }
    mask_.end_panel(at_origin(g_.mask, 0), extent);
    bias_.end_panel(at_origin(g_.bias, 0), extent);
    map_.end_panel(at_origin(g_.map, 0), extent);
    if (g_.reading) key_weights_.end_panel(at_origin(g_.reading->key_weight_grads, 0), extent);
    table_.end_panel(batch, head, {origin, extent});

    if (!has_score_grads || replaces) return false;
    key_sums_.add(score_grads_, queries, count, origin, extent, ahead);
    if (!g_.query.data) return false;
    matmul(score_grads_.left(), keys.rows(extent).right(), rows_of(g_.query, &p.scale), count, p.width, extent, ahead);
    return true;
  }

  // Sets score_grads_, or adds to it, and returns whether it did. The outputs then share two matrix products.
  bool run_output(int64_t output, bool adds) {
    const unsigned need = p.needs_of(kind(output));
    const bool to_inputs = !replaces && (g_.query.data || g_.key.data || g_.mask.data || g_.bias.data);
    const bool to_reading = g_.reading && (g_.reading->sink_grads.data || g_.reading->key_weight_grads.data);
    const bool to_scores = (need & kScoreGradient) && (to_inputs || g_.map.data || to_reading);
    // A lone output works in place, which spares the cache two panels.
    const Scratch grads = adds ? more_grads_ : score_grads_, weights = output + 1 == p.outputs ? products : weights_;

    // Weights that are no multiple of r reach the values with no product of full size: see Blend.
    const bool spreads = need & kValueSum;
    const bool blends = !p.dropout_seeds && (spreads ? rows_alike() : !(need & kScoreGradient));

    const View& given = g_.outputs[output];
    Matrix output_grads{};
    if (p.value.data) {
      output_grads = read_output_grads(output);
      if (to_scores) values.products(output_grads, count, extent, grads, ahead);
    } else if (to_scores) {
      for (int64_t i = 0; i < count; ++i) {
        given.data ? copy_row(given, at_origin(given, i), extent, grads[i])
                   : void(std::memset(grads[i], 0, extent * sizeof(float)));  // a reading pass with no output
      }
    }

    for (int64_t begin = 0; begin < count; begin += kRowGroup) {
      const int64_t end = smaller(begin + kRowGroup, count);
      if (g_.reading && g_.reading->entropy) {
        softmax_rows_with_logs(begin, end);
      } else if (need & kScores) {
        softmax_rows(begin, end, need & kTop, r_);
      }
      for (int64_t i = begin; i < end; ++i) {
        if (to_scores) reverse_row(output, i, r_[i - begin], grads[i]);
        if (to_scores && adds) write_row(grads[i], rows[i].span, score_grads_[i], 1, true);
        if (!g_.value.data) continue;
        if (blends) {
          const Blend b = blend(kind(output), rows[i]);
          if (b.at >= 0) value_sums_.add(origin + b.at, output_grads[i], b.one);
          eaches_[i] = b.each;
        } else {
          weigh(output, i, r_[i - begin], weights[i]);
        }
      }
    }
    if (!blends) value_sums_.add(weights, output_grads, count, origin, extent, ahead);
    if (blends && spreads && g_.value.data) spread(output_grads);
    return to_scores;
  }

  // Also leaves ln r in logs_.
  void softmax_rows_with_logs(int64_t begin, int64_t end) {
    score_rows<false>(begin, end, r_);
    for (int64_t i = begin; i < end; ++i) {
      float *r = r_[i - begin], *logs = logs_[i % kRowGroup];
      softmax<false>(rows[i], r, r, [=](int64_t j, Floats x, Floats) ATTNKERN_LAMBDA { store(logs + j, floored(x)); });
    }
  }

  // Adds to `grad`, of the softmax's weights, what the row's statistics pass back to them. What would be the same for
  // every key is left out, as the softmax takes it away. Returns the gradient of the log-sum-exp.
  float add_statistics(const Reading& reading, int64_t i, const float* r, float* grad) {
    const Row& row = rows[i];
    const float* given = floats_at(reading.row_grads, at(reading.row_grads, i));
    const auto add_at = [&](int64_t key, float x) {
      if (key >= origin && key < origin + row.end) grad[key - origin] += x;
    };
    if (reading.entropy) write_row(logs_[i % kRowGroup], row.span, grad, -given[kEntropy], true);
    if (reading.top) add_at(static_cast<const int64_t*>(reading.top_key.data)[at(reading.top_key, i)], given[kTopWeight]);
    if (reading.at.data) add_at(ints_at(reading.at, batch)[first + i], given[kWeightAt]);
    if (reading.num_groups > 0) add_groups(reading, i, given + kMass, reading.num_groups, 1, r, grad);
    const float lse_grad = given[kRowSum] * floats_at(reading.rows, at(reading.rows, i))[kRowSum];
    if (!reading.pooled_grads.data) return lse_grad;

    const int64_t group = clamp_label(ints_at(reading.row_groups, batch)[first + i], reading.pooled_rows);
    const float* cells = floats_at(reading.pooled_grads, offset(reading.pooled_grads, batch, head, group));
    const float share = reading.sinks.data ? row.sum * gain_beside_sink(reading, head, row) : 1;
    const float through_share = (1 - share) * add_groups(reading, i, cells, reading.pooled_columns, share, r, grad);
    if (reading.sink_grads.data) *floats_at(reading.sink_grads, at(reading.sink_grads, i)) = -through_share;
    return lse_grad + through_share;
  }

  // `gain` times by_group[g] is the gradient of row i's mass on group g. Passes it to the weights and to any key
  // weights, and returns the sum of each mass times its gradient.
  float add_groups(const Reading& reading, int64_t i, const float* by_group, int64_t groups, float gain, const float* r,
                   float* grad) {
    const Row& row = rows[i];
    const float *key_weights = key_weights_of(reading, batch, head), row_gain = row.gain;
    float* by_key = spare_[0];
    spread_by_group(by_group, groups, ints_at(reading.groups, batch) + origin, row.end, by_key);
    Floats sum{};
    for_keys(row, [&](int64_t j, auto keys) ATTNKERN_LAMBDA {
      const Floats given = keys.read(by_key + j) * gain, weight = load(r + j) * row_gain;
      const Floats to_weight = key_weights ? given * keys.read(key_weights + origin + j) : given;
      store(grad + j, load(grad + j) + to_weight);
      store(by_key + j, weight * given);
      sum += weight * to_weight;
    });
    key_weights_.add(at_origin(reading.key_weight_grads, i), by_key, row.span, extent);
    return total(sum)[0];
  }

  // Every allowed key gets the same sum of the rows' gradients.
  void spread(Matrix output_grads) {
    matmul({eaches_, 0, 1}, output_grads.right(), {output_row_, 0}, 1, p.value_width, count, ahead);
    spell_out(rows[0], {0, 1}, nullptr, spare_[0]);
    value_sums_.add(spare_, {output_row_, 0}, 1, origin, extent, ahead);
  }

  // Takes `grad` from the weights that met the values back to the scores.
  void reverse_row(int64_t output, int64_t i, const float* r, float* grad) {
    const Row& row = rows[i];
    float* map_grad = spare_[1];
    const float *product = products[i], scale = score_scale, gain = row.gain;
    const Kind chosen = kind(output);

    for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA { store(grad + j, keys.only(load(grad + j))); });
    drop(i, grad);
    if (on_weights) {
      const auto weight = [=](int64_t j, auto) ATTNKERN_LAMBDA { return load(r + j) * gain; };
      compose_backward(row, p.op, weight, map(i), grad, map_grad);
    }
    const int32_t* from = chosen == Kind::random_permute ? source(output, i) : nullptr;
    const float lse_grad = g_.reading ? add_statistics(*g_.reading, i, r, grad) : 0;
    counterfactual_backward(chosen, row, r, from, spare_[0], grad, lse_grad);
    if (on_scores) {
      const auto score = [=](int64_t j, auto keys) ATTNKERN_LAMBDA { return keys.shifted(load(product + j) * scale); };
      compose_backward(row, p.op, score, map(i), grad, map_grad);
    }
    if (on_scores || on_weights) {
      map_.add(at_origin(g_.map, i), map_grad, row.span, extent);
      table_.add(batch, head, first + i, map_grad, {origin, extent});
    }
    mask_.add(at_origin(g_.mask, i), grad, row.span, extent);
    bias_.add(at_origin(g_.bias, i), grad, row.span, extent);
    if (p.softcap > 0 && !replaces) softcap_backward(row, product, grad);
  }

  const Gradients& g_;
  const bool values_only_;
  const Scratch score_grads_, more_grads_, weights_, r_, logs_, spare_, output_spare_;
  float *const output_row_, *const eaches_;
  Accumulator key_sums_, value_sums_;
  const View no_gradient_{};
  TermGradient mask_, bias_, map_, key_weights_;
  TableGradient table_;
};

}  // namespace
}  // namespace attnkern

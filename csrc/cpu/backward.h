// The backward pass. It recomputes each panel, then takes the forward steps in reverse.
#pragma once

#include "panel.h"

namespace attnkern {
namespace {

// Adds rows of a score-shaped gradient into a tensor that may broadcast over any axis.
class Sink {
 public:
  Sink(const View& to, int64_t keys, Arena& arena) : to_(to), pending_(arena.take(round_up(keys, kLanes))) {}

  void add(int64_t offset, const float* row, int64_t span, int64_t extent) {
    if (!to_.data) return;
    if (to_.stride[2] != 0) return write(offset, row, extent);
    // All rows go to one place. Summing a panel first keeps the rounding error of a long sum small.
    write_row(row, span, pending_, 1, has_pending_);
    has_pending_ = true;
  }

  void end_panel(int64_t offset, int64_t extent) {
    if (has_pending_) write(offset, pending_, extent);
    has_pending_ = false;
  }

 private:
  void write(int64_t offset, const float* row, int64_t extent) const {
    if (to_.stride[3] != 0) return write_row(row, extent, floats_at(to_, offset), 1, true);
    Floats sum{};
    for (int64_t j = 0; j < extent; j += kLanes) sum += load(row + j);
    *floats_at(to_, offset) += total(sum)[0];
  }

  const View& to_;
  float* const pending_;
  bool has_pending_ = false;
};

// The gradient of one head's keys or values, summed over panels.
class Accumulator {
 public:
  Accumulator(const View& to, int64_t length, int64_t width, Arena& arena)
      : to_(to), length_(length), width_(width), sums_(arena.matrix(to.data ? length : 0, width)) {}

  // Adds panelᵀ · right.
  void add(Scratch panel, Matrix right, int64_t count, int64_t extent, Lookahead& ahead) {
    if (!to_.data) return;
    const int64_t old = smaller(filled_, extent);
    for (int64_t j = 0; j < extent;) {  // in blocks whose part of the panel stays in L1
      const int64_t end = smaller(j + 16 * kTileRows, j < old ? old : extent);
      const Left transposed{panel.data + j, 1, panel.stride};
      matmul(transposed, right.right(), {sums_[j], sums_.stride}, end - j, width_, count, ahead, j < old);
      j = end;
    }
    filled_ = larger(filled_, extent);
  }

  // Adds gain * row to one key's sum.
  void add(int64_t key, const float* row, float gain) {
    for (; filled_ <= key; ++filled_) std::memset(sums_[filled_], 0, sums_.stride * sizeof(float));
    write_row(row, width_, sums_[key], gain, true);
  }

  // Writes the sums out, or adds them, and starts afresh.
  void finish(int64_t batch, int64_t key_head, float gain, bool is_first) {
    for (int64_t j = 0; to_.data && j < length_; ++j) {
      float* out = floats_at(to_, offset(to_, batch, key_head, j));
      if (j < filled_) {
        write_row(sums_[j], width_, out, gain, !is_first);
      } else if (is_first) {
        std::memset(out, 0, width_ * sizeof(float));
      }
    }
    filled_ = 0;
  }

 private:
  const View& to_;
  const int64_t length_, width_;
  const Scratch sums_;
  int64_t filled_ = 0;
};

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
        spare_(arena.matrix(2, p.keys)),
        output_spare_(arena.matrix(p.panel_rows, p.value_width)),
        query_sums_(arena.matrix(p.panel_rows, p.width)),
        key_sums_(g_.key, p.keys, p.width, arena),
        value_sums_(g_.value, p.keys, p.value_width, arena),
        mask_(g_.mask, p.keys, arena),
        bias_(g_.bias, p.keys, arena),
        map_(g_.map, p.keys, arena) {}

  void run(const Share& share) {
    const int64_t group = p.heads / p.key_heads;
    for (int64_t h = share.first_key_head * group; h < share.end_key_head * group; ++h) {
      for (int64_t t = share.first_row; t < share.end_row; t += p.panel_rows) {
        if (p.heads_alike && values_only_ && extent > 0 && t == first) {
          repeat(h);
          continue;
        }
        open(share.batch, h, t, smaller(t + p.panel_rows, share.end_row));
        const bool has_query_gradient = extent > 0 && run_panel();
        for (int64_t i = 0; g_.query.data && i < count; ++i) {
          float* out = floats_at(g_.query, at(g_.query, i));
          has_query_gradient ? write_row(query_sums_[i], p.width, out, p.scale)
                             : void(std::memset(out, 0, p.width * sizeof(float)));
        }
      }
      if ((h + 1) % group > 0) continue;
      key_sums_.finish(batch, key_head, p.scale, share.is_first);
      value_sums_.finish(batch, key_head, 1, share.is_first);
    }
  }

 private:
  // The same rows of another head, whose weights are still in `products`.
  void repeat(int64_t to_head) {
    choose_head(to_head);
    fetch_ahead(false);
    value_sums_.add(products, read_output_grads(0), count, extent, ahead);
  }

  void fetch_ahead(bool scores) {
    ahead.add(g_.query, at(g_.query, 0), count, p.width);
    if (first + count == p.rows) {
      ahead.add(g_.key, offset(g_.key, batch, key_head, 0), p.keys, p.width);
      ahead.add(g_.value, offset(g_.value, batch, key_head, 0), p.keys, p.value_width);
    }
    look_ahead(scores && !values_only_ ? 5 : 1, scores, !values_only_, g_.outputs[0]);
  }

  Matrix read_output_grads(int64_t output) {
    return read_rows(g_.outputs[output], at(g_.outputs[output], 0), count, p.value_width, output_spare_, packs);
  }

  // Returns whether it has filled query_sums_.
  bool run_panel() {
    unsigned all = 0;
    for (int64_t output = 0; output < p.outputs; ++output) all |= needs(kind(output));
    const bool scores = (all & kScores) && !replaces;
    fetch_ahead(scores);
    const Matrix queries = scores ? multiply_keys() : Matrix{};

    bool has_score_grads = false;
    for (int64_t output = 0; output < p.outputs; ++output) {
      if (kind(output) != Kind::zero_out) has_score_grads |= run_output(output, has_score_grads);
    }
    mask_.end_panel(at(g_.mask, 0), extent);
    bias_.end_panel(at(g_.bias, 0), extent);
    map_.end_panel(at(g_.map, 0), extent);

    if (!has_score_grads || replaces) return false;
    key_sums_.add(score_grads_, queries, count, extent, ahead);
    if (g_.query.data) matmul(score_grads_.left(), keys.rows(extent).right(), query_sums_, count, p.width, extent, ahead);
    return true;
  }

  // Sets score_grads_, or adds to it, and returns whether it did. The outputs then share two matrix products.
  bool run_output(int64_t output, bool adds) {
    const unsigned need = needs(kind(output));
    const bool to_inputs = !replaces && (g_.query.data || g_.key.data || g_.mask.data || g_.bias.data);
    const bool to_scores = (need & kScoreGradient) && (to_inputs || g_.map.data);
    // A lone output works in place, which spares the cache two panels.
    const Scratch grads = adds ? more_grads_ : score_grads_, weights = output + 1 == p.outputs ? products : weights_;

    // A row with one weight sends its gradient to one value, which takes no matrix product.
    const bool one_hot = (kind(output) == Kind::only_max || kind(output) == Kind::last_state) && !p.dropout_seeds;

    const View& given = g_.outputs[output];
    Matrix output_grads{};
    if (p.value.data) {
      output_grads = read_output_grads(output);
      if (to_scores) values.products(output_grads, count, extent, grads, ahead);
    } else if (to_scores) {
      for (int64_t i = 0; i < count; ++i) copy_row(given, at(given, i), extent, grads[i]);
    }

    for (int64_t begin = 0; begin < count; begin += kRowGroup) {
      const int64_t end = smaller(begin + kRowGroup, count);
      if (need & kScores) softmax_rows(begin, end, need & kTop, r_);
      for (int64_t i = begin; i < end; ++i) {
        if (to_scores) reverse_row(output, i, r_[i - begin], grads[i]);
        if (to_scores && adds) write_row(grads[i], rows[i].span, score_grads_[i], 1, true);
        if (!g_.value.data) continue;
        if (!one_hot) {
          weigh(output, i, r_[i - begin], weights[i]);
        } else if (const Blend b = blend(kind(output), rows[i]); b.at >= 0) {
          value_sums_.add(b.at, output_grads[i], b.one);
        }
      }
    }
    if (!one_hot) value_sums_.add(weights, output_grads, count, extent, ahead);
    return to_scores;
  }

  // Takes `grad` from the weights that met the values back to the scores.
  void reverse_row(int64_t output, int64_t i, const float* r, float* grad) {
    const Row& row = rows[i];
    float* map_grad = spare_[1];
    const float *product = products[i], scale = p.scale, gain = row.gain;
    const Kind chosen = kind(output);

    for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA { store(grad + j, keys.only(load(grad + j))); });
    drop(i, grad);
    if (on_weights) {
      const auto weight = [=](int64_t j, auto) ATTNKERN_LAMBDA { return load(r + j) * gain; };
      compose_backward(row, p.op, weight, map(i), grad, map_grad);
    }
    const int32_t* from = chosen == Kind::random_permute ? source(output, i) : nullptr;
    counterfactual_backward(chosen, row, r, from, spare_[0], grad);
    if (on_scores) {
      const auto score = [=](int64_t j, auto keys) ATTNKERN_LAMBDA { return keys.shifted(load(product + j) * scale); };
      compose_backward(row, p.op, score, map(i), grad, map_grad);
    }
    if (on_scores || on_weights) map_.add(at(g_.map, i), map_grad, row.span, extent);
    mask_.add(at(g_.mask, i), grad, row.span, extent);
    bias_.add(at(g_.bias, i), grad, row.span, extent);
  }

  const Gradients& g_;
  const bool values_only_;
  const Scratch score_grads_, more_grads_, weights_, r_, spare_, output_spare_, query_sums_;
  Accumulator key_sums_, value_sums_;
  Sink mask_, bias_, map_;
};

}  // namespace
}  // namespace attnkern

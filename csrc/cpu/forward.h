// The forward pass, a panel at a time.
#pragma once

#include "read.h"

namespace attnkern {
namespace {

class Forward : Reader {
 public:
  Forward(const Problem& problem, const Reading& reading, Arena& arena)
      : Reader(problem, reading, arena),
        weights_(arena.matrix(p.panel_rows, p.keys)),
        mixed_(arena.matrix(p.panel_rows, p.value_width)),
        rest_outputs_(arena.matrix(p.panel_rows, p.value_width)),
        value_sums_(arena.matrix(p.panel_rows, p.value_width)),
        moved_values_(arena.matrix(p.permute_seeds ? p.keys : 0, p.value_width)),
        gains_(arena.take(p.panel_rows)),
        weight_pairs_(arena.matrix(in_pairs ? p.panel_rows : 0, (p.keys + 1) / 2)),
        value_pairs_(p.value, in_pairs ? p.keys : 0, p.value_width, arena) {}

  void run(const View* outputs, int64_t to_batch, int64_t to_head, int64_t first_row, int64_t end_row) {
    if (p.heads_alike && extent > 0 && to_batch == batch && first_row == first) return repeat(outputs[0], to_head);
    open(to_batch, to_head, first_row, end_row);
    if (extent == 0) {
      if (reads) read_softmax();
      for (int64_t output = 0; output < p.outputs && outputs[output].data; ++output) clear(outputs[output], 0);
      return;
    }
    alike_ = rows_alike();
    unsigned all = 0, blended = 0;
    for (int64_t output = 0; output < p.outputs; ++output) {
      all |= p.needs_of(kind(output));
      if (!needs_weights(output)) blended |= p.needs_of(kind(output));
      ahead.add(outputs[output], at(outputs[output], 0), count, p.value_width);
    }
    const bool scores = (all & kScores) && !replaces;
    look_ahead(scores ? 2 : 1, scores, p.heads_alike ? outputs[0] : View{}, p.value);
    if (scores) multiply_keys();
    if (reads) {
      read_softmax();
      if (!p.value.data) return;
    } else if (all & kScores) {
      for (int64_t i = 0; i < count; i += kRowGroup) {
        softmax_rows(i, smaller(i + kRowGroup, count), all & kTop, {products[i], products.stride});
      }
    }
    if (composes_with_r()) {
      for (int64_t i = 0; i < count; ++i) compose_r(rows[i], p.op, map(i), products[i]);
      return write_alone(nullptr, outputs[0]);
    }
    if (p.outputs == 1 && (blended & kSoftmaxOutput)) return write_alone(nullptr, outputs[0]);
    if (blended & kSoftmaxOutput) mix_r(rest_outputs_.target());
    const Scratch sums = blended & kValueSum ? sum_values() : value_sums_;
    for (int64_t output = 0; output < p.outputs; ++output) {
      if (needs_weights(output)) {
        write_weighted(output, outputs[output]);
      } else if (kind(output) == Kind::random_permute) {
        const Matrix moved = move_values(output);
        if (p.outputs == 1) return write_alone(&moved, outputs[0]);
        mix(products, count, moved, mixed_.target());
        write_blend(Kind::plain, moved, mixed_, sums, outputs[output]);
      } else {
        write_blend(kind(output), value_rows(), rest_outputs_, sums, outputs[output]);
      }
    }
  }

 private:
  // The same rows of another head, whose weights are still in `products`.
  void repeat(const View& to, int64_t to_head) {
    choose_head(to_head);
    look_ahead(1, false, to, p.value);
    on_weights ? mix(products, count, value_rows(), rows_of(to)) : write_alone(nullptr, to);
  }

  // Then a row that the map leaves as it is takes the very steps of plain attention, and keeps its bits.
  bool composes_with_r() const {
    return on_weights && (p.op == Op::add || p.op == Op::multiply) && p.outputs == 1 && p.value.data && !p.dropout_seeds;
  }

  // Whether an output is more than a blend of what the kinds share.
  bool needs_weights(int64_t output) const {
    return !p.value.data || p.dropout_seeds || on_weights || (kind(output) == Kind::random_permute && !(alike_ && packs));
  }

  void mix(Scratch weights, int64_t weight_rows, Matrix value, Target to) {
    matmul(weights.left(), value.right(), to, weight_rows, p.value_width, extent, ahead);
  }

  // r times the values. In bfloat16 r is rounded to that first, as the weights are in any bfloat16 attention.
  void mix_r(Target to) {
    if (!kHasPairs || !in_pairs) return mix(products, count, value_rows(), to);
    for (int64_t i = 0; i < count; ++i) round_to_pairs(products[i], extent, weight_pairs_[i]);
    const Matrix value = value_pairs_.rows(batch, key_head, origin, extent);
    matmul<kHasPairs>(weight_pairs_.left(), value.right(), to, count, p.value_width, (extent + 1) / 2, ahead);
  }

  // Where all rows share one derangement, moving the values one way is cheaper than moving the weights the other.
  Matrix move_values(int64_t output) {
    const Matrix value = value_rows();
    const int32_t* from = source(output, 0);
    for (int64_t j = 0; j < extent; ++j) write_row(value[j], p.value_width, moved_values_[from[j]]);
    return {moved_values_.data, moved_values_.stride};
  }

  // Each row's sum over its allowed values. Under a padding mask one row serves for all.
  Scratch sum_values() {
    const int64_t distinct = alike_ ? 1 : count;
    for (int64_t i = 0; i < distinct; ++i) spell_out(rows[i], {0, 1}, nullptr, weights_[i]);
    mix(weights_, distinct, value_rows(), value_sums_.target());
    return {value_sums_.data, alike_ ? 0 : value_sums_.stride};
  }

  // A lone output whose weights are a multiple of r goes straight from the registers to its place.
  void write_alone(const Matrix* moved_values, const View& to) {
    const Kind chosen = kind(0);
    for (int64_t i = 0; i < count; ++i) gains_[i] = blend(chosen, rows[i]).rest;
    const Target target = rows_of(to, gains_, 1);
    moved_values ? mix(products, count, *moved_values, target) : mix_r(target);
    for (int64_t i = 0; i < count; ++i) {
      if (gains_[i] == 0) clear_row(to, i, 0, p.value_width);  // even if a value is not finite
    }
  }

  void write_blend(Kind chosen, Matrix value, Scratch rest_outputs, Scratch sums, const View& to) {
    const int64_t width = p.value_width;
    for (int64_t i = 0; i < count; ++i) {
      const Blend b = blend(chosen, rows[i]);
      const float* shared = b.rest != 0 ? rest_outputs[i] : b.each != 0 ? sums[i] : nullptr;
      const float* one = b.at >= 0 ? value[b.at] : nullptr;
      const float gain = b.rest + b.each;
      float* out = floats_at(to, at(to, i));
      if (shared && one) {
        fill_row(out, width, [=](auto read) { return read(shared) * gain + read(one) * b.one; });
      } else if (shared || one) {
        write_row(shared ? shared : one, width, out, shared ? gain : b.one);
      } else {
        fill_row(out, width, [](auto) { return Floats{}; });
      }
    }
  }

  void write_weighted(int64_t output, const View& to) {
    // The last output may overwrite r, which spares the cache a second panel.
    const Scratch weights = output + 1 == p.outputs ? products : weights_;
    for (int64_t i = 0; i < count; ++i) weigh(output, i, products[i], weights[i]);
    if (p.value.data) return mix(weights, count, value_rows(), rows_of(to));
    for (int64_t i = 0; i < count; ++i) write_row(weights[i], extent, floats_at(to, at(to, i)) + origin);
    for (int64_t i = 0; origin > 0 && i < count; ++i) clear_row(to, i, 0, origin);
    clear(to, origin + extent);
  }

  void clear(const View& to, int64_t from_column) const {
    for (int64_t i = 0; i < count; ++i) clear_row(to, i, from_column, p.value.data ? p.value_width : p.keys);
  }

  const Scratch weights_, mixed_, rest_outputs_, value_sums_, moved_values_;
  float* const gains_;
  const Scratch weight_pairs_;
  InterleavedValues value_pairs_;
  bool alike_ = false;  // whether all rows of the panel allow the same keys
};

}  // namespace
}  // namespace attnkern

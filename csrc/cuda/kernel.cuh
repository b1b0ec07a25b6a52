// Attention for calls with few queries: one block a query row, in the steps of attnkern/backends/reference.py.
//
// A first pass over the keys tallies the row. Then, for each output, a second pass turns scores into weights and mixes
// the values. Scores stay in shared memory between passes when the row fits in one tile, and are recomputed otherwise.
#pragma once

#include <cmath>

#include "products.cuh"

namespace attnkern::cuda {

// exp(x - base) for x <= base, where both may be -inf.
__device__ __forceinline__ float exp_below(float x, float base) { return x == -INFINITY ? 0.0f : expf(x - base); }

// Whether `a` holds the top key: the lowest index on a tie and, as in torch, NaN above any number.
__device__ __forceinline__ bool leads(const Tally& a, const Tally& b) {
  const bool a_is_nan = a.top != a.top, b_is_nan = b.top != b.top;
  if (a_is_nan != b_is_nan) return a_is_nan;
  return a_is_nan || a.top == b.top ? a.top_key < b.top_key : a.top > b.top;
}

__device__ __forceinline__ Tally merge(const Tally& a, const Tally& b) {
  if (a.count == 0) return b;
  if (b.count == 0) return a;
  Tally won = a, lost = b;
  if (!leads(a, b)) {
    won = b;
    lost = a;
  }
  const float second = fmaxf(won.second, lost.top);
  const float rest = won.rest * exp_below(won.second, second) + lost.rest * exp_below(lost.second, second) +
                     exp_below(lost.top, second);
  return {won.top, second, rest, won.top_key, max(a.last_key, b.last_key), a.count + b.count};
}

// Every member has the same value in all the threads of a block. Without `Extras`, the steps that few calls have
// are left out, which spares enough registers for a third block on a multiprocessor.
template <typename T, bool Extras>
class Row {
 public:
  __device__ __forceinline__ Row(const Plan& plan, const Shared& shared, int64_t index)
      : plan_(plan), call_(plan.call), shared_(shared) {
    const int head_in_launch = static_cast<int>(index / call_.rows % plan.heads);
    row_ = index % call_.rows;
    head_ = plan.first_head + head_in_launch;
    key_head_ = head_ / (call_.heads / call_.key_heads);
    batch_ = index / call_.rows / plan.heads;
    chosen_ = plan.chosen[head_in_launch];
    const int64_t visible = row_ + call_.diagonal + 1;
    end_ = static_cast<int>(visible < 0 ? 0 : visible < call_.keys ? visible : call_.keys);
    const int64_t earliest = row_ + call_.lower_diagonal;
    begin_ = static_cast<int>(earliest < 0 ? 0 : earliest < end_ ? earliest : end_);
    if (call_.first_keys.data != nullptr) begin_ = min(max(begin_, ints_at(call_.first_keys, batch_)[row_]), end_);
    for (int output = 0; output < plan.outputs; ++output) {
      needs_scores_ |= (call_.needs_of(kind_of(output)) & kScores) != 0;
    }
  }

  __device__ __forceinline__ void attend() {
    load_query();
    tally();
    for (int output = 0; output < plan_.outputs; ++output) {
      const View& view = plan_.output[output];
      T* const out = static_cast<T*>(view.data) + offset(view, batch_, head_, row_);
      const Kind kind = kind_of(output);
      for (int d = thread_index(); d < call_.value_width; d += thread_count()) shared_.mixed[d] = 0.0f;
      __syncthreads();

      int allowed_before = 0;
      for (int first = begin(); first < end_; first += plan_.tile) {
        if (call_.needs_of(kind) & kDerangement) allowed_before += derange(output, first, allowed_before);
        hold(first);
        weigh(kind);
        mix(out);
      }

      if (call_.value.data == nullptr) {
        for (int key = thread_index(); key < begin(); key += thread_count()) store(out + key, 0.0f);
        for (int key = end_ + thread_index(); key < call_.keys; key += thread_count()) store(out + key, 0.0f);
      }
      for (int d = thread_index(); d < call_.value_width; d += thread_count()) store(out + d, shared_.mixed[d]);
      __syncthreads();
    }
  }

 protected:
  __device__ __forceinline__ int begin() const { return Extras ? begin_ : 0; }

  __device__ __forceinline__ Kind kind_of(int output) const {
    return (chosen_ >> output & 1) ? plan_.kind[output] : Kind::plain;
  }

  __device__ __forceinline__ bool composes(bool on_weights) const {
    return (chosen_ >> kComposeBit & 1) && call_.on_weights == on_weights;
  }

  __device__ __forceinline__ Term term(const View& view, int key) const {
    if (view.data == nullptr) return {0.0f, false};
    return read_term(view, offset(view, batch_, head_, row_) + key * view.stride[3], call_.mask_threshold);
  }

  __device__ __forceinline__ float map(int key) const {
    if (!Extras || call_.key_groups.data == nullptr) return term(call_.map, key).value;
    const int64_t row = clamp_label(ints_at(call_.query_groups, batch_)[row_], call_.table_rows);
    const int64_t column = clamp_label(ints_at(call_.key_groups, batch_)[key], call_.table_columns);
    return static_cast<const float*>(call_.map.data)[offset(call_.map, batch_, head_, row) + column];
  }

  __device__ __forceinline__ Rows<T> held_rows(const View& view, int64_t width) const {
    const T* const data = static_cast<const T*>(view.data) + offset(view, batch_, key_head_, first_);
    return {data, view.stride[2], view.stride[3], size_, static_cast<int>(width)};
  }

  __device__ __forceinline__ void load_query() const {
    const View& view = call_.query;
    const T* const query = static_cast<const T*>(view.data) + offset(view, batch_, head_, row_);
    for (int d = thread_index(); d < call_.width; d += thread_count()) {
      shared_.query[d] = widen(query[d * view.stride[3]]) * call_.scale;
    }
    __syncthreads();
  }

  // Makes `allowed` and `scores` describe the tile that starts at key `first`.
  __device__ __forceinline__ void hold(int first) {
    if (first == first_) return;
    first_ = first;
    size_ = min(plan_.tile, end_ - first);
    forbid();
    if (needs_scores_) score();
    if (needs_scores_ && composes(false)) compose();
  }

  // Comes before `score`, so that a forbidden key is never read. It also starts each score at its bias and mask.
  __device__ __forceinline__ void forbid() const {
    for (int j = thread_index(); j < size_; j += thread_count()) {
      const Term bias = term(call_.bias, first_ + j), mask = term(call_.mask, first_ + j);
      shared_.allowed[j] = !bias.forbids && !mask.forbids && !(Extras && term(call_.key_mask, first_ + j).forbids);
      shared_.scores[j] = bias.value + mask.value;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void score() const {
    const float cap = Extras ? call_.softcap : 0.0f;
    const Rows<T> keys = held_rows(call_.key, call_.width);
    switch (plan_.key_load) {
      case 16: add_dot_products<16>(keys, cap, shared_); break;
      case 8: add_dot_products<8>(keys, cap, shared_); break;
      default: add_dot_products<sizeof(T)>(keys, cap, shared_);
    }
  }

  __device__ __forceinline__ void compose() const {
    for (int j = thread_index(); j < size_; j += thread_count()) {
      shared_.scores[j] = combine(call_.op, shared_.scores[j], map(first_ + j));
    }
    __syncthreads();
  }

  __device__ __forceinline__ void tally() {
    Tally own{};
    for (int first = begin(); first < end_; first += plan_.tile) {
      hold(first);
      for (int j = thread_index(); j < size_; j += thread_count()) {
        if (shared_.allowed[j]) own = merge(own, {shared_.scores[j], -INFINITY, 0.0f, first + j, first + j, 1});
      }
      __syncthreads();
    }
    tally_ = block_reduce(own, shared_.tallies, [](const Tally& a, const Tally& b) { return merge(a, b); });
    others_ = tally_.rest * exp_below(tally_.second, tally_.top);
  }

  __device__ __forceinline__ float softmax(float score) const { return exp_below(score, tally_.top) / (1.0f + others_); }

  // The weight of allowed key `first_ + j`.
  __device__ __forceinline__ float counterfactual(Kind kind, int j) const {
    const int key = first_ + j;
    const bool is_top = key == tally_.top_key;
    if ((call_.needs_of(kind) & kTop) && tally_.top != tally_.top) return tally_.top;  // a NaN hides the top key
    switch (kind) {
      case Kind::plain: break;
      case Kind::random_permute: return shared_.weights[j];  // left there by `derange`
      case Kind::uniform: return 1.0f / tally_.count;
      case Kind::zero_out_max:
        return is_top || tally_.rest == 0.0f ? 0.0f : exp_below(shared_.scores[j], tally_.second) / tally_.rest;
      case Kind::zero_out: return 0.0f;
      case Kind::last_state: return key == tally_.last_key;
      case Kind::only_max: return is_top && tally_.top != -INFINITY;
      case Kind::keep_max_uniform: return softmax(tally_.top) * (is_top ? 1.0f : others_ / (tally_.count - 1));
    }
    return softmax(shared_.scores[j]);
  }

  // Gives each allowed key of the tile at `first` the weight of the key whose hash comes just before its own, going
  // round at the end. Each tile of the row is sorted in turn and offers its nearest key, so no memory grows with the
  // row. Returns the number of allowed keys in the tile.
  __device__ __forceinline__ int derange(int output, int first, int allowed_before) {
    const int64_t seed = call_.permute_seeds[(plan_.first_output + output) * call_.batch + batch_];
    const uint32_t state = absorb(absorb_seed(seed), static_cast<uint32_t>(tally_.count));
    const auto hash = [state](int rank) { return absorb(state, static_cast<uint32_t>(rank)); };

    hold(first);
    const int size = size_;
    for (int j = thread_index(); j < size; j += thread_count()) {
      shared_.hashes[j] = 0;
      shared_.gaps[j] = UINT32_MAX;  // the gap from a key round to itself, which only a lone key accepts
    }
    __syncthreads();
    const int takers = block_rank(shared_.allowed, size, shared_.counts,
                                  [&](int j, int rank) { shared_.hashes[j] = hash(allowed_before + rank); });

    int seen = 0;
    for (int source = begin(); source < end_ && takers > 0; source += plan_.tile) {
      hold(source);
      const int givers = block_rank(shared_.allowed, size_, shared_.counts, [&](int j, int rank) {
        shared_.sorted[rank] = uint64_t{hash(seen + rank)} << 32 | __float_as_uint(softmax(shared_.scores[j]));
      });
      seen += givers;
      block_sort(shared_.sorted, givers);
      for (int j = thread_index(); j < size && givers > 0; j += thread_count()) {
        const uint32_t own = shared_.hashes[j];
        int below = 0;  // how many hashes of the source are smaller
        for (int above = givers; below < above;) {
          const int middle = (below + above) / 2;
          if (shared_.sorted[middle] >> 32 < own) below = middle + 1;
          else above = middle;
        }
        const uint64_t nearest = shared_.sorted[(below == 0 ? givers : below) - 1];
        const uint32_t gap = own - static_cast<uint32_t>(nearest >> 32) - 1u;
        if (gap <= shared_.gaps[j]) {
          shared_.gaps[j] = gap;
          shared_.weights[j] = __uint_as_float(static_cast<uint32_t>(nearest));
        }
      }
      __syncthreads();
    }
    return takers;
  }

  __device__ __forceinline__ float dropout(float weight, int key) const {
    if (call_.dropout_seeds == nullptr) return weight;
    uint32_t bits = absorb(absorb_seed(call_.dropout_seeds[batch_]), static_cast<uint32_t>(head_));
    bits = absorb(absorb(bits, static_cast<uint32_t>(row_)), static_cast<uint32_t>(key));
    return weight * (bits >> 8 >= call_.dropout_threshold ? call_.dropout_gain : 0.0f);
  }

  __device__ __forceinline__ void weigh(Kind kind) const {
    for (int j = thread_index(); j < size_; j += thread_count()) {
      float weight = 0.0f;
      if (shared_.allowed[j]) {
        weight = counterfactual(kind, j);
        if (composes(true)) weight = combine(call_.op, weight, map(first_ + j));
        weight = dropout(weight, first_ + j);
      }
      shared_.weights[j] = weight;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void mix(T* out) const {
    if (call_.value.data == nullptr) {
      for (int j = thread_index(); j < size_; j += thread_count()) store(out + first_ + j, shared_.weights[j]);
      __syncthreads();
      return;
    }
    const Rows<T> values = held_rows(call_.value, call_.value_width);
    switch (plan_.value_load) {
      case 16: add_weighted_rows<16>(values, shared_); break;
      case 8: add_weighted_rows<8>(values, shared_); break;
      default: add_weighted_rows<sizeof(T)>(values, shared_);
    }
  }

  const Plan& plan_;
  const Call& call_;
  const Shared& shared_;
  int64_t batch_, head_, key_head_, row_;
  unsigned chosen_;
  int begin_, end_;             // the window, the causal rule and packing forbid the keys outside these
  bool needs_scores_ = false;   // whether any output on this head depends on the keys
  int first_ = -1, size_ = 0;   // the tile that shared memory holds
  Tally tally_{};
  float others_ = 0.0f;         // the sum of exp(score - top) over all but the top key
};

inline bool has_extras(const Call& call) {
  const bool starts_late = call.first_keys.data != nullptr || call.rows - 1 + call.lower_diagonal > 0;
  return starts_late || call.softcap != 0.0f || call.key_groups.data != nullptr || call.key_mask.data != nullptr;
}

// __grid_constant__ lets the plan's arrays be indexed where they lie. Without it each thread would copy them.
template <typename T, bool Extras>
__global__ void __launch_bounds__(kMaxThreads, Extras ? 2 : 3) attend(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared_memory[];
  const Shared shared(reinterpret_cast<unsigned char*>(shared_memory), plan.layout);
  const int64_t rows = plan.call.batch * plan.heads * plan.call.rows;
  for (int64_t index = blockIdx.x; index < rows; index += gridDim.x) Row<T, Extras>(plan, shared, index).attend();
}

}  // namespace attnkern::cuda

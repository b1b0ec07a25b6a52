// The steps `counterfactual` and `dropout`, on one row.
#pragma once

#include "softmax.h"

namespace attnkern {
namespace {

// Every kind's weights are `rest` times r, plus `each` at every allowed key, plus `one` at the key `at`. So its output
// is the same blend of r·V, the sum of the values and one value, and all kinds can share those.
struct Blend {
  float rest = 0, each = 0, one = 0;
  int64_t at = -1;
};

// For random_permute these are the weights before they move.
ATTNKERN_INLINE Blend blend(Kind kind, const Row& row) {
  if (row.end == 0) return {};
  const float n = static_cast<float>(row.count);
  switch (kind) {
    case Kind::plain:
    case Kind::random_permute: return {row.gain, 0, row.top_weight, row.top};
    case Kind::uniform: return {0, 1 / n};
    case Kind::zero_out_max: return {n > 1 ? reciprocal(row.sum) : 0};
    case Kind::zero_out: break;
    case Kind::last_state: return {0, 0, 1, row.end - 1};
    case Kind::only_max: return {0, 0, row.top_weight > 0 ? 1 : row.top_weight, row.top};  // else 0, or NaN
    case Kind::keep_max_uniform: {
      const float each = n > 1 ? row.gain * row.sum / (n - 1) : 0;
      return {0, each, row.top_weight - each, row.top};
    }
  }
  return {};
}

// Writes a blend out as weights. `r` is not read unless `rest` is other than 0.
inline void spell_out(const Row& row, Blend b, const float* r, float* weights) {
  const float each = b.each + 0 * b.one;  // a NaN hides the top key, so then no weight is known
  for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
    const Floats x = b.rest != 0 ? load(r + j) * b.rest : splat(each);
    store(weights + j, keys.only(is_key(j, b.at) ? x + b.one : x));
  });
}

// Takes `grad`, of a kind's weights, back to the scores, in place. `p` is spare on entry.
inline void counterfactual_backward(Kind kind, const Row& row, const float* r, const int32_t* source, float* p,
                                    float* grad, float lse_grad) {
  if (kind == Kind::random_permute) {
    std::memcpy(p, grad, row.end * sizeof(float));
    for (int64_t j = 0; j < row.end; ++j) grad[source[j]] = p[j];
  } else if (kind == Kind::keep_max_uniform && row.count > 1) {
    Floats others{};
    for (int64_t j = 0; j < row.span; j += kLanes) others += is_key(j, row.top) ? Floats{} : load(grad + j);
    others = total(others) / static_cast<float>(row.count - 1);
    for (int64_t j = 0; j < row.span; j += kLanes) store(grad + j, is_key(j, row.top) ? load(grad + j) : others);
  }
  spell_out(row, blend(kind == Kind::zero_out_max ? kind : Kind::plain, row), r, p);
  softmax_backward(row, p, grad, lse_grad);
}

// `state` has absorbed the seed, the head and the row. Dropout is linear, so this is also its own backward pass.
inline void dropout(const Row& row, int64_t origin, uint32_t state, uint32_t threshold, float gain, float* x) {
  for (int64_t j = 0; j < row.end; j += kLanes) {
    const Ints bits = (Ints)(absorb(state, (Words)counting_from(origin + j)) >> 8);
    store(x + j, bits >= static_cast<int32_t>(threshold) ? load(x + j) * gain : Floats{});
  }
}

}  // namespace
}  // namespace attnkern

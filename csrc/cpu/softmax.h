// The steps `score`, `compose` and `softmax`, on one row.
#pragma once

#include <type_traits>

#include "row.h"

namespace attnkern {
namespace {

// Of a softmax's sum, which is 0 if every score is -inf.
ATTNKERN_INLINE float reciprocal(float sum) { return sum == 0 ? 0 : 1 / sum; }

// Makes the operator a compile-time constant, so that no loop branches on it.
template <typename Body>
ATTNKERN_INLINE void with_op(Op op, Body body) {
  switch (op) {
    case Op::add: return body(std::integral_constant<Op, Op::add>{});
    case Op::multiply: return body(std::integral_constant<Op, Op::multiply>{});
    case Op::average: return body(std::integral_constant<Op, Op::average>{});
    case Op::replace: return body(std::integral_constant<Op, Op::replace>{});
  }
}

// Calls visit(first key, the number of vectors as a type) for a row's span, several vectors at a time.
template <typename Visit>
ATTNKERN_INLINE void in_steps(int64_t span, Visit visit) {
  int64_t j = 0;
  for (; j + 4 * kLanes <= span; j += 4 * kLanes) visit(j, std::integral_constant<int, 4>{});
  for (; j < span; j += kLanes) visit(j, std::integral_constant<int, 1>{});
}

// Turns each product x into tanh(gain * x). The cap itself then takes the place of the scale.
inline void softcap(const Row& row, float gain, float* products) {
  in_steps(row.span, [=](int64_t j, auto vectors) ATTNKERN_LAMBDA {
    Floats x[decltype(vectors)::value];
    ATTNKERN_UNROLL
    for (int i = 0; i < decltype(vectors)::value; ++i) x[i] = load(products + j + i * kLanes) * gain;
    hyperbolic_tangent(x);
    ATTNKERN_UNROLL
    for (int i = 0; i < decltype(vectors)::value; ++i) store(products + j + i * kLanes, x[i]);
  });
}

// Takes `grad`, of the capped scores, back to the uncapped ones, in place. `tangents` is what `softcap` left.
inline void softcap_backward(const Row& row, const float* tangents, float* grad) {
  for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
    const Floats t = load(tangents + j);
    store(grad + j, keys.only(load(grad + j) * (1 - t * t)));
  });
}

// Writes the final scores, -inf at forbidden keys, and finds the base. `compose` is (x, first key, keys) -> x.
template <bool Split, typename Compose>
ATTNKERN_INLINE void score_with(Row& row, const float* products, float scale, float* scores, Compose compose) {
  Floats first = splat(-kInfinity), second = first;
  Ints at = counting_from(0);
  for_keys(row, [&](int64_t j, auto keys) ATTNKERN_LAMBDA {
    const Floats x = keys.only(compose(keys.shifted(load(products + j) * scale), j, keys), -kInfinity);
    store(scores + j, x);
    if constexpr (Split) {
      second = larger(smaller(first, x), second);
      at = x > first ? counting_from(j) : at;
    }
    first = larger(x, first);
  });
  const Floats best = largest(first);
  row.top = -1;
  row.base = best[0] > -kInfinity ? best[0] : 0;
  if constexpr (Split) {
    const Ints top = smallest(first == best ? at : Ints{} + INT32_MAX);
    const float runner_up = largest(at == top ? second : first)[0];
    row.top = top[0];
    if (runner_up > -kInfinity) row.base = runner_up;
    row.lead = best[0] - row.base;
    scores[row.top] = smaller(-kInfinity, scores[row.top]);  // leaves r, unless it is a NaN, which must show
  }
}

// `map` is null unless it is composed with this head's scores. `scores` may be `products`.
template <bool Split>
ATTNKERN_INLINE void score(Row& row, const float* products, float scale, Op op, const float* map, float* scores) {
  if (!map) return score_with<Split>(row, products, scale, scores, [](Floats x, int64_t, auto) { return x; });
  with_op(op, [&](auto op) ATTNKERN_LAMBDA {
    score_with<Split>(row, products, scale, scores, [=](Floats x, int64_t j, auto keys) ATTNKERN_LAMBDA {
      return combine(op(), x, keys.read(map + j));
    });
  });
}

// Turns the scores into r, in place. That leaves the memory bus idle, so it fetches the row `soon` meanwhile.
// watch(first key, scores less the base, r) is shown each vector.
template <bool Split, typename Watch>
ATTNKERN_INLINE void softmax(Row& row, float* scores, const float* soon, Watch watch) {
  const Floats base = splat(row.base);
  Floats sum{};
  in_steps(row.span, [&](int64_t j, auto vectors) ATTNKERN_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Floats r[kVectors], part{};
    ATTNKERN_UNROLL
    for (int i = 0; i < kVectors; ++i) r[i] = load(scores + j + i * kLanes) - base;
    exponentiate(r);
    ATTNKERN_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (i * kLanes % 16 == 0) __builtin_prefetch(soon + j + i * kLanes, 0, 2);
      watch(j + i * kLanes, load(scores + j + i * kLanes) - base, r[i]);
      store(scores + j + i * kLanes, r[i]);
      part = i == 0 ? r[i] : part + r[i];
    }
    sum += part;
  });
  row.sum = total(sum)[0];
  if constexpr (Split) {
    if (row.lead == -kInfinity) {  // no score is finite
      row.gain = row.top_weight = row.sum;  // 0, or NaN
      return;
    }
    Floats behind[] = {splat(-row.lead)};
    exponentiate(behind);
    row.top_weight = 1 / (1 + behind[0][0] * row.sum);
    row.gain = behind[0][0] * row.top_weight;
  } else {
    row.top_weight = 0;
    row.gain = reciprocal(row.sum);
  }
}

// The step `compose` on the weights, in place.
inline void compose_weights(const Row& row, Op op, const float* map, float* weights) {
  with_op(op, [&](auto op) ATTNKERN_LAMBDA {
    for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
      store(weights + j, keys.only(combine(op(), load(weights + j), keys.read(map + j))));
    });
  });
}

// The same for `add` and `multiply`, on r: afterwards the weights are still row.gain times r.
inline void compose_r(Row& row, Op op, const float* map, float* r) {
  if (op == Op::multiply) return compose_weights(row, op, map, r);
  if (row.sum == 0 && row.end > 0) row.sum = row.gain = 1;  // every score is -inf, so the map alone gives the weights
  const float sum = row.sum;
  for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
    store(r + j, keys.only(load(r + j) + keys.read(map + j) * sum));
  });
}

// Takes `grad`, of combine(op, x, map), back to x in place and to the map in `map_grad`. `x` is (first key, keys) -> x.
template <typename Operand>
ATTNKERN_INLINE void compose_backward(const Row& row, Op op, Operand x, const float* map, float* grad, float* map_grad) {
  for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
    const Floats g = load(grad + j);
    Floats to_x = g, to_map = g;
    switch (op) {
      case Op::add: break;
      case Op::multiply: to_x = g * keys.read(map + j), to_map = g * keys.only(x(j, keys)); break;
      case Op::average: to_x = to_map = g * 0.5f; break;
      case Op::replace: to_x = Floats{}; break;
    }
    store(grad + j, to_x);
    store(map_grad + j, to_map);
  });
}

// Takes `grad`, of the softmax's result `p`, back to the scores, in place. `lse_grad` is the log-sum-exp's.
inline void softmax_backward(const Row& row, const float* p, float* grad, float lse_grad) {
  Floats sum{};
  for (int64_t j = 0; j < row.span; j += kLanes) sum += load(p + j) * load(grad + j);
  sum = total(sum) - lse_grad;
  for_keys(row, [=](int64_t j, auto keys) ATTNKERN_LAMBDA {
    store(grad + j, keys.only(load(p + j) * (load(grad + j) - sum)));
  });
}

}  // namespace
}  // namespace attnkern

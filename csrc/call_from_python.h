// Reads attnkern._core.call.Call, by the names of its fields, for the CPU and the CUDA kernels alike.
#pragma once

#include <pybind11/stl.h>

#include "tensor_from_python.h"

namespace attnkern {

// Keeps the settings of one call, and joins them with the tensors of any call that has the same settings.
class CallReader {
 public:
  // `kinds` is the table of attnkern/_core/kinds.py.
  CallReader(pybind11::handle call, const pybind11::tuple& kinds)
      : selection{call.attr("compose_heads").cast<std::vector<int>>(), call.attr("kinds").cast<std::vector<int>>(),
                  call.attr("kind_heads").cast<std::vector<int>>()},
        alignment_(static_cast<Alignment>(call.attr("align").cast<int>())),
        left_(call.attr("left").cast<int64_t>()),
        right_(call.attr("right").cast<int64_t>()) {
    settings_.scale = call.attr("scale").cast<float>();
    settings_.softcap = call.attr("softcap").cast<float>();
    settings_.mask_threshold = call.attr("mask_threshold").cast<float>();
    settings_.dropout_threshold = call.attr("dropout_threshold").cast<uint32_t>();
    settings_.dropout_gain = call.attr("dropout_gain").cast<float>();
    settings_.op = static_cast<Op>(call.attr("op").cast<int>());
    settings_.on_weights = call.attr("on_weights").cast<bool>();
    if (kinds.size() != kKinds) throw pybind11::value_error("the kernels were built for other kinds; build them again");
    for (size_t i = 0; i < kKinds; ++i) {
      const auto bit = [&](const char* name, Needs need) { return kinds[i].attr(name).cast<bool>() ? need : 0u; };
      settings_.needs[i] = bit("scores", kScores) | bit("top", kTop) | bit("softmax_output", kSoftmaxOutput) |
                           bit("value_sum", kValueSum) | bit("score_gradient", kScoreGradient) |
                           bit("derangement", kDerangement);
    }
  }

  Call read(pybind11::handle call) const {
    static const Name query("query"), key("key"), value("value"), mask("mask"), bias("bias"), map("map"),
        permute_seeds("permute_seeds"), dropout_seeds("dropout_seeds"), query_groups("query_groups"),
        key_groups("key_groups"), key_mask("key_mask"), first_keys("first_keys");
    Call c = settings_;
    const TensorInfo q = tensor_from_python(query.read(call)), k = tensor_from_python(key.read(call));
    c.query = view_of(q), c.key = view_of(k);
    c.batch = q.shape[0], c.heads = q.shape[1], c.rows = q.shape[2], c.width = q.shape[3];
    c.key_heads = k.shape[1], c.keys = k.shape[2];
    if (const pybind11::object given = value.read(call); !given.is_none()) {
      const TensorInfo v = tensor_from_python(given);
      c.value = view_of(v), c.value_width = v.shape[3];
    }
    c.mask = view_from_python(mask.read(call));
    c.bias = view_from_python(bias.read(call));
    c.map = map_view(map.read(call));
    c.permute_seeds = seeds(permute_seeds.read(call)), c.dropout_seeds = seeds(dropout_seeds.read(call));
    c.key_mask = view_from_python(key_mask.read(call)), c.first_keys = view_from_python(first_keys.read(call));
    c.key_groups = view_from_python(key_groups.read(call));
    if (c.key_groups.data) {
      c.query_groups = view_from_python(query_groups.read(call));
      const TensorInfo table = tensor_from_python(map.read(call));
      c.table_rows = table.shape[2], c.table_columns = table.shape[3];
    }
    const int64_t middle = alignment_ == Alignment::bottom_right ? c.keys - c.rows : 0;
    c.diagonal = right_ < 0 ? c.keys : middle + right_, c.lower_diagonal = left_ < 0 ? -c.rows : middle - left_;
    return c;
  }

  const Selection selection;

 private:
  // A repeated call may pass a map that the heads share as it was given, [B, T, S], which spares torch a view of it.
  static View map_view(pybind11::handle x) {
    if (x.is_none()) return {};
    TensorInfo map = tensor_from_python(x);
    if (map.rank != 3) return view_of(map);
    const int64_t shape[] = {map.shape[0], 1, map.shape[1], map.shape[2]};
    const int64_t strides[] = {map.strides[0], 0, map.strides[1], map.strides[2]};
    map.rank = 4, map.shape = shape, map.strides = strides;
    return view_of(map);
  }

  static const int64_t* seeds(pybind11::handle x) {
    return x.is_none() ? nullptr : static_cast<const int64_t*>(tensor_from_python(x).address());
  }

  const Alignment alignment_;
  const int64_t left_, right_;  // negative for no limit
  Call settings_{};
};

// With the results that both passes have.
inline Reading reading_from_python(pybind11::handle wanted, pybind11::handle rows, pybind11::handle top_key) {
  const auto view = [wanted](const char* name) { return view_from_python(wanted.attr(name)); };
  const auto flag = [wanted](const char* name) { return wanted.attr(name).cast<bool>(); };
  Reading r{};
  r.groups = view("groups"), r.at = view("at"), r.sinks = view("sinks");
  r.num_groups = wanted.attr("num_groups").cast<int64_t>();
  r.entropy = flag("entropy"), r.top = flag("top"), r.received = flag("received");
  r.rows = view_from_python(rows);
  if (r.top) r.top_key = view_from_python(top_key);
  return r;
}

inline Reading forward_reading(pybind11::handle wanted, pybind11::handle output, pybind11::handle readings) {
  Reading r = reading_from_python(wanted, readings.attr("rows"), readings.attr("top_key"));
  r.output = view_from_python(output);
  if (r.received) r.received_sums = view_from_python(readings.attr("received"));
  return r;
}

}  // namespace attnkern

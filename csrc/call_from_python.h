// Reads attnkern._core.call.Call, by the names of its fields, for the CPU and the CUDA kernels alike.
#pragma once

#include <pybind11/stl.h>

#include "tensor_from_python.h"

namespace attnkern {

// A repeated call may pass labels as they were given, [B or 1, length], which spares torch a view of them.
inline View labels_from_python(pybind11::handle x) {
  if (x.is_none()) return {};
  const TensorInfo labels = tensor_from_python(x);
  return {labels.address(), Dtype::float32, {labels.shape[0] == 1 ? 0 : labels.strides[0], 0, 0, 0}};
}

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
    c.key_groups = labels_from_python(key_groups.read(call));
    if (c.key_groups.data) {
      c.query_groups = labels_from_python(query_groups.read(call));
      const TensorInfo table = tensor_from_python(map.read(call));
      c.table_rows = table.shape[table.rank - 2], c.table_columns = table.shape[table.rank - 1];
    }
    const int64_t middle = alignment_ == Alignment::bottom_right ? c.keys - c.rows : 0;
    c.diagonal = right_ < 0 ? c.keys : middle + right_, c.lower_diagonal = left_ < 0 ? -c.rows : middle - left_;
    return c;
  }

  const Selection selection;

 private:
  // A repeated call may likewise pass a map that the heads share, [B, T, S], and with a table, [Gq, Gk].
  static View map_view(pybind11::handle x) {
    if (x.is_none()) return {};
    TensorInfo map = tensor_from_python(x);
    if (map.rank == 4) return view_of(map);
    const int rows = map.rank - 2;
    const int64_t shape[] = {rows ? map.shape[0] : 1, 1, map.shape[rows], map.shape[rows + 1]};
    const int64_t strides[] = {map.strides[0], 0, map.strides[rows], map.strides[rows + 1]};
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
  static const Name groups("groups"), at("at"), row_groups("row_groups"), sinks("sinks"), key_weights("key_weights"),
      num_groups("num_groups"), top_k("top_k"), pooled_rows("pooled_rows"), pooled_columns("pooled_columns"),
      entropy("entropy"), top("top"), received("received");
  const auto number = [wanted](const Name& name) { return name.read(wanted).cast<int64_t>(); };
  Reading r{};
  r.groups = labels_from_python(groups.read(wanted)), r.at = labels_from_python(at.read(wanted));
  r.row_groups = labels_from_python(row_groups.read(wanted));
  r.sinks = view_from_python(sinks.read(wanted)), r.key_weights = view_from_python(key_weights.read(wanted));
  r.num_groups = number(num_groups), r.top_k = number(top_k);
  r.pooled_rows = number(pooled_rows), r.pooled_columns = number(pooled_columns);
  r.entropy = number(entropy), r.top = number(top), r.received = number(received);
  r.rows = view_from_python(rows);
  if (r.top) r.top_key = view_from_python(top_key);
  return r;
}

inline Reading forward_reading(pybind11::handle wanted, pybind11::handle output, pybind11::handle readings) {
  static const Name rows("rows"), top_key("top_key"), received("received"), top_keys("top_keys"),
      top_weights("top_weights"), pooled("pooled");
  const auto view = [readings](const Name& name) { return view_from_python(name.read(readings)); };
  Reading r = reading_from_python(wanted, rows.read(readings), top_key.read(readings));
  r.output = view_from_python(output);
  if (r.received) r.received_sums = view(received);
  if (r.top_k) r.top_keys = view(top_keys), r.top_weights = view(top_weights);
  if (r.row_groups.data) r.pooled = view(pooled);
  return r;
}

}  // namespace attnkern

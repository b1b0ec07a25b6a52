// What the threading code hands to the kernels, which are compiled once for each instruction set.
#pragma once

#include <cstddef>

#include "../contract.h"

namespace attnkern {

// A call, with its `Selection` and how its work is cut up.
struct Problem : Call {
  const int* compose_heads;  // [heads]
  int64_t outputs;
  const int* kinds;       // [outputs]
  const int* kind_heads;  // [outputs, heads]
  bool heads_alike;       // whether all heads have the same weights, as when a map that they share replaces them
  int64_t panel_rows;     // query rows whose scores are held at once
};

// A reading pass, and its results. Whatever was not asked for is absent.
struct Reading : Read {
  View output, rows, top_key, received_sums;
  View row_grads;  // in the backward pass, which also reads `rows` and `top_key`
};

// Whatever a kernel writes is float32, with a last stride of 1 (or 0, on an axis of size 1).
struct Gradients {
  const View* outputs;  // [outputs]; read, not written
  View query, key, value, mask, bias, map;
  const Reading* reading;  // null unless the forward pass was a reading pass
};

// Some query rows of all the heads that read some key heads. The first share of a key head sets the gradients of its
// keys and values, and later ones add to them.
struct Share {
  int64_t batch, first_key_head, end_key_head, first_row, end_row;
  bool is_first;
};

struct Kernels {
  const char* name;
  size_t (*forward_scratch)(const Problem&);
  // Panels are numbered through [batch, heads, rows / panel_rows]; under heads_alike the last two swap.
  void (*forward)(const Problem&, const View* outputs, int64_t first_panel, int64_t end_panel, void* scratch);
  size_t (*read_scratch)(const Problem&, const Reading&);
  void (*read)(const Problem&, const Reading&, int64_t first_panel, int64_t end_panel, void* scratch);
  size_t (*backward_scratch)(const Problem&, const Gradients&);
  void (*backward)(const Problem&, const Gradients&, const Share&, void* scratch);
};

extern const Kernels portable, avx2, avx512;

}  // namespace attnkern

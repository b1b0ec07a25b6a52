// What the threading code hands to the kernels, which are compiled once for each instruction set.
#pragma once

#include <cstddef>

#include "../contract.h"

// Whether the compiler knows AVX-512 BF16.
#if defined(__clang__)
#define ATTNKERN_HAS_BF16 (__clang_major__ >= 10)
#else
#define ATTNKERN_HAS_BF16 (__GNUC__ >= 10)
#endif

namespace attnkern {

// A call, with its `Selection` and how its work is cut up.
struct Problem : Call {
  const int* compose_heads;  // [heads]
  int64_t outputs;
  const int* kinds;       // [outputs]
  const int* kind_heads;  // [outputs, heads]
  bool heads_alike;       // whether all heads have the same weights, as when a map that they share replaces them
  bool heads_inside;      // whether the same rows of all heads are taken one after another, to share some work
  int64_t band;           // and if so, how many panels of a head come before the next head
  bool packs;             // whether enough rows read a key head to pay for packing it
  bool in_bf16;           // whether bfloat16 keys and values are multiplied as they are, and not widened
  int64_t panel_rows;     // query rows whose scores are held at once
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

// Some steps of decode.h for some groups, numbered through [batch, key heads]. It takes one of `parts` equal parts of
// each step.
struct DecodeTask {
  enum : unsigned { kProducts = 1, kWeights = 2, kMix = 4, kSum = 8, kAll = 15 };
  unsigned steps;
  int64_t first_group, end_group, part, parts;
};

struct Kernels {
  const char* name;
  // The `Reading` of a forward or a decoding pass is all zeros unless that is also a reading pass.
  size_t (*forward_scratch)(const Problem&, const Reading&);
  // Panels are numbered through [batch, heads, rows / panel_rows]; under heads_inside, through [batch, bands,
  // heads, panels of a band].
  void (*forward)(const Problem&, const Reading&, const View* outputs, int64_t first_panel, int64_t end_panel,
                  void* scratch);
  size_t (*decode_scratch)(const Problem&, const Reading&);
  size_t (*group_memory)(const Problem&);
  void (*decode)(const Problem&, const Reading&, const View& output, const DecodeTask&, void* group_memory,
                 void* scratch);
  size_t (*backward_scratch)(const Problem&, const Gradients&);
  void (*backward)(const Problem&, const Gradients&, const Share&, void* scratch);
};

extern const Kernels portable, avx2, avx512;

}  // namespace attnkern

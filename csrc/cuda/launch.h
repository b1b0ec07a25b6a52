// What the Python module hands to the CUDA side. Plain C++, so that nvcc's device passes never parse pybind11.
#pragma once

#include <vector>

#include "../contract.h"

namespace attnkern::cuda {

// A Call of attnkern/backends/_call.py, less what varies by output or by head.
struct Problem {
  View query, key, value, mask, bias, map;
  const int64_t* permute_seeds;  // [N, B]
  const int64_t* dropout_seeds;  // [B]
  int64_t batch, heads, key_heads, rows, keys, width, value_width;
  int64_t diagonal;
  float scale;
  uint32_t dropout_threshold;
  float dropout_gain;
  Op op;
  bool on_weights;
};

struct Selection {
  std::vector<int> compose_heads;  // [H]
  std::vector<int> kinds;          // [N]
  std::vector<int> kind_heads;     // [N * H]
};

// Both use the current device, and throw on any error. `forward` neither allocates, copies nor waits.
void forward(const Problem& problem, const Selection& selection, const std::vector<View>& outputs, uintptr_t stream);
void load_kernels();

}  // namespace attnkern::cuda

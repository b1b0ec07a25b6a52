// A look at a tensor of labels, which costs a fraction of torch's. A repeated call checks their range with it.
#pragma once

#include <algorithm>
#include <utility>

#include "../tensor_from_python.h"

namespace attnkern {

template <typename T>
std::pair<int64_t, int64_t> extremes_of(const TensorInfo& x) {
  const T* row = static_cast<const T*>(x.address());
  const int64_t length = x.shape[1], step = x.strides[1];
  T smallest = *row, largest = *row;
  for (int64_t i = 0; i < x.shape[0]; ++i, row += x.strides[0]) {
    for (int64_t j = 0; j < length; ++j) {
      smallest = std::min(smallest, row[j * step]), largest = std::max(largest, row[j * step]);
    }
  }
  return {smallest, largest};
}

// The smallest and the largest value of an integer or bool matrix on the CPU, which is not empty.
inline std::pair<int64_t, int64_t> extremes(pybind11::handle labels) {
  constexpr uint8_t kSigned = 0, kCpu = 1;
  const TensorInfo x = tensor_from_python(labels);
  if (x.device_type != kCpu || x.rank != 2) throw pybind11::value_error("labels must be a matrix on the CPU");
  switch (x.bits) {
    case 64: return extremes_of<int64_t>(x);
    case 32: return extremes_of<int32_t>(x);
    case 16: return extremes_of<int16_t>(x);
    default: return x.type_code == kSigned ? extremes_of<int8_t>(x) : extremes_of<uint8_t>(x);
  }
}

}  // namespace attnkern

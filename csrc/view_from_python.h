// Reads the tuples that attnkern/backends/_native.py makes of tensors.
#pragma once

#include <pybind11/pybind11.h>

#include "contract.h"

namespace attnkern {

inline void* address_from_python(pybind11::handle number) {
  const auto address = number.cast<uintptr_t>();
  if (address == 0) throw pybind11::value_error("a tensor has no memory behind it");
  return reinterpret_cast<void*>(address);
}

// `packed` is None, or (address, dtype code, shape, strides).
inline View view_from_python(pybind11::handle packed) {
  View view{};
  if (packed.is_none()) return view;
  const auto fields = packed.cast<pybind11::tuple>();
  view.data = address_from_python(fields[0]);
  view.dtype = static_cast<Dtype>(fields[1].cast<int>());
  const auto shape = fields[2].cast<pybind11::tuple>(), strides = fields[3].cast<pybind11::tuple>();
  for (size_t axis = 0; axis < 4; ++axis) {
    view.stride[axis] = shape[axis].cast<int64_t>() == 1 ? 0 : strides[axis].cast<int64_t>();
  }
  return view;
}

}  // namespace attnkern

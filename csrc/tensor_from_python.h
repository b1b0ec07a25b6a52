// Reads a torch.Tensor without torch's headers, through the table of C functions that DLPack 1 has a tensor type offer.
#pragma once

#include <pybind11/pybind11.h>

#include "contract.h"

namespace attnkern {

// DLPack's DLTensor.
struct TensorInfo {
  void* data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // the tensor's own arrays
  uint64_t byte_offset;

  void* address() const { return data ? static_cast<char*>(data) + byte_offset : nullptr; }
};

// Returns false, with a Python error set, for what is not strided memory. `x` must be a tensor.
inline bool read_tensor(pybind11::handle x, TensorInfo& info) {
  struct Table {  // the start of DLPackExchangeAPI
    uint32_t major, minor;
    const void* unused[4];
    int (*read)(void*, TensorInfo*);
  };
  static const Table* table = nullptr;  // the GIL guards it
  if (!table) {
    const auto capsule = pybind11::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
    const auto* found = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!found) throw pybind11::error_already_set();
    if (found->major != 1 || !found->read) throw std::runtime_error("this version of torch does not offer DLPack 1");
    table = found;
  }
  return table->read(x.ptr(), &info) == 0;
}

inline TensorInfo tensor_from_python(pybind11::handle x) {
  TensorInfo info;
  if (!read_tensor(x, info)) throw pybind11::error_already_set();
  if (!info.data) throw pybind11::value_error("a tensor has no memory behind it");
  return info;
}

inline Dtype dtype_of(const TensorInfo& x) {
  constexpr uint8_t kBfloat = 4, kBool = 6;
  if (x.type_code == kBfloat) return Dtype::bfloat16;
  if (x.type_code == kBool) return Dtype::boolean;
  return x.bits == 16 ? Dtype::float16 : x.bits == 32 ? Dtype::float32 : Dtype::float64;
}

inline View view_of(const TensorInfo& x) {
  if (x.rank != 4) throw pybind11::value_error("a kernel takes tensors with four axes");
  View view{x.address(), dtype_of(x), {}};
  for (int axis = 0; axis < 4; ++axis) view.stride[axis] = x.shape[axis] == 1 ? 0 : x.strides[axis];
  return view;
}

// `x` is a tensor or None. The caller keeps it alive for as long as the kernel reads it.
inline View view_from_python(pybind11::handle x) { return x.is_none() ? View{} : view_of(tensor_from_python(x)); }

inline std::vector<View> views_from_python(pybind11::handle tensors) {
  std::vector<View> views;
  for (const pybind11::handle x : tensors) views.push_back(view_from_python(x));
  return views;
}

// A name that is looked up often. It is never freed, since Python may be gone when a static is destroyed.
class Name {
 public:
  explicit Name(const char* text) : name_(PyUnicode_InternFromString(text)) {}
  pybind11::object read(pybind11::handle x) const { return own(PyObject_GetAttr(x.ptr(), name_)); }
  pybind11::object call(pybind11::handle x) const { return own(PyObject_CallMethodNoArgs(x.ptr(), name_)); }

 private:
  static pybind11::object own(PyObject* result) {
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  PyObject* const name_;
};

}  // namespace attnkern

// Computes the signature that attnkern/backends/_signature.py describes. Nothing has checked the arguments yet.
#pragma once

#include <algorithm>
#include <cstring>

#include "../tensor_from_python.h"

namespace attnkern {

// Each piece starts with a tag, and each list with its length, so that different calls never give the same bytes.
class Signature {
 public:
  Signature(const pybind11::tuple& tensors, const pybind11::tuple& tensor_types, const pybind11::tuple& records)
      : tensors_(tensors), tensor_types_(tensor_types), records_(records) {}

  // Each `add` returns false for what a signature cannot describe.
  bool add_tensors(bool recording, int64_t far) {
    bool fits = put(tensors_.size());
    for (size_t i = 0; fits && i < tensors_.size(); ++i) fits = add_tensor(i, recording, far);
    return fits;
  }

  // Takes exact built-in types only: a subclass, or a tensor, could mean something else next time.
  bool add_value(pybind11::handle value, int depth = 0) {
    PyObject* x = value.ptr();
    if (PyLong_CheckExact(x)) {
      int overflow = 0;
      const long long number = PyLong_AsLongLongAndOverflow(x, &overflow);
      return !overflow && (number >= 0 && number < 128 ? put('b') && put<char>(number) : put('i') && put(number));
    }
    if (x == Py_None) return put('-');
    if (PyBool_Check(x)) return put(x == Py_True ? 'y' : 'n');
    if (PyFloat_CheckExact(x)) return put('f') && put(PyFloat_AS_DOUBLE(x));
    if (PyUnicode_CheckExact(x) && PyUnicode_IS_ASCII(x)) {
      return put('s') && put(PyUnicode_GET_LENGTH(x)) && put(PyUnicode_DATA(x), PyUnicode_GET_LENGTH(x));
    }
    if (++depth > kDeepest) return false;
    if (PyTuple_CheckExact(x) || PyList_CheckExact(x)) return put('[') && add_items(value, depth);
    if (PySlice_Check(x)) {
      const auto* s = reinterpret_cast<PySliceObject*>(x);
      return put(':') && add_value(s->start, depth) && add_value(s->stop, depth) && add_value(s->step, depth);
    }
    static const Name attributes("__dict__");
    return is_one_of(value, records_) && put('{') && put(Py_TYPE(x)) && add_fields(attributes.read(value), depth);
  }

  pybind11::bytes bytes() const { return {bytes_, size_}; }

 private:
  static constexpr int kDeepest = 4;  // settings, kinds, a Counterfactual, its heads; a list could even hold itself
  static constexpr size_t kKey = 1, kMatrices = 3, kMap = 5;  // places among the tensors
  static constexpr size_t kMostSizes = 64;

  static bool is_one_of(pybind11::handle x, const pybind11::tuple& types) {
    const auto is_its_type = [x](pybind11::handle type) { return type.is(pybind11::type::handle_of(x)); };
    return std::any_of(types.begin(), types.end(), is_its_type);
  }

  bool add_tensor(size_t place, bool recording, int64_t far) {
    static const Name requires_grad("requires_grad"), is_neg("is_neg");
    const pybind11::handle x = PyTuple_GET_ITEM(tensors_.ptr(), place), yes = Py_True;
    if (x.is_none()) return put('-');
    if (!is_one_of(x, tensor_types_) || is_neg.call(x).is(yes)) return false;
    TensorInfo t;
    if (!read_tensor(x, t)) return PyErr_Clear(), false;
    const bool is_matrix = place < kMatrices;
    if (!t.data || t.rank > 4 || (is_matrix && t.rank != 4)) return false;

    int64_t row_starts = 16, extent = 0;
    bool fits = put(recording && requires_grad.read(x).is(yes) ? 'G' : 'T') && put<char>(t.rank) && put(t.type_code) &&
                put(t.bits) && put(t.lanes) && put<char>(t.device_type) && put<char>(t.device_index);
    for (int axis = 0; fits && axis < t.rank; ++axis) {
      const int64_t size = t.shape[axis], stride = size == 1 ? 0 : t.strides[axis];
      const bool is_last = axis == t.rank - 1;
      fits = add_size(size) && put<char>(stride == 0 ? 0 : is_last && stride == 1 ? 1 : 2);
      if (is_matrix && axis % 2 == 1) fits = fits && put(size);  // heads and widths
      if (place == kKey && axis == 2) fits = fits && put(size % 8 == 0);
      if (!is_last) row_starts |= stride * (t.bits / 8);
      if (axis >= t.rank - 2) extent += (size - 1) * stride;
    }
    const bool starts_on_a_word = reinterpret_cast<uintptr_t>(t.address()) % 16 == 0;
    const bool heads_inside_rows = is_matrix && t.strides[1] < t.strides[2];
    if (is_matrix) widths_[place] = t.shape[3];
    if (t.rank == 4 && t.shape[2] > 1 && t.strides[3] == 1 && std::count(widths_, widths_ + kMatrices, t.shape[3])) {
      const bool holds_sentences = t.shape[0] > 1 && 0 < t.strides[0] && t.strides[0] <= t.strides[2];
      fits = fits && put('r') && put<int64_t>(holds_sentences ? 0 : t.strides[2]);
    }
    return fits && put('a') && put<char>(starts_on_a_word ? row_starts & -row_starts : 0) && put(extent >= far) &&
           put(heads_inside_rows);
  }

  // The power of two that it rounds up to, and which earlier size it equals.
  bool add_size(int64_t size) {
    if (size == 0) return false;
    const size_t first = std::find(sizes_, sizes_ + distinct_, size) - sizes_;
    if (first == kMostSizes) return false;
    if (first == distinct_) sizes_[distinct_++] = size;
    return put<char>(first) && put<char>(size == 1 ? 0 : 64 - __builtin_clzll(size - 1));
  }

  bool put(const void* from, size_t size) {
    if (size > sizeof bytes_ - size_) return false;
    std::memcpy(bytes_ + size_, from, size);
    size_ += size;
    return true;
  }

  template <typename T>
  bool put(T x) { return put(&x, sizeof x); }

  // Of a tuple or a list.
  bool add_items(pybind11::handle items, int depth) {
    bool fits = put(PySequence_Fast_GET_SIZE(items.ptr()));
    for (Py_ssize_t i = 0; fits && i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
      fits = add_value(PySequence_Fast_GET_ITEM(items.ptr(), i), depth);
    }
    return fits;
  }

  // A record may hold the map or its labels, which the tensors have described.
  bool add_fields(const pybind11::dict& fields, int depth) {
    bool fits = put(fields.size());
    for (const auto& [name, value] : fields) {
      size_t place = value.is_none() ? tensors_.size() : kMap;
      while (place < tensors_.size() && PyTuple_GET_ITEM(tensors_.ptr(), place) != value.ptr()) ++place;
      fits = fits && add_value(name, depth) && (place < tensors_.size() ? put('M') : add_value(value, depth));
    }
    return fits;
  }

  const pybind11::tuple &tensors_, &tensor_types_, &records_;
  int64_t sizes_[kMostSizes], widths_[kMatrices] = {};
  size_t distinct_ = 0;
  char bytes_[8192];
  size_t size_ = 0;
};

inline pybind11::object signature(const pybind11::tuple& tensors, pybind11::handle settings, bool recording,
                                  const pybind11::tuple& tensor_types, const pybind11::tuple& records, int64_t far) {
  Signature s(tensors, tensor_types, records);
  if (!s.add_value(settings) || !s.add_tensors(recording, far)) return pybind11::none();
  return s.bytes();
}

}  // namespace attnkern

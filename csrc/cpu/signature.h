// The signature of attnkern/backends/_replay.py: all that matters about a call but the addresses of its tensors, as
// bytes. Nothing has checked the arguments yet. Tensors are read through their Python attributes, like any object.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace attnkern {

// A name that is looked up often. It is never freed, since Python may be gone when a static is destroyed.
class Name {
 public:
  explicit Name(const char* text) : name_(PyUnicode_InternFromString(text)) {}
  pybind11::object read(pybind11::handle x) const { return own(PyObject_GetAttr(x.ptr(), name_)); }
  pybind11::object call(pybind11::handle x) const { return own(PyObject_CallMethodNoArgs(x.ptr(), name_)); }
  pybind11::object call(pybind11::handle x, pybind11::handle argument) const {
    return own(PyObject_CallMethodOneArg(x.ptr(), name_, argument.ptr()));
  }

 private:
  static pybind11::object own(PyObject* result) {
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  PyObject* const name_;
};

// Each piece starts with a tag, and each list with its length, so that different calls never give the same bytes.
class Signature {
 public:
  // `record` is a class whose instances are described by their attributes.
  Signature(const pybind11::tuple& tensor_types, pybind11::handle strided, pybind11::handle record)
      : tensor_types_(tensor_types), strided_(strided), record_(record) {}

  // Each `add` returns false for what a signature cannot describe.
  bool add_tensor(pybind11::handle x, bool recording, bool needs_one_row) {
    static const Name is_cpu("is_cpu"), is_nested("is_nested"), layout("layout"), shape("shape"), stride("stride"),
        dtype("dtype"), requires_grad("requires_grad"), is_neg("is_neg");
    if (x.is_none()) return !needs_one_row && put('-');
    const pybind11::handle yes = Py_True;
    const auto is_type = [x](pybind11::handle type) { return type.is(pybind11::type::handle_of(x)); };
    if (std::none_of(tensor_types_.begin(), tensor_types_.end(), is_type) || !is_cpu.read(x).is(yes)) return false;
    if (is_nested.read(x).is(yes) || !layout.read(x).is(strided_)) return false;
    const pybind11::tuple sizes = shape.read(x);
    if (needs_one_row && (sizes.size() != 4 || sizes[2].cast<int64_t>() != 1)) return false;
    return !is_neg.call(x).is(yes) && put(recording && requires_grad.read(x).is(yes) ? 'G' : 'T') &&
           put(dtype.read(x).ptr()) && add_items(sizes, 0) && add_items(pybind11::tuple(stride.call(x)), 0);
  }

  // Takes exact built-in types only: a subclass, or a tensor, could mean something else next time.
  bool add_value(pybind11::handle value, int depth = 0) {
    PyObject* x = value.ptr();
    if (PyLong_CheckExact(x)) {
      int overflow = 0;
      return put('i') && put(PyLong_AsLongLongAndOverflow(x, &overflow)) && !overflow;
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
    return pybind11::type::handle_of(value).is(record_) && put('{') && add_fields(attributes.read(value), depth);
  }

  pybind11::bytes bytes() const { return {bytes_, size_}; }

 private:
  static constexpr int kDeepest = 4;  // settings, kinds, a Counterfactual, its heads; a list could even hold itself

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

  bool add_fields(const pybind11::dict& fields, int depth) {
    bool fits = put(fields.size());
    for (const auto& [name, value] : fields) fits = fits && add_value(name, depth) && add_value(value, depth);
    return fits;
  }

  const pybind11::tuple& tensor_types_;
  const pybind11::handle strided_, record_;
  char bytes_[8192];
  size_t size_ = 0;
};

// None unless the tensors are plain CPU ones, or None, and the first is a query of one row.
inline pybind11::object signature(const pybind11::tuple& tensors, pybind11::handle settings, bool recording,
                                  const pybind11::tuple& tensor_types, pybind11::handle strided,
                                  pybind11::handle record) {
  Signature s(tensor_types, strided, record);
  bool is_query = true;
  for (pybind11::handle x : tensors) {
    if (!s.add_tensor(x, recording, std::exchange(is_query, false))) return pybind11::none();
  }
  if (!s.add_value(settings)) return pybind11::none();
  return s.bytes();
}

}  // namespace attnkern

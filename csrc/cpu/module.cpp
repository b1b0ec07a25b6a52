// attnkern.backends._cpu_kernels. Its one caller, _cpu.py, has checked the shapes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "../view_from_python.h"
#include "schedule.h"

namespace py = pybind11;

namespace attnkern {
namespace {

// Those that this CPU can run, the fastest first.
const std::vector<const Kernels*>& usable() {
  static const std::vector<const Kernels*> all = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ATTNKERN_EMULATE_AVX512)  // its 16-lane vectors were compiled to plainer instructions, for testing
    found.push_back(&avx512);
#else
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back(&avx512);
#endif
    if (has_avx2) found.push_back(&avx2);
#endif
    found.push_back(&portable);
    return found;
  }();
  return all;
}

// A Problem and the lists that it points into, from the tuple that _cpu.py packs.
class Unpacked {
 public:
  explicit Unpacked(const py::tuple& packed) {
    size_t field = 0;
    const auto next = [&] { return py::handle(PyTuple_GetItem(packed.ptr(), field++)); };
    Problem& p = problem;
    for (int64_t* size : {&p.batch, &p.heads, &p.rows, &p.width, &p.key_heads, &p.keys, &p.value_width}) {
      *size = next().cast<int64_t>();
    }
    // Key indices are 32-bit, and the size of the scratch memory must not overflow.
    if (p.keys > 1 << 28 || std::max(p.width, p.value_width) > 1 << 24) {
      throw py::value_error("the cpu backend takes up to 2**28 keys and widths up to 2**24");
    }
    for (View* x : {&p.query, &p.key, &p.value, &p.mask, &p.bias, &p.map}) *x = view_from_python(next());
    p.permute_seeds = reinterpret_cast<const int64_t*>(next().cast<uintptr_t>());
    p.dropout_seeds = reinterpret_cast<const int64_t*>(next().cast<uintptr_t>());
    p.scale = next().cast<float>();
    p.dropout_threshold = next().cast<uint32_t>();
    p.dropout_gain = next().cast<float>();
    p.diagonal = next().cast<int64_t>();
    p.op = static_cast<Op>(next().cast<int>());
    p.on_weights = next().cast<bool>();
    for (std::vector<int>& list : lists_) list = next().cast<std::vector<int>>();
    p.compose_heads = lists_[0].data(), p.kinds = lists_[1].data(), p.kind_heads = lists_[2].data();
    p.outputs = static_cast<int64_t>(lists_[1].size());
    p.heads_alike = heads_alike(p);
    p.panel_rows = panel_rows(p.rows);
  }

  Problem problem{};

 private:
  std::array<std::vector<int>, 3> lists_;
};

std::vector<View> views_from_python(const py::list& packed) {
  std::vector<View> views;
  for (py::handle view : packed) views.push_back(view_from_python(view));
  return views;
}

void forward(const py::tuple& packed, const py::list& outputs, size_t instruction_set, int threads) {
  const Unpacked call(packed);
  const std::vector<View> views = views_from_python(outputs);
  const py::gil_scoped_release released;
  run_forward(*usable().at(instruction_set), call.problem, views.data(), threads);
}

void backward(const py::tuple& packed, const py::list& grads, const py::list& into, size_t instruction_set, int threads) {
  const Unpacked call(packed);
  const std::vector<View> from = views_from_python(grads), to = views_from_python(into);
  const Gradients g{from.data(), to.at(0), to.at(1), to.at(2), to.at(3), to.at(4), to.at(5)};
  const py::gil_scoped_release released;
  run_backward(*usable().at(instruction_set), call.problem, g, threads);
}

// A forward call without dropout that can be made again at other addresses.
class Prepared {
 public:
  Prepared(const py::tuple& packed, const py::list& outputs) : call_(packed), outputs_(views_from_python(outputs)) {}

  // The addresses of the inputs that are present, of the permutation's seeds if it has any, and of the outputs.
  void forward(const py::list& addresses, size_t instruction_set, int threads) const {
    size_t field = 0;
    const auto next = [&] { return address_from_python(addresses[field++]); };
    Problem p = call_.problem;
    std::vector<View> outputs = outputs_;
    for (View* x : {&p.query, &p.key, &p.value, &p.mask, &p.bias, &p.map}) {
      if (x->data) x->data = next();
    }
    if (p.permute_seeds) p.permute_seeds = static_cast<const int64_t*>(next());
    for (View& output : outputs) output.data = next();
    const py::gil_scoped_release released;
    run_forward(*usable().at(instruction_set), p, outputs.data(), threads);
  }

 private:
  const Unpacked call_;
  const std::vector<View> outputs_;
};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace
}  // namespace attnkern

PYBIND11_MODULE(_cpu_kernels, module) {
  module.def("forward", attnkern::forward);
  module.def("backward", attnkern::backward);
  py::class_<attnkern::Prepared>(module, "Prepared", py::module_local())
      .def(py::init<const py::tuple&, const py::list&>())
      .def("forward", &attnkern::Prepared::forward);
  module.def("instruction_sets", attnkern::instruction_sets);
}

// attnkern.backends._cpu_kernels. The kernels have one caller, _cpu.py, which has checked the shapes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "../call_from_python.h"
#include "labels.h"
#include "schedule.h"
#include "signature.h"

namespace py = pybind11;

namespace attnkern {
namespace {

[[maybe_unused]] bool has_bf16() {
#if defined(ATTNKERN_EMULATE_AVX512) || defined(ATTNKERN_EMULATE_BF16)  // the latter emulates only bf16.h
  return true;
#elif defined(__x86_64__) && ATTNKERN_HAS_BF16
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

struct InstructionSet {
  const Kernels* kernels;
  bool has_bf16 = false;
};

// Those that this CPU can run, the fastest first.
const std::vector<InstructionSet>& usable() {
  static const std::vector<InstructionSet> all = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ATTNKERN_EMULATE_AVX512)  // its 16-lane vectors were compiled to plainer instructions, for testing
    const bool has_avx512 = true;
#else
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
#endif
    if (has_avx512 && has_bf16()) found.push_back({&avx512, true});
    if (has_avx512) found.push_back({&avx512});
    if (has_avx2) found.push_back({&avx2});
#endif
    found.push_back({&portable});
    return found;
  }();
  return all;
}

// The passes of the calls that have the settings of one. Whatever they write must be float32.
class Passes {
 public:
  // `threads` is called for their number, where more than one would help.
  Passes(py::handle call, const py::tuple& kinds, size_t instruction_set, py::function threads)
      : reader_(call, kinds),
        set_(usable().at(instruction_set)),
        kernels_(*set_.kernels),
        threads_(std::move(threads)) {}

  void forward(py::handle call, py::handle outputs, py::handle /* stats */) const {
    const Problem p = problem(call);
    const std::vector<View> views = views_from_python(outputs);
    const int threads = count_threads(p);
    const py::gil_scoped_release released;
    run_forward(kernels_, p, Reading{}, views.data(), threads);
  }

  void backward(py::handle call, py::handle grads, py::handle /* outputs */, py::handle /* stats */,
                py::handle into) const {
    const std::vector<View> from = views_from_python(grads);
    differentiate(problem(call), from.data(), nullptr, into);
  }

  void read(py::handle call, py::handle wanted, py::handle output, py::handle /* stats */, py::handle readings) const {
    Problem p = problem(call);
    p.heads_inside = p.heads_alike = false;
    const Reading r = forward_reading(wanted, output, readings);
    if (r.top_k < 0 || r.top_k > 32) throw py::value_error("the cpu backend lists up to 32 top keys");
    const int threads = count_threads(p);
    const py::gil_scoped_release released;
    run_forward(kernels_, p, r, &r.output, threads);
  }

  void read_backward(py::handle call, py::handle wanted, py::handle grad, py::handle row_grads, py::handle /* output */,
                     py::handle /* stats */, py::handle rows, py::handle top_key, py::handle into,
                     py::handle more) const {
    Problem p = problem(call);
    p.heads_inside = p.heads_alike = false;
    Reading r = reading_from_python(wanted, rows, top_key);
    r.row_grads = view_from_python(row_grads), r.pooled_grads = view_from_python(more.attr("pooled"));
    r.sink_grads = view_from_python(more.attr("sinks"));
    r.key_weight_grads = view_from_python(more.attr("key_weights"));
    const View from = view_from_python(grad);
    differentiate(p, &from, &r, into);
  }

 private:
  void differentiate(const Problem& p, const View* from, const Reading* reading, py::handle into) const {
    static const Name query("query"), key("key"), value("value"), mask("mask"), bias("bias"), map("map");
    const auto to = [into](const Name& name) { return view_from_python(name.read(into)); };
    const Gradients gradients{from, to(query), to(key), to(value), to(mask), to(bias), to(map), reading};
    const int threads = count_threads(p);
    const py::gil_scoped_release released;
    run_backward(kernels_, p, gradients, threads);
  }

  Problem problem(py::handle call) const {
    Problem p{};
    static_cast<Call&>(p) = reader_.read(call);
    // Key indices are 32-bit, and the size of the scratch memory must not overflow.
    if (p.keys > 1 << 28 || std::max(p.width, p.value_width) > 1 << 24) {
      throw py::value_error("the cpu backend takes up to 2**28 keys and widths up to 2**24");
    }
    const Selection& chosen = reader_.selection;
    p.compose_heads = chosen.compose_heads.data(), p.kinds = chosen.kinds.data();
    p.kind_heads = chosen.kind_heads.data();
    p.outputs = static_cast<int64_t>(chosen.kinds.size());
    p.heads_inside = p.heads_alike = heads_alike(p);
    p.band = 1;
    p.packs = p.rows * (p.heads / p.key_heads) > 3 && !is_decoding(p);
    p.in_bf16 = set_.has_bf16 && p.query.dtype == Dtype::bfloat16;
    p.panel_rows = panel_rows(p.rows);
    return p;
  }

  int count_threads(const Problem& p) const { return useful_threads(p, 2) > 1 ? threads_().cast<int>() : 1; }

  const CallReader reader_;
  const InstructionSet set_;
  const Kernels& kernels_;
  const py::function threads_;
};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : usable()) {
    names.push_back(set.kernels->name + std::string(set.has_bf16 ? "_bf16" : ""));
  }
  return names;
}

}  // namespace
}  // namespace attnkern

PYBIND11_MODULE(_cpu_kernels, module) {
  py::class_<attnkern::Passes>(module, "Passes", py::module_local())
      .def(py::init<py::handle, const py::tuple&, size_t, py::function>())
      .def("forward", &attnkern::Passes::forward)
      .def("backward", &attnkern::Passes::backward)
      .def("read", &attnkern::Passes::read)
      .def("read_backward", &attnkern::Passes::read_backward);
  module.def("signature", attnkern::signature);
  module.def("extremes", attnkern::extremes);
  module.def("instruction_sets", attnkern::instruction_sets);
}

// attnkern.backends._cpu_kernels. The kernels have one caller, _cpu.py, which has checked the shapes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "../view_from_python.h"
#include "schedule.h"
#include "signature.h"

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

Gradients gradients(const std::vector<View>& from, const std::vector<View>& to) {
  return {from.data(), to.at(0), to.at(1), to.at(2), to.at(3), to.at(4), to.at(5)};
}

void forward(const py::tuple& packed, const py::list& outputs, size_t instruction_set, int threads) {
  const Unpacked call(packed);
  const std::vector<View> views = views_from_python(outputs);
  const py::gil_scoped_release released;
  run_forward(*usable().at(instruction_set), call.problem, views.data(), threads);
}

void backward(const py::tuple& packed, const py::list& grads, const py::list& into, size_t instruction_set,
              int threads) {
  const Unpacked call(packed);
  const std::vector<View> from = views_from_python(grads), to = views_from_python(into);
  const py::gil_scoped_release released;
  run_backward(*usable().at(instruction_set), call.problem, gradients(from, to), threads);
}

// A pass without dropout that can be made again at other addresses, into new contiguous float32 tensors.
class Prepared {
 public:
  // With `grads` it is a backward pass. `results` are its gradients or else the outputs, and `shapes` are theirs.
  // `seeds` is the tensor of the permutation's seeds, which has to stay alive. `threads` is called for their number.
  Prepared(const py::tuple& packed, const py::list& grads, const py::list& results, py::list shapes, py::object seeds,
           size_t instruction_set, py::function threads)
      : call_(packed),
        grads_(views_from_python(grads)),
        results_(views_from_python(results)),
        shapes_(std::move(shapes)),
        seeds_(std::move(seeds)),
        kernels_(*usable().at(instruction_set)),
        threads_(std::move(threads)) {}

  // Takes query, key, value, mask, bias, map and then the grads.
  py::list run(const py::tuple& inputs) const {
    static const Name data_ptr("data_ptr"), new_empty("new_empty");
    const auto move_to = [](View& view, py::handle x) {
      if (view.data) view.data = address_from_python(data_ptr.call(x));
    };
    Problem p = call_.problem;
    std::vector<View> grads = grads_, views = results_;
    size_t field = 0;
    for (View* x : {&p.query, &p.key, &p.value, &p.mask, &p.bias, &p.map}) move_to(*x, inputs[field++]);
    for (View& grad : grads) move_to(grad, inputs[field++]);
    py::list results(views.size());
    for (size_t i = 0; i < views.size(); ++i) {
      const py::object result = views[i].data ? new_empty.call(inputs[0], shapes_[i]) : py::none();
      move_to(views[i], result);
      results[i] = result;
    }
    const int threads = useful_threads(p, 2) > 1 ? threads_().cast<int>() : 1;
    {
      const py::gil_scoped_release released;
      grads.empty() ? run_forward(kernels_, p, views.data(), threads)
                    : run_backward(kernels_, p, gradients(grads, views), threads);
    }
    return results;
  }

 private:
  const Unpacked call_;
  const std::vector<View> grads_, results_;
  const py::list shapes_;
  const py::object seeds_;
  const Kernels& kernels_;
  const py::function threads_;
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
      .def(py::init<const py::tuple&, const py::list&, const py::list&, py::list, py::object, size_t, py::function>())
      .def("run", &attnkern::Prepared::run);
  module.def("signature", attnkern::signature);
  module.def("instruction_sets", attnkern::instruction_sets);
}

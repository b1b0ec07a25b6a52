// The Python module attnkern.backends._cuda_kernels. _cuda_kernels.pyi gives the arguments' types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "../view_from_python.h"
#include "launch.h"

namespace py = pybind11;

namespace attnkern::cuda {
namespace {

void forward_from_python(py::handle query, py::handle key, py::handle value, py::handle mask, py::handle bias,
                         py::handle map, uintptr_t permute_seeds, uintptr_t dropout_seeds, const py::list& outputs,
                         const std::array<int64_t, 7>& sizes, int64_t diagonal, float scale,
                         uint32_t dropout_threshold, float dropout_gain, int op, bool on_weights,
                         std::vector<int> compose_heads, std::vector<int> kinds, std::vector<int> kind_heads,
                         uintptr_t stream) {
  const auto [batch, heads, key_heads, rows, keys, width, value_width] = sizes;
  const Problem problem{view_from_python(query),
                        view_from_python(key),
                        view_from_python(value),
                        view_from_python(mask),
                        view_from_python(bias),
                        view_from_python(map),
                        reinterpret_cast<const int64_t*>(permute_seeds),
                        reinterpret_cast<const int64_t*>(dropout_seeds),
                        batch, heads, key_heads, rows, keys, width, value_width,
                        diagonal, scale, dropout_threshold, dropout_gain, static_cast<Op>(op), on_weights};
  std::vector<View> views;
  for (const py::handle output : outputs) views.push_back(view_from_python(output));
  forward(problem, {std::move(compose_heads), std::move(kinds), std::move(kind_heads)}, views, stream);
}

}  // namespace
}  // namespace attnkern::cuda

PYBIND11_MODULE(_cuda_kernels, module) {
  module.def("forward", &attnkern::cuda::forward_from_python);
  module.def("load_kernels", &attnkern::cuda::load_kernels);
}

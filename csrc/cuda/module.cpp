// The Python module attnkern.backends._cuda_kernels. _cuda_kernels.pyi gives the arguments' types.
#include "../call_from_python.h"
#include "launch.h"

namespace py = pybind11;

namespace attnkern::cuda {
namespace {

// The forward pass of the calls that have the settings of one.
class Forward {
 public:
  Forward(py::handle call, const py::tuple& kinds) : reader_(call, kinds) {}

  void launch(py::handle call, py::handle outputs, uintptr_t stream) const {
    forward(reader_.read(call), reader_.selection, views_from_python(outputs), stream);
  }

  void read(py::handle call, py::handle wanted, py::handle output, py::handle readings, uintptr_t stream) const {
    cuda::read(reader_.read(call), reader_.selection, forward_reading(wanted, output, readings), stream);
  }

 private:
  const CallReader reader_;
};

}  // namespace
}  // namespace attnkern::cuda

PYBIND11_MODULE(_cuda_kernels, module) {
  using attnkern::cuda::Forward;
  py::class_<Forward>(module, "Forward", py::module_local())
      .def(py::init<py::handle, const py::tuple&>())
      .def("launch", &Forward::launch)
      .def("read", &Forward::read);
  module.def("load_kernels", &attnkern::cuda::load_kernels);
}

// Python bindings.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "launch/program.h"

namespace py = pybind11;
using convfind::Program;

namespace {

// Each buffer is None or has torch's `data_ptr()`.
void run(const Program& program, uintptr_t queue, const py::args& buffers) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  if (buffers.size() > Program::kMaxBuffers) throw py::value_error("too many buffers");
  uintptr_t addresses[Program::kMaxBuffers];
  size_t count = 0;
  for (const py::handle buffer : buffers)
    addresses[count++] = buffer.is_none() ? 0 : buffer.attr(data_ptr)().cast<uintptr_t>();
  py::gil_scoped_release released;
  program.run(queue, addresses, count);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Program>(module, "Program")
      .def(py::init<std::string, const std::vector<uintptr_t>&, uintptr_t>())
      .def("add_launch", &Program::add_launch)
      .def("add_call", &Program::add_call)
      .def("run", &run);
}

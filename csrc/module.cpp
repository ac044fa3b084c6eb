// Python bindings.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "launch/program.h"
#include "launch/tensors.h"

namespace py = pybind11;
using namespace convfind;

namespace {

const TensorReader* reader;
PyObject* is_neg;

// Each buffer is a tensor or None.
void run(const Program& program, uintptr_t queue, const py::args& buffers) {
  if (buffers.size() > Program::kMaxBuffers) throw py::value_error("too many buffers");
  uintptr_t addresses[Program::kMaxBuffers];
  size_t count = 0;
  for (const py::handle buffer : buffers) {
    TensorFacts facts{};
    if (!buffer.is_none() && !reader->read(buffer, facts)) throw py::error_already_set();
    addresses[count++] = facts.address();
  }
  py::gil_scoped_release released;
  program.run(queue, addresses, count);
}

// Bytes that are equal for two lists of tensors exactly when one plan serves both, or None if any cannot be read.
// It is bound without pybind11, whose dispatch would cost more than the work.
PyObject* signature(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
  constexpr int kMostRank = 5, kMostTensors = 12;
  int64_t words[kMostTensors * (2 + 2 * kMostRank)], *end = words;
  if (count > kMostTensors) Py_RETURN_NONE;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (tensors[i] == Py_None) {
      *end++ = -1;
      continue;
    }
    TensorFacts facts;
    if (!reader->read(tensors[i], facts) || facts.rank > kMostRank) {
      PyErr_Clear();
      Py_RETURN_NONE;
    }
    const auto negated = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensors[i], is_neg));
    if (!negated) return nullptr;
    *end++ = int64_t(facts.device_type) << 32 | facts.device_index;
    *end++ = int64_t(facts.dtype) << 16 | facts.rank << 8 | (negated.ptr() == Py_True) << 4 | facts.address() % 16;
    end = std::copy_n(facts.strides, facts.rank, std::copy_n(facts.shape, facts.rank, end));
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), (end - words) * sizeof(int64_t));
}

PyMethodDef functions[] = {
    {"signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature)), METH_FASTCALL, nullptr}, {}};

}  // namespace

PYBIND11_MODULE(_C, module) {
  reader = new TensorReader;
  is_neg = PyUnicode_InternFromString("is_neg");
  PyModule_AddFunctions(module.ptr(), functions);
  py::class_<Program>(module, "Program")
      .def(py::init<std::string, const std::vector<uintptr_t>&, uintptr_t>())
      .def("add_launch", &Program::add_launch)
      .def("add_call", &Program::add_call)
      .def("extend", &Program::extend)
      .def("run", &run);
}

// Python bindings.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "launch/bound.h"
#include "launch/fingerprint.h"
#include "launch/sequence.h"
#include "launch/signature.h"

namespace py = pybind11;
using namespace convfind;

namespace {

const TensorReader* reader;

// Each buffer is a tensor or None.
void run(const Program& program, uintptr_t queue, const py::args& buffers) {
  if (buffers.size() > Program::kMaxBuffers) throw py::value_error("too many buffers");
  uintptr_t addresses[Program::kMaxBuffers];
  size_t count = 0;
  for (const py::handle buffer : buffers) addresses[count++] = reader->address_of(buffer);
  py::gil_scoped_release released;
  program.run(queue, addresses, count);
}

template <class Callable>
PyObject* call(PyObject* capsule, PyObject* const* tensors, Py_ssize_t count) {
  try {
    return (*static_cast<Callable*>(PyCapsule_GetPointer(capsule, nullptr)))(*reader, tensors, count).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A Python function of any number of tensors. pybind11's own dispatch would cost more than the work.
template <class Callable>
py::object function_of_tensors(Callable callable) {
  static PyMethodDef definition = {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<Callable>)),
                                   METH_FASTCALL, nullptr};
  const py::capsule owner(new Callable(std::move(callable)), [](void* owned) { delete static_cast<Callable*>(owned); });
  return checked(PyCFunction_New(&definition, owner.ptr()));
}

py::object bind(const Program& program, size_t inputs, py::object empty, py::object queue,
                std::vector<py::tuple> layouts, size_t outputs, py::list raw) {
  BoundProgram bound{program, inputs, empty, queue, layouts, outputs, raw};
  for (const py::tuple& layout : layouts) bound.bytes.push_back(BoundProgram::bytes_of(layout));
  return function_of_tensors(std::move(bound));
}

// What `bind` made the function of, or null.
const BoundProgram* bound_program(PyObject* function) {
  const auto ours = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<BoundProgram>));
  if (!PyCFunction_Check(function) || PyCFunction_GET_FUNCTION(function) != ours) return nullptr;
  return static_cast<BoundProgram*>(PyCapsule_GetPointer(PyCFunction_GET_SELF(function), nullptr));
}

py::object sequence(size_t inputs, size_t slots, std::vector<Sequence::Step> steps, Sequence::Slots results) {
  std::vector<const BoundProgram*> bound;
  for (const Sequence::Step& step : steps) bound.push_back(bound_program(std::get<0>(step).ptr()));
  return function_of_tensors(Sequence(inputs, slots, std::move(steps), std::move(bound), results));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  reader = new TensorReader;
  module.def("signer", [](std::vector<Signer::Setting> settings, py::object precision, std::vector<py::object> plain) {
    return function_of_tensors(Signer{settings, precision, plain});
  });
  module.def("fingerprint", [](py::handle root, py::handle kept) { return Fingerprint(*reader, kept).of(root.ptr()); });
  module.def("sequence", &sequence);
  py::class_<Program>(module, "Program")
      .def(py::init<std::string, const std::vector<uintptr_t>&, uintptr_t>())
      .def("add_launch", &Program::add_launch)
      .def("add_call", &Program::add_call)
      .def("run", &run)
      .def("bind", &bind);
}

// Python bindings.
#include <malloc.h>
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

// Each step is the arguments of `add_call`, or of `add_launch` with something that has the function as its `handle`.
Program program_of(std::string label, const std::vector<uintptr_t>& entry_points, uintptr_t context, py::handle steps) {
  static PyObject* const handle = PyUnicode_InternFromString("handle");
  Program program(std::move(label), entry_points, context);
  for (const py::handle item : steps) {
    const auto step = item.cast<py::tuple>();
    const auto text = [&](size_t at) { return step[at].cast<std::string>(); };
    auto patches = step[step.size() - 1].cast<std::vector<Patch>>();
    if (step.size() == 3)
      program.add_call(text(0), text(1), std::move(patches));
    else
      program.add_launch(text(0), step[1].attr(handle).cast<uintptr_t>(), step[2].cast<std::array<unsigned, 3>>(),
                         step[3].cast<unsigned>(), step[4].cast<unsigned>(), step[5].cast<bool>(), text(6),
                         std::move(patches));
  }
  return program;
}

// A new size makes one for every step, so it takes a single call. The tuples are those of runtime/executable.py.
py::object bound(std::string label, const py::tuple& target, const py::tuple& binding) {
  Program program =
      program_of(std::move(label), target[0].cast<std::vector<uintptr_t>>(), target[1].cast<uintptr_t>(), binding[0]);
  BoundProgram made{std::move(program),
                    binding[1].cast<size_t>(),
                    target[2],
                    target[3],
                    binding[2].cast<std::vector<py::tuple>>(),
                    binding[3].cast<size_t>(),
                    target[4]};
  for (const py::tuple& layout : made.layouts) made.bytes.push_back(BoundProgram::bytes_of(layout));
  return function_of_tensors(std::move(made));
}

// What `bound` made the function of, or null.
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

// What is kept for each size lies between the tensors of that size, and stops malloc from giving their pages back.
void release_free_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  reader = new TensorReader;
  module.def("signer", [](std::vector<Signer::Setting> settings, py::object precision, std::vector<py::object> plain) {
    return function_of_tensors(Signer{settings, precision, plain});
  });
  module.def("fingerprint", [](py::handle root, py::handle kept) { return Fingerprint(*reader, kept).of(root.ptr()); });
  module.def("sequence", &sequence);
  module.def("release_free_pages", &release_free_pages);
  module.def("bound", &bound);
  module.def("without_sizes", &Signer::without_sizes);
  py::class_<Program>(module, "Program").def(py::init(&program_of)).def("run", &run);
}

// A program bound to what allocates its outputs, as one Python call: tensors in, tensors out.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "launch/program.h"
#include "launch/tensors.h"

namespace convfind {

// The program's buffers are the inputs, then a new tensor `empty(*layout)` for each layout, and then null pointers.
// The first `outputs` of the new tensors are returned.
struct BoundProgram {
  Program program;
  size_t inputs;
  pybind11::object empty, queue;
  std::vector<pybind11::tuple> layouts;
  size_t outputs;

  pybind11::list operator()(const TensorReader& reader, PyObject* const* given, size_t count) const {
    namespace py = pybind11;
    if (count != inputs) throw py::type_error("a plan was given the wrong number of tensors");
    if (inputs + layouts.size() > Program::kMaxBuffers) throw py::value_error("too many buffers");
    py::object tensors[Program::kMaxBuffers];
    uintptr_t addresses[Program::kMaxBuffers] = {};
    for (size_t i = 0; i < inputs + layouts.size(); ++i) {
      tensors[i] = i < inputs ? py::reinterpret_borrow<py::object>(given[i])
                              : checked(PyObject_Call(empty.ptr(), layouts[i - inputs].ptr(), nullptr));
      addresses[i] = reader.address_of(tensors[i]);
    }
    const auto stream = checked(PyObject_CallNoArgs(queue.ptr())).cast<uintptr_t>();
    {
      py::gil_scoped_release released;
      program.run(stream, addresses, Program::kMaxBuffers);
    }
    py::list picked(outputs);
    for (size_t i = 0; i < outputs; ++i) picked[i] = tensors[inputs + i];
    return picked;
  }
};

}  // namespace convfind

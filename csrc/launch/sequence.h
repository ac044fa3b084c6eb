// Many plans, and the Python functions between them, as one Python call.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>
#include <vector>

#include "launch/tensors.h"

namespace convfind {

// Tensors sit in numbered slots: None in slot 0, then the inputs, then whatever the steps return. A step's function
// allocates its own outputs, and a slot is emptied after its last reader, so that torch's allocator reuses the memory.
struct Sequence {
  using Slots = std::vector<size_t>;
  // A function, the slots of its arguments, those of the list that it returns, and those that are dead afterwards.
  using Step = std::tuple<pybind11::object, Slots, Slots, Slots>;

  size_t inputs, slots;
  std::vector<Step> steps;
  Slots results;

  // Takes one list, and empties it: the caller's references would keep every input alive to the end.
  pybind11::list operator()(const TensorReader&, PyObject* const* given, size_t count) const {
    namespace py = pybind11;
    if (count != 1 || !PyList_Check(given[0]) || size_t(PyList_GET_SIZE(given[0])) != inputs)
      throw py::type_error("a program takes one list, with a tensor for each of its inputs");
    std::vector<py::object> held(slots);
    held.at(0) = py::none();
    for (size_t i = 0; i < inputs; ++i)
      held.at(i + 1) = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(given[0], i));
    if (PyList_SetSlice(given[0], 0, inputs, nullptr)) throw py::error_already_set();

    const auto read = [&](size_t slot) {
      if (!held.at(slot)) throw py::value_error("a program reads a tensor that does not exist");
      return py::handle(held[slot]);
    };
    std::vector<PyObject*> arguments;
    for (const auto& [function, reads, writes, dead] : steps) {
      arguments.clear();
      for (const size_t slot : reads) arguments.push_back(read(slot).ptr());
      py::object written = checked(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
      if (!PyList_Check(written.ptr()) || size_t(PyList_GET_SIZE(written.ptr())) != writes.size())
        throw py::type_error("a step must return a list, with a tensor for each of its outputs");
      for (size_t i = 0; i < writes.size(); ++i)
        held.at(writes[i]) = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(written.ptr(), i));
      for (const size_t slot : dead) held.at(slot) = py::object();
    }
    py::list picked(results.size());
    for (size_t i = 0; i < results.size(); ++i) picked[i] = read(results[i]);
    return picked;
  }
};

}  // namespace convfind

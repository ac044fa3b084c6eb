// A program bound to what allocates its outputs, as one Python call: tensors in, tensors out.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "launch/pool.h"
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
  pybind11::list raw;              // as `bare_buffer` takes it, or empty
  std::vector<size_t> bytes = {};  // of each layout

  static size_t bytes_of(const pybind11::tuple& layout) {
    const pybind11::tuple shape = layout[0], strides = layout[1];
    size_t last = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis].cast<size_t>() == 0) return 0;
      last += (shape[axis].cast<size_t>() - 1) * strides[axis].cast<size_t>();
    }
    static PyObject* const itemsize = PyUnicode_InternFromString("itemsize");
    return (last + 1) * layout[2].attr(itemsize).cast<size_t>();
  }

  // With a `pool`, it need not be a tensor.
  Buffer allocate(const TensorReader& reader, size_t number, Pool* pool) const {
    if (pool && bytes[number] && bytes[number] <= Pool::kMostBytes) return pool->take(reader, empty, bytes[number]);
    if (pool && bytes[number] && !raw.empty())
      return bare_buffer(raw, bytes[number], checked(PyObject_CallNoArgs(queue.ptr())));
    pybind11::object tensor = checked(PyObject_Call(empty.ptr(), layouts[number].ptr(), nullptr));
    return {tensor, reader.address_of(tensor)};
  }

  void run(const uintptr_t* addresses) const {
    const auto stream = checked(PyObject_CallNoArgs(queue.ptr())).cast<uintptr_t>();
    pybind11::gil_scoped_release released;
    program.run(stream, addresses, Program::kMaxBuffers);
  }

  void require_inputs(size_t count) const {
    if (count != inputs) throw pybind11::type_error("a plan was given the wrong number of tensors");
    if (inputs + layouts.size() > Program::kMaxBuffers) throw pybind11::value_error("too many buffers");
  }

  pybind11::list operator()(const TensorReader& reader, PyObject* const* given, size_t count) const {
    require_inputs(count);
    Buffer made[Program::kMaxBuffers];
    uintptr_t addresses[Program::kMaxBuffers] = {};
    for (size_t i = 0; i < inputs; ++i) addresses[i] = reader.address_of(given[i]);
    for (size_t i = 0; i < layouts.size(); ++i)
      addresses[inputs + i] = (made[i] = allocate(reader, i, nullptr)).address;
    run(addresses);
    pybind11::list picked(outputs);
    for (size_t i = 0; i < outputs; ++i) picked[i] = made[i].owner;
    return picked;
  }
};

}  // namespace convfind

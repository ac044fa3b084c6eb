// Many plans, and the Python functions between them, as one Python call.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>
#include <vector>

#include "launch/bound.h"

namespace convfind {

// Tensors sit in numbered slots: None in slot 0, then the inputs, then whatever the steps return. A step allocates its
// own outputs, and a slot is emptied after its last reader, so that torch's allocator reuses the memory.
class Sequence {
 public:
  using Slots = std::vector<size_t>;
  // A function, the slots of its arguments, those of the list that it returns, and those that are dead afterwards.
  using Step = std::tuple<pybind11::object, Slots, Slots, Slots>;

  // `bound` has, for each step, the program that its function runs, or null.
  Sequence(size_t inputs, size_t slots, std::vector<Step> steps, std::vector<const BoundProgram*> bound, Slots results)
      : inputs_(inputs), steps_(std::move(steps)), bound_(std::move(bound)), results_(results), is_seen_(slots) {
    for (const size_t slot : results_) is_seen_.at(slot) = true;
    for (size_t number = 0; number < steps_.size(); ++number)
      if (!bound_[number])
        for (const size_t slot : std::get<1>(steps_[number])) is_seen_.at(slot) = true;
  }

  // Takes one list, and empties it: the caller's references would keep every input alive to the end.
  pybind11::list operator()(const TensorReader& reader, PyObject* const* given, size_t count) const {
    namespace py = pybind11;
    if (count != 1 || !PyList_Check(given[0]) || size_t(PyList_GET_SIZE(given[0])) != inputs_)
      throw py::type_error("a program takes one list, with a tensor for each of its inputs");
    Held held(is_seen_.size());
    held.at(0).owner = py::none();
    for (size_t i = 0; i < inputs_; ++i)
      held.at(i + 1).owner = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(given[0], i));
    if (PyList_SetSlice(given[0], 0, inputs_, nullptr)) throw py::error_already_set();

    Pool pool;
    for (size_t number = 0; number < steps_.size(); ++number) {
      const auto& [function, reads, writes, dead] = steps_[number];
      bound_[number] ? launch(reader, *bound_[number], reads, writes, held, pool) : call(function, reads, writes, held);
      for (const size_t slot : dead) held.at(slot) = {};
    }
    py::list picked(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) picked[i] = read(held, results_[i]).owner;
    return picked;
  }

 private:
  using Held = std::vector<Buffer>;  // an address is zero until it is first needed
  static constexpr const char* kWrongOutputs = "a step must return a list, with a tensor for each of its outputs";

  static Buffer& read(Held& held, size_t slot) {
    if (!held.at(slot).owner) throw pybind11::value_error("a program reads a tensor that does not exist");
    return held[slot];
  }

  void launch(const TensorReader& reader, const BoundProgram& step, const Slots& reads, const Slots& writes, Held& held,
              Pool& pool) const {
    step.require_inputs(reads.size());
    if (writes.size() != step.outputs) throw pybind11::type_error(kWrongOutputs);
    Buffer made[Program::kMaxBuffers];
    uintptr_t addresses[Program::kMaxBuffers] = {};
    for (size_t i = 0; i < reads.size(); ++i) {
      Buffer& input = read(held, reads[i]);
      addresses[i] = input.address = input.address ? input.address : reader.address_of(input.owner);
    }
    for (size_t i = 0; i < step.layouts.size(); ++i) {
      made[i] = step.allocate(reader, i, i < writes.size() && is_seen_.at(writes[i]) ? nullptr : &pool);
      addresses[reads.size() + i] = made[i].address;
    }
    step.run(addresses);
    for (size_t i = 0; i < writes.size(); ++i) held.at(writes[i]) = std::move(made[i]);
  }

  static void call(pybind11::handle function, const Slots& reads, const Slots& writes, Held& held) {
    namespace py = pybind11;
    std::vector<PyObject*> arguments;
    for (const size_t slot : reads) arguments.push_back(read(held, slot).owner.ptr());
    py::object written = checked(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
    if (!PyList_Check(written.ptr()) || size_t(PyList_GET_SIZE(written.ptr())) != writes.size())
      throw py::type_error(kWrongOutputs);
    for (size_t i = 0; i < writes.size(); ++i)
      held.at(writes[i]) = {py::reinterpret_borrow<py::object>(PyList_GET_ITEM(written.ptr(), i))};
  }

  size_t inputs_;
  std::vector<Step> steps_;
  std::vector<const BoundProgram*> bound_;
  Slots results_;
  std::vector<bool> is_seen_;  // by Python, so that it must be a tensor
};

}  // namespace convfind

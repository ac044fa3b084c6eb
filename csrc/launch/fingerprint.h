// What a tree of modules holds, read in one pass.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

#include "launch/tensors.h"

namespace convfind {

// Bytes that are equal for two states of a module only if, in it and in every module under it, these are the same:
//  - the class, and the name and type of each attribute;
//  - each attribute that is None, a number, a string or a tuple of those, and the length of each that is a dict;
//  - which parameters and buffers there are, their type, device, shape and strides, and whether they need a gradient.
// Objects are known by their addresses, so those that are put into `kept` must live as long as the bytes do.
class Fingerprint {
 public:
  // `kept` is a list or None.
  Fingerprint(const TensorReader& reader, pybind11::handle kept) : reader_(reader), kept_(kept) {
    words_.reserve(1 << 14);
  }

  // None if a tensor cannot be read.
  pybind11::object of(PyObject* module) {
    if (add_module(module, 0)) return pybind11::bytes(reinterpret_cast<char*>(words_.data()), 8 * words_.size());
    PyErr_Clear();
    return pybind11::none();
  }

 private:
  static constexpr int kMostDepth = 100;  // which ends a cycle

  static bool is_scalar(PyObject* value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyUnicode_CheckExact(value);
  }
  static bool is_constant(PyObject* value) {
    if (!PyTuple_CheckExact(value)) return is_scalar(value);
    PyObject** items = PySequence_Fast_ITEMS(value);
    return std::all_of(items, items + PyTuple_GET_SIZE(value), is_scalar);
  }

  void add(PyObject* object) {
    words_.push_back(reinterpret_cast<int64_t>(object));
    if (!kept_.is_none() && PyList_Append(kept_.ptr(), object)) throw pybind11::error_already_set();
  }
  void add_type(PyObject* object) { add(reinterpret_cast<PyObject*>(Py_TYPE(object))); }

  bool add_module(PyObject* module, int depth) {
    static PyObject *const modules = PyUnicode_InternFromString("_modules"),
                           *const parameters = PyUnicode_InternFromString("_parameters"),
                           *const buffers = PyUnicode_InternFromString("_buffers");
    const auto attributes = pybind11::reinterpret_steal<pybind11::object>(PyObject_GenericGetDict(module, nullptr));
    if (!attributes || depth > kMostDepth) return false;
    add_type(module);
    words_.push_back(PyDict_GET_SIZE(attributes.ptr()));
    PyObject *name, *value;
    for (Py_ssize_t place = 0; PyDict_Next(attributes.ptr(), &place, &name, &value);) {
      add(name);
      add_type(value);
      if (PyDict_Check(value))
        words_.push_back(PyDict_GET_SIZE(value));
      else if (is_constant(value))
        add(value);
      else
        words_.push_back(0);
    }
    for (PyObject* const table_name : {parameters, buffers, modules}) {
      PyObject* const table = PyDict_GetItemWithError(attributes.ptr(), table_name);
      if (!table || !PyDict_Check(table)) return false;
      for (Py_ssize_t place = 0; PyDict_Next(table, &place, &name, &value);) {
        add(name);
        if (value == Py_None)
          add(value);
        else if (!(table_name == modules ? add_module(value, depth + 1) : add_tensor(value)))
          return false;
      }
    }
    return true;
  }

  bool add_tensor(PyObject* tensor) {
    static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
    TensorFacts facts;
    if (!reader_.read(tensor, facts)) return false;
    add_type(tensor);
    const bool learns = checked(PyObject_GetAttr(tensor, requires_grad)).ptr() == Py_True;
    // Its address only says which tensors are one, so it need not be kept.
    words_.insert(words_.end(), {reinterpret_cast<int64_t>(tensor), facts.device_type, facts.device_index, facts.dtype,
                                 learns, facts.rank});
    words_.insert(words_.end(), facts.shape, facts.shape + facts.rank);
    words_.insert(words_.end(), facts.strides, facts.strides + facts.rank);
    return true;
  }

  const TensorReader& reader_;
  pybind11::handle kept_;
  std::vector<int64_t> words_;
};

}  // namespace convfind

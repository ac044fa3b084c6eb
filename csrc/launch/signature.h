// The dispatcher's cache keys.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <memory>
#include <tuple>
#include <vector>

#include "launch/tensors.h"

namespace convfind {

// Gives bytes that are equal for two lists of tensors exactly when one plan serves both, or None if any cannot be read.
// They end with the hash of what `precision` and each of `settings` return now.
//
// With `plain` types it describes a whole call: it takes only tensors of exactly those types, tells whether each needs
// a gradient, and also takes ints, strings, and short tuples and lists of ints.
struct Signer {
  static constexpr size_t kMostRank = 5;
  // A function, its arguments, and how many of the following settings count only if it returns True.
  using Setting = std::tuple<pybind11::object, pybind11::tuple, size_t>;
  std::vector<Setting> settings;
  pybind11::object precision;  // a function, asked only about float32 tensors, or None
  std::vector<pybind11::object> plain;
  pybind11::object is_neg = checked(PyUnicode_InternFromString("is_neg"));
  pybind11::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));

  pybind11::object operator()(const TensorReader& reader, PyObject* const* arguments, size_t count) const {
    const std::unique_ptr<int64_t[]> owner(new int64_t[count * (2 + 2 * kMostRank) + settings.size() + 1]);
    int64_t *const words = owner.get(), *end = words;
    bool has_float32 = false;
    for (size_t i = 0; i < count; ++i) {
      if (arguments[i] == Py_None) {
        *end++ = kNone;
      } else if (!(is_taken_as_tensor(arguments[i]) ? add_tensor(reader, arguments[i], end, has_float32)
                                                    : add_option(arguments[i], end))) {
        PyErr_Clear();
        return pybind11::none();
      }
    }
    if (has_float32 && !precision.is_none()) *end++ = pybind11::hash(checked(PyObject_CallNoArgs(precision.ptr())));
    for (size_t i = 0; i < settings.size(); ++i) {
      const auto& [function, given, followers] = settings[i];
      const pybind11::object value = checked(PyObject_Call(function.ptr(), given.ptr(), nullptr));
      *end++ = pybind11::hash(value);
      if (value.ptr() != Py_True) i += followers;
    }
    return pybind11::bytes(reinterpret_cast<char*>(words), (end - words) * sizeof(int64_t));
  }

  // What is left of such bytes without the shape and strides of the first argument, if that is a tensor.
  static pybind11::bytes without_sizes(std::string key) {
    int64_t first[2] = {kNone, 0};
    key.copy(reinterpret_cast<char*>(first), sizeof(first));
    return first[0] < 0 ? key : key.erase(sizeof(first), 2 * sizeof(int64_t) * (first[1] >> 8 & 0xff));
  }

 private:
  // An argument's first word. A tensor's is never negative.
  enum : int64_t { kNone = -1, kInt = -2, kString = -3, kSequence = -4 };

  bool is_taken_as_tensor(PyObject* argument) const {
    const auto is_its_type = [&](const pybind11::object& type) { return type.is(pybind11::type::handle_of(argument)); };
    return plain.empty() || std::any_of(plain.begin(), plain.end(), is_its_type);
  }

  bool add_tensor(const TensorReader& reader, PyObject* tensor, int64_t*& end, bool& has_float32) const {
    TensorFacts facts;
    if (!reader.read(tensor, facts) || size_t(facts.rank) > kMostRank) return false;
    if (!facts.data) return false;  // a zero tensor, an empty one, or one whose memory has been freed
    has_float32 |= facts.dtype == TensorFacts::kFloat32;
    const bool negated = checked(PyObject_CallMethodNoArgs(tensor, is_neg.ptr())).ptr() == Py_True;
    const bool learns = !plain.empty() && checked(PyObject_GetAttr(tensor, requires_grad.ptr())).ptr() == Py_True;
    *end++ = int64_t(facts.device_type) << 32 | uint32_t(facts.device_index);
    *end++ = int64_t(facts.dtype) << 16 | facts.rank << 8 | learns << 5 | negated << 4 | facts.address() % 16;
    end = std::copy_n(facts.strides, facts.rank, std::copy_n(facts.shape, facts.rank, end));
    return true;
  }

  static bool add_option(PyObject* option, int64_t*& end) {
    if (PyUnicode_CheckExact(option)) {
      *end++ = kString, *end++ = pybind11::hash(option);
      return true;
    }
    if (!PyTuple_CheckExact(option) && !PyList_CheckExact(option)) {
      *end++ = kInt;
      return add_int(option, end);
    }
    const size_t length = PySequence_Fast_GET_SIZE(option);
    PyObject** items = PySequence_Fast_ITEMS(option);
    *end++ = kSequence - int64_t(length);
    return length <= kMostRank && std::all_of(items, items + length, [&](PyObject* one) { return add_int(one, end); });
  }

  static bool add_int(PyObject* value, int64_t*& end) {
    int overflow = !PyLong_CheckExact(value);
    if (!overflow) *end++ = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
  }
};

}  // namespace convfind

// The dispatcher's cache key.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

#include "launch/tensors.h"

namespace convfind {

// Gives bytes that are equal for two lists of tensors exactly when one plan serves both, or None if any cannot be read.
// They end with the hash of what each of `settings`, a function and its arguments, returns now.
struct Signer {
  static constexpr size_t kMostRank = 5, kMostTensors = 12, kMostSettings = 8;
  std::vector<std::pair<pybind11::object, pybind11::tuple>> settings;
  pybind11::object is_neg = checked(PyUnicode_InternFromString("is_neg"));

  pybind11::object operator()(const TensorReader& reader, PyObject* const* tensors, size_t count) const {
    int64_t words[kMostTensors * (2 + 2 * kMostRank) + kMostSettings], *end = words;
    if (count > kMostTensors || settings.size() > kMostSettings) return pybind11::none();
    for (size_t i = 0; i < count; ++i) {
      if (tensors[i] == Py_None) {
        *end++ = -1;
        continue;
      }
      TensorFacts facts;
      if (!reader.read(tensors[i], facts) || size_t(facts.rank) > kMostRank) {
        PyErr_Clear();
        return pybind11::none();
      }
      const bool negated = checked(PyObject_CallMethodNoArgs(tensors[i], is_neg.ptr())).ptr() == Py_True;
      *end++ = int64_t(facts.device_type) << 32 | facts.device_index;
      *end++ = int64_t(facts.dtype) << 16 | facts.rank << 8 | negated << 4 | facts.address() % 16;
      end = std::copy_n(facts.strides, facts.rank, std::copy_n(facts.shape, facts.rank, end));
    }
    for (const auto& [function, arguments] : settings)
      *end++ = pybind11::hash(checked(PyObject_Call(function.ptr(), arguments.ptr(), nullptr)));
    return pybind11::bytes(reinterpret_cast<char*>(words), (end - words) * sizeof(int64_t));
  }
};

}  // namespace convfind

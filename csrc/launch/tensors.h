// Reads torch tensors through DLPack's C exchange table, which costs far less than their Python attributes and needs
// no libtorch. The structs restate the ABI of DLPack 1.x.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace convfind {

// Takes over a new reference from Python's C API, or throws the error that a null one stands for.
inline pybind11::object checked(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

struct TensorFacts {
  static constexpr uint32_t kFloat32 = 2 | 32 << 8 | 1 << 16;  // code, bits and lanes

  char* data;
  int32_t device_type, device_index, rank;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }
};

class TensorReader {
 public:
  TensorReader() : type_(from_torch("Tensor")), byte_type_(from_torch("uint8")) {
    table_ = type_.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>().get_pointer<Table>();
    if (table_->major_version != 1) throw pybind11::import_error("torch_convfind needs a torch that speaks DLPack 1");
  }

  // False, with a Python error set, for anything but a tensor with strides and an address.
  bool read(pybind11::handle tensor, TensorFacts& facts) const {
    if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())))
      return table_->describe(tensor.ptr(), &facts) == 0;
    PyErr_SetString(PyExc_TypeError, "a buffer must be a tensor");
    return false;
  }

  // Zero for None.
  uintptr_t address_of(pybind11::handle tensor) const {
    TensorFacts facts{};
    if (!tensor.is_none() && !read(tensor, facts)) throw pybind11::error_already_set();
    return facts.address();
  }

  pybind11::handle byte_type() const { return byte_type_; }

 private:
  static pybind11::handle from_torch(const char* name) {
    return pybind11::object(pybind11::module_::import("torch").attr(name)).release();
  }

  struct Table {
    uint32_t major_version, minor_version;
    void *older, *allocate, *export_tensor, *import_tensor;
    int (*describe)(void* tensor, TensorFacts* facts);
  };

  pybind11::handle type_, byte_type_;
  const Table* table_;
};

}  // namespace convfind

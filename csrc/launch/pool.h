// Small buffers that only kernels see, cut from a few tensors. A tensor of its own costs the host as much as a launch.
#pragma once

#include <pybind11/pybind11.h>

#include "launch/tensors.h"

namespace convfind {

// A tensor or None, bare memory, or some bytes of a tensor, which then lives as long as any of its pieces.
struct Buffer {
  pybind11::object owner;
  uintptr_t address = 0;
};

// Memory with no tensor round it for the host to make and destroy. `raw` holds the allocator's
// `allocate(bytes, stream)` and `free(address)`, and the second must outlive the buffer.
inline Buffer bare_buffer(const pybind11::list& raw, size_t bytes, pybind11::handle stream) {
  const pybind11::int_ size(bytes);
  PyObject* const arguments[] = {size.ptr(), stream.ptr()};
  const pybind11::object address = checked(PyObject_Vectorcall(PyList_GET_ITEM(raw.ptr(), 0), arguments, 2, nullptr));
  void* const memory = PyLong_AsVoidPtr(address.ptr());
  pybind11::object owner = checked(PyCapsule_New(memory, nullptr, [](PyObject* capsule) {
    const pybind11::error_scope pending;
    const pybind11::int_ freed(reinterpret_cast<uintptr_t>(PyCapsule_GetPointer(capsule, nullptr)));
    Py_XDECREF(PyObject_CallOneArg(static_cast<PyObject*>(PyCapsule_GetContext(capsule)), freed.ptr()));
  }));
  PyCapsule_SetContext(owner.ptr(), PyList_GET_ITEM(raw.ptr(), 1));
  return {owner, reinterpret_cast<uintptr_t>(memory)};
}

// For one run on one stream.
class Pool {
 public:
  static constexpr size_t kMostBytes = 256 << 10;

  // `empty(shape, strides, dtype)` allocates on the device.
  Buffer take(const TensorReader& reader, pybind11::handle empty, size_t bytes) {
    namespace py = pybind11;
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > left_) {
      next_.owner = empty(py::make_tuple(kBlockBytes), py::make_tuple(1), reader.byte_type());
      next_.address = reader.address_of(next_.owner);
      left_ = kBlockBytes;
    }
    const Buffer taken = next_;
    next_.address += bytes;
    left_ -= bytes;
    return taken;
  }

 private:
  static constexpr size_t kAlignment = 512, kBlockBytes = 1 << 20;  // as torch's allocator has for small tensors

  Buffer next_;
  size_t left_ = 0;
};

}  // namespace convfind

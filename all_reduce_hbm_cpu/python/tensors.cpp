#include "tensors.h"

namespace arh {
namespace {

// Held for good, as the modules that they come from are.
struct Torch {
  PyObject *tensor_type, *parameter_type, *exchange, *guards, *flags;
  PyObject *is_grad_enabled, *increment_versions, *empty_strided;
  PyObject *is_neg, *storage_offset, *requires_grad_name, *dtype_name;
  DLPackDLTensorFromPyObjectNoSync view;
} torch;

// Whether a call's result is false or zero. An error counts as not.
bool is_off(PyObject* result) {
  const Owned owned(result);
  return result && (result == Py_False || PyObject_IsTrue(result) == 0);
}

// In a view of freed storage, the address is just the view's offset. No offset reaches 16 TiB.
bool has_memory(PyObject* object, const DLTensor& tensor) {
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data);
  if (address >> 44) return true;
  const Owned offset(PyObject_CallFunctionObjArgs(torch.storage_offset, object, nullptr));
  return offset && address > PyLong_AsUnsignedLongLongMask(offset) * tensor.dtype.bits / 8;
}

}  // namespace

PyObject* use_torch(PyObject*, PyObject* args, PyObject* keywords) {
  static const char* names[] = {
      "tensor_type",     "parameter_type",     "exchange",      "guards", "flags",
      "is_grad_enabled", "increment_versions", "empty_strided", nullptr};
  Torch given;
  if (!PyArg_ParseTupleAndKeywords(
          args, keywords, "OOOO!O!OOO", const_cast<char**>(names), &given.tensor_type,
          &given.parameter_type, &given.exchange, &PyTuple_Type, &given.guards, &PyTuple_Type,
          &given.flags, &given.is_grad_enabled, &given.increment_versions, &given.empty_strided))
    return nullptr;
  const auto* table = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(given.exchange, "dlpack_exchange_api"));
  if (!table) return nullptr;
  if (table->header.version.major != 1 || !table->dltensor_from_py_object_no_sync)
    return PyErr_Format(PyExc_ValueError, "an unknown DLPack exchange table");
  given.view = table->dltensor_from_py_object_no_sync;
  if (!(given.is_neg = PyObject_GetAttrString(given.tensor_type, "is_neg")) ||
      !(given.storage_offset = PyObject_GetAttrString(given.tensor_type, "storage_offset")) ||
      !(given.requires_grad_name = PyUnicode_InternFromString("requires_grad")) ||
      !(given.dtype_name = PyUnicode_InternFromString("dtype")) || !PyDict_Copy(keywords))
    return nullptr;
  torch = given;  // The copy of the keywords keeps the borrowed ones alive.
  Py_RETURN_NONE;
}

bool torch_is_plain() {
  if (!torch.view) return false;
  for (Py_ssize_t i = 0, size = PyTuple_Size(torch.guards); i < size; ++i)
    if (!is_off(call(PyTuple_GetItem(torch.guards, i)))) return false;
  for (Py_ssize_t i = 0, size = PyTuple_Size(torch.flags); i < size; ++i) {
    PyObject* const flag = PyTuple_GetItem(torch.flags, i);  // (variables, name, value at rest)
    if (PyDict_GetItemWithError(PyTuple_GetItem(flag, 0), PyTuple_GetItem(flag, 1)) !=
        PyTuple_GetItem(flag, 2))
      return false;
  }
  return true;
}

bool read_plain(PyObject* object, DLTensor& tensor, Memory& memory, bool gaps) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if ((type != torch.tensor_type && type != torch.parameter_type) ||
      torch.view(object, &tensor) != 0 || tensor.device.device_type != kDLCPU ||
      !has_memory(object, tensor))
    return false;
  int64_t elements = 1;
  for (int32_t dim = tensor.ndim; dim-- > 0; elements *= tensor.shape[dim])
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != elements &&
        !(gaps && tensor.ndim == 2 && dim == 0 && tensor.strides[0] > elements))
      return false;
  memory = {static_cast<char*>(tensor.data) + tensor.byte_offset,
            static_cast<size_t>(elements) * tensor.dtype.bits * tensor.dtype.lanes / 8};
  return is_off(PyObject_CallFunctionObjArgs(torch.is_neg, object, nullptr)) &&
         (is_off(PyObject_GetAttr(object, torch.requires_grad_name)) ||
          is_off(call(torch.is_grad_enabled)));
}

PyObject* new_tensor(PyObject* layout, char*& start) {
  PyObject* made = PyObject_CallObject(torch.empty_strided, layout);
  DLTensor tensor;
  if (made && torch.view(made, &tensor) != 0) Py_CLEAR(made);
  if (made) start = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return made;
}

bool increment_version(PyObject* object) {
  const Owned tensors(PyTuple_Pack(1, object));
  return tensors && Owned(PyObject_CallFunctionObjArgs(torch.increment_versions,
                                                       static_cast<PyObject*>(tensors), nullptr));
}

PyObject* dtype_of(PyObject* object) { return PyObject_GetAttr(object, torch.dtype_name); }

}  // namespace arh

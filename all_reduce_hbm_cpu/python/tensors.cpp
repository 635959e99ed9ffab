#include "tensors.h"

namespace arh {
namespace {

constexpr Py_ssize_t kMostChecks = 4;

// A function without arguments. One that is written in C is called without Python's help.
class Getter {
 public:
  Getter() = default;
  explicit Getter(PyObject* function) : self_(function) {
    if (!PyCFunction_Check(function) || PyCFunction_GetFlags(function) != METH_NOARGS) return;
    native_ = PyCFunction_GetFunction(function);
    self_ = PyCFunction_GetSelf(function);
  }
  PyObject* operator()() const { return native_ ? native_(self_, nullptr) : call(self_); }

 private:
  PyCFunction native_ = nullptr;
  PyObject* self_ = nullptr;
};

// A module's variable, and its value while nothing watches.
struct Flag {
  PyObject *variables, *name, *at_rest;
};

// Held for good, as the modules that they come from are.
struct Torch {
  PyObject *tensor_type, *parameter_type, *exchange;
  Getter guards[kMostChecks];
  Flag flags[kMostChecks];
  Py_ssize_t guard_count, flag_count;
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
  PyObject *guards, *flags;
  if (!PyArg_ParseTupleAndKeywords(
          args, keywords, "OOOO!O!OOO", const_cast<char**>(names), &given.tensor_type,
          &given.parameter_type, &given.exchange, &PyTuple_Type, &guards, &PyTuple_Type, &flags,
          &given.is_grad_enabled, &given.increment_versions, &given.empty_strided))
    return nullptr;
  given.guard_count = PyTuple_Size(guards);
  given.flag_count = PyTuple_Size(flags);
  if (std::max(given.guard_count, given.flag_count) > kMostChecks)
    return PyErr_Format(PyExc_ValueError, "too many guards or flags");
  for (Py_ssize_t i = 0; i < given.guard_count; ++i)
    given.guards[i] = Getter(PyTuple_GetItem(guards, i));
  for (Py_ssize_t i = 0; i < given.flag_count; ++i) {
    auto& [variables, name, at_rest] = given.flags[i];
    if (!PyArg_UnpackTuple(PyTuple_GetItem(flags, i), "flag", 3, 3, &variables, &name, &at_rest))
      return nullptr;
  }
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
  for (Py_ssize_t i = 0; i < torch.guard_count; ++i)
    if (!is_off(torch.guards[i]())) return false;
  for (Py_ssize_t i = 0; i < torch.flag_count; ++i) {
    const auto [variables, name, at_rest] = torch.flags[i];
    if (PyDict_GetItemWithError(variables, name) != at_rest) return false;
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

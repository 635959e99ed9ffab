// Runs a call that is like one that Python has already checked and routed; replay.py says why.
//
// A call's *key* spells out its options, and the dtype and shape of each of its tensors. Tensors
// are read through DLPack's C exchange table, which needs no torch headers. Whatever is unusual
// has no key or fails a guard, and so returns None.
#include "replay.h"

#include <cstring>

namespace arh {
namespace {

// The layouts of DLPack 1.x's DLTensor and DLPackExchangeAPI, as far as they are used.
struct DlTensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DlExchange {
  uint32_t major, minor;
  void* unused[4];
  int (*view)(void* object, DlTensor* tensor);
};
constexpr int32_t kDlCpu = 1;

// The two tuples that replay.py builds.
enum Setup {
  kTensor,
  kParameter,
  kExchange,
  kEntries,
  kGroups,
  kGuards,
  kFlags,
  kGradEnabled,
  kBumpVersion,
  kRequiresGrad,
  kDtype,
  kIsNeg,
  kStorageOffset,
  kSetupSize
};
enum Entry {
  kEngine,
  kPlan,
  kAllocate,
  kLayout,
  kOwner,
  kAcquire,
  kRelease,
  kPending,
  kFail,
  kBumps
};
enum Argument { kOptions, kIn, kOut, kResidual, kWeight, kArguments };

struct Replays {
  PyObject base;
  PyObject* setup;
  PyObject* field[kSetupSize];  // borrowed from `setup`
  const DlExchange* exchange;
  unsigned long long count;
};

// An owned reference, which may be null.
class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

// Whether a call's result is false or zero. An error counts as not.
bool is_off(PyObject* result) {
  const Owned owned(result);
  return result && (result == Py_False || PyObject_IsTrue(result) == 0);
}

struct Memory {
  char* start = nullptr;
  size_t bytes = 0;
};

class Key {
 public:
  explicit Key(const Replays& replays) : replays_(replays) {}

  Memory memory[kArguments];

  // Returns null, perhaps with an exception set, if the call has no key.
  PyObject* of(PyObject* const* args) {
    bool plain = add_option(args[kOptions]);
    for (size_t i = kIn; plain && i < kArguments; ++i) {
      if (args[i] == Py_None) {
        plain = add('N');
      } else if (i == kOut && args[i] == args[kIn]) {
        plain = add('=');
        memory[kOut] = memory[kIn];
      } else {
        plain = add_tensor(args[i], memory[i]);
      }
    }
    return plain ? PyBytes_FromStringAndSize(text_, static_cast<Py_ssize_t>(length_)) : nullptr;
  }

 private:
  bool add(const void* data, size_t bytes) {
    if (bytes > sizeof text_ - length_) return false;
    std::memcpy(text_ + length_, data, bytes);
    length_ += bytes;
    return true;
  }

  template <class T>
  bool add(T value) {
    return add(&value, sizeof value);
  }

  bool add_option(PyObject* option) {
    if (option == Py_None) return add('N');
    if (PyBool_Check(option)) return add(option == Py_True ? 'T' : 'F');
    if (PyFloat_CheckExact(option)) return add('f') && add(PyFloat_AsDouble(option));
    if (PyLong_CheckExact(option)) {
      int overflow;
      const long value = PyLong_AsLongAndOverflow(option, &overflow);
      const auto narrow = static_cast<int32_t>(value);
      return !overflow && value == narrow && add('i') && add(narrow);
    }
    if (PyUnicode_CheckExact(option)) {
      Py_ssize_t bytes;
      const char* text = PyUnicode_AsUTF8AndSize(option, &bytes);
      return text && bytes < 128 && add('s') && add(static_cast<char>(bytes)) &&
             add(text, static_cast<size_t>(bytes));
    }
    if (PyTuple_CheckExact(option)) return add_items(option);
    if (PyList_CheckExact(option) || PyRange_Check(option)) {
      const Owned items(PySequence_Tuple(option));
      return items && add_items(items);
    }
    return add('@') && add(option);  // replay.py forgets everything before such an object dies.
  }

  bool add_items(PyObject* tuple) {
    if (!add('(')) return false;
    for (Py_ssize_t i = 0, size = PyTuple_Size(tuple); i < size; ++i)
      if (!add_option(PyTuple_GetItem(tuple, i))) return false;
    return add(')');
  }

  // In a view of freed storage, the address is just the view's offset. No offset reaches 16 TiB.
  bool has_memory(PyObject* object, const DlTensor& tensor) const {
    const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data);
    if (address >> 44) return true;
    const Owned offset(
        PyObject_CallFunctionObjArgs(replays_.field[kStorageOffset], object, nullptr));
    return offset && address > PyLong_AsUnsignedLongLongMask(offset) * tensor.type_bits / 8;
  }

  bool add_tensor(PyObject* object, Memory& found) {
    PyObject* const* field = replays_.field;
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    DlTensor tensor;
    if ((type != field[kTensor] && type != field[kParameter]) ||
        replays_.exchange->view(object, &tensor) != 0 || tensor.device_type != kDlCpu ||
        !has_memory(object, tensor))
      return false;
    int64_t elements = 1;
    for (int32_t dim = tensor.ndim; dim-- > 0; elements *= tensor.shape[dim])
      if (tensor.shape[dim] != 1 && tensor.strides[dim] != elements) return false;
    found = {tensor.data + tensor.byte_offset,
             static_cast<size_t>(elements) * tensor.type_bits * tensor.type_lanes / 8};
    if (tensor.type_bits <= 8) {  // DLPack cannot tell uint8 from uint4, for one.
      const Owned dtype(PyObject_GetAttr(object, field[kDtype]));
      if (!dtype || !add('d') || !add(static_cast<PyObject*>(dtype))) return false;
    }
    return add('t') && add(&tensor.ndim, 8) &&  // With the dtype, which follows it.
           add(tensor.shape, static_cast<size_t>(tensor.ndim) * sizeof(int64_t)) &&
           is_off(PyObject_CallFunctionObjArgs(field[kIsNeg], object, nullptr)) &&
           (is_off(PyObject_GetAttr(object, field[kRequiresGrad])) ||
            is_off(PyObject_CallNoArgs(field[kGradEnabled])));
  }

  const Replays& replays_;
  char text_[2048];
  size_t length_ = 0;
};

// Whether nothing in torch is watching: each guard returns false, and each flag is at rest.
bool torch_is_plain(const Replays& replays) {
  PyObject *guards = replays.field[kGuards], *flags = replays.field[kFlags];
  for (Py_ssize_t i = 0, size = PyTuple_Size(guards); i < size; ++i)
    if (!is_off(PyObject_CallNoArgs(PyTuple_GetItem(guards, i)))) return false;
  for (Py_ssize_t i = 0, size = PyTuple_Size(flags); i < size; i += 3)
    if (PyDict_GetItem(PyTuple_GetItem(flags, i), PyTuple_GetItem(flags, i + 1)) !=
        PyTuple_GetItem(flags, i + 2))
      return false;
  return true;
}

bool group_is_live(const Replays& replays, PyObject* entry) {
  const Owned owner(PyObject_CallNoArgs(PyTuple_GetItem(entry, kOwner)));
  return owner && PyDict_Contains(replays.field[kGroups], owner) == 1;
}

PyObject* new_output(const Replays& replays, PyObject* entry, char*& start) {
  PyObject* out =
      PyObject_CallObject(PyTuple_GetItem(entry, kAllocate), PyTuple_GetItem(entry, kLayout));
  DlTensor tensor;
  if (out && replays.exchange->view(out, &tensor) != 0) Py_CLEAR(out);
  if (out) start = tensor.data + tensor.byte_offset;
  return out;
}

// Returns the engine's verdict, or None if it is another call's turn.
PyObject* run_in_turn(Replays& replays, PyObject* entry, const Plan& plan, const Buffers& buffers) {
  const Owned locked(
      PyObject_CallFunctionObjArgs(PyTuple_GetItem(entry, kAcquire), Py_False, nullptr));
  if (locked != Py_True) return locked ? Py_NewRef(Py_None) : nullptr;
  const bool next = PyObject_Size(PyTuple_GetItem(entry, kPending)) == 0;
  replays.count += next;
  PyObject* verdict = next ? execute(engine_of(PyTuple_GetItem(entry, kEngine)), plan, buffers)
                           : Py_NewRef(Py_None);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallNoArgs(PyTuple_GetItem(entry, kRelease)));
  PyErr_Restore(type, error, traceback);
  return verdict;
}

PyObject* run_entry(Replays& replays, PyObject* entry, PyObject* const* args,
                    const Memory* memory) {
  Plan plan;
  if (!unpack(PyTuple_GetItem(entry, kPlan), &plan, sizeof plan)) return nullptr;
  Buffers buffers = {memory[kIn].start, memory[kOut].start, memory[kResidual].start,
                     memory[kWeight].start, nullptr};
  const bool given = args[kOut] != Py_None, norms = plan.kind == Kind::all_reduce_rmsnorm;
  const Owned out(given ? Py_NewRef(args[kOut]) : new_output(replays, entry, buffers.out));
  const Owned normed(norms && out ? new_output(replays, entry, buffers.normed) : nullptr);
  if (!out || (norms && !normed)) return nullptr;

  const Owned verdict(run_in_turn(replays, entry, plan, buffers));
  if (verdict == Py_False)  // `fail` raises.
    return PyObject_CallFunctionObjArgs(PyTuple_GetItem(entry, kFail),
                                        PyTuple_GetItem(entry, kPlan), nullptr);
  if (verdict != Py_True) return Py_XNewRef(static_cast<PyObject*>(verdict));
  if (PyTuple_GetItem(entry, kBumps) == Py_True) {
    const Owned tensors(PyTuple_Pack(1, args[kOut]));
    if (!tensors || !Owned(PyObject_CallFunctionObjArgs(replays.field[kBumpVersion],
                                                        static_cast<PyObject*>(tensors), nullptr)))
      return nullptr;
  }
  return norms ? PyTuple_Pack(2, static_cast<PyObject*>(normed), static_cast<PyObject*>(out))
               : Py_NewRef(static_cast<PyObject*>(out));
}

PyObject* none_despite_errors() {
  PyErr_Clear();
  Py_RETURN_NONE;
}

template <bool running>
PyObject* with_key(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  Replays& replays = *reinterpret_cast<Replays*>(self);
  if (count < 2 || count > kArguments) return PyErr_Format(PyExc_TypeError, "2 to 5 arguments");
  if (running && PyDict_Size(replays.field[kEntries]) == 0) Py_RETURN_NONE;
  PyObject* args[kArguments];
  for (Py_ssize_t i = 0; i < kArguments; ++i) args[i] = i < count ? given[i] : Py_None;
  Key key(replays);
  const Owned text(torch_is_plain(replays) ? key.of(args) : nullptr);
  if (!text) return none_despite_errors();
  if (!running) return Py_NewRef(static_cast<PyObject*>(text));

  const Owned entry(Py_XNewRef(PyDict_GetItem(replays.field[kEntries], text)));
  const Memory in = key.memory[kIn], out = key.memory[kOut];
  const bool apart = args[kOut] == args[kIn] || in.start + in.bytes <= out.start ||
                     out.start + out.bytes <= in.start;
  if (!entry || !apart || !group_is_live(replays, entry)) return none_despite_errors();
  return run_entry(replays, entry, args, key.memory);
}

PyObject* count(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(reinterpret_cast<Replays*>(self)->count);
}

PyObject* new_replays(PyTypeObject* type, PyObject* setup, PyObject*) {
  if (PyTuple_Size(setup) != kSetupSize) return PyErr_Format(PyExc_TypeError, "bad set-up");
  const auto* exchange = static_cast<const DlExchange*>(
      PyCapsule_GetPointer(PyTuple_GetItem(setup, kExchange), "dlpack_exchange_api"));
  if (!exchange) return nullptr;
  if (exchange->major != 1 || !exchange->view)
    return PyErr_Format(PyExc_ValueError, "an unknown DLPack exchange table");
  auto* replays = reinterpret_cast<Replays*>(PyType_GenericAlloc(type, 0));
  if (!replays) return nullptr;
  replays->setup = Py_NewRef(setup);
  for (Py_ssize_t i = 0; i < kSetupSize; ++i) replays->field[i] = PyTuple_GetItem(setup, i);
  replays->exchange = exchange;
  return &replays->base;
}

void free_replays(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_DECREF(reinterpret_cast<Replays*>(self)->setup);
  PyObject_Free(self);
  Py_DECREF(type);
}

template <class Function>
PyCFunction fast(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {{"run", fast(with_key<true>), METH_FASTCALL, nullptr},
                         {"key", fast(with_key<false>), METH_FASTCALL, nullptr},
                         {"count", count, METH_NOARGS, nullptr},
                         {}};

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_replays)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(free_replays)},
                       {Py_tp_methods, methods},
                       {}};

}  // namespace

PyType_Spec replays_spec = {"_core.Replays", sizeof(Replays), 0, Py_TPFLAGS_DEFAULT, slots};

}  // namespace arh

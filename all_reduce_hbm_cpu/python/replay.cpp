// Runs a call that is like one that Python has already checked and routed; core/replay.py says why.
//
// A call's *key* spells out its request, and the dtype and shape of each of its tensors. Whatever
// is unusual has no key or fails a guard, and so returns None. Nothing is allocated but the result.
#include "replay.h"

#include <cstring>
#include <new>
#include <utility>

#include "tensors.h"

namespace arh {
namespace {

constexpr size_t kPlaces = 4096, kProbes = 8;  // An entry lies within kProbes of its hash.

enum Argument { kRequest, kIn, kOut, kResidual, kWeight, kArguments };

// Lives in `storage`, a bytearray. A call holds that and `keywords`, which owns all the objects,
// so another thread may evict the entry meanwhile.
struct Entry {
  PyObject *storage, *keywords;
  PyObject *engine, *packed_plan, *layout, *owner, *acquire, *release, *fail;
  int registered;  // Whether the owner is a process group, which must still be in torch's registry.
  const char* key;
  Py_ssize_t key_bytes;
  int bumps;
  Plan plan;
};

struct Replays {
  PyObject base;
  PyObject *live_groups, *group_type, *spelling;
  PyObject* without_waiting;  // The arguments of a lock's `acquire`.
  unsigned long long count;
  bool any;
  Entry* entries[kPlaces];
};

Replays& replays_of(PyObject* self) { return *reinterpret_cast<Replays*>(self); }

size_t hash_of(const char* key, size_t bytes) {
  uint64_t hash = 0, word;
  for (size_t at = 0; at < bytes; at += sizeof word) {
    std::memcpy(&word, key + at, sizeof word);
    hash = ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15;
  }
  return hash >> 40;
}

// The place of the entry with this key, or else a free one, or else one to overwrite.
Entry*& place_of(Replays& replays, const char* key, size_t bytes, bool& found) {
  const size_t hash = hash_of(key, bytes);
  Entry** spare = &replays.entries[(hash + replays.count % kProbes) % kPlaces];
  for (size_t probe = 0; probe < kProbes; ++probe) {
    Entry*& entry = replays.entries[(hash + probe) % kPlaces];
    found = entry && size_t(entry->key_bytes) == bytes && std::memcmp(entry->key, key, bytes) == 0;
    if (found) return entry;
    if (!entry && *spare) spare = &entry;
  }
  return *spare;
}

void drop(Entry* entry) {
  if (!entry) return;
  PyObject* const keywords = entry->keywords;
  Py_DECREF(entry->storage);
  Py_DECREF(keywords);
}

class Key {
 public:
  explicit Key(const Replays& replays) : replays_(replays) {}

  Memory memory[kArguments];
  bool interrupted = false;  // Python code has run and raised, as a signal handler may.

  const char* text() const { return reinterpret_cast<const char*>(words_); }
  size_t bytes() const { return length_ * sizeof *words_; }

  // Returns false, perhaps with an exception set, if the call has no key.
  bool read(PyObject* const* args) {
    for (size_t i = kIn; i < kArguments; ++i) {
      const bool in_place = i == kOut && args[i] == args[kIn];
      if (in_place) memory[kOut] = memory[kIn];
      if (!(args[i] == Py_None ? add('N') : in_place ? add('=') : add_tensor(args[i], memory[i])))
        return false;
    }
    return add_option(args[kRequest], true) && torch_is_plain();
  }

 private:
  bool add(char tag, uint64_t value = 0) {
    if (length_ == kWords) return false;
    words_[length_++] = value << 8 | static_cast<uint8_t>(tag);
    return true;
  }

  bool add_bytes(const void* data, size_t bytes) {
    const size_t words = (bytes + 7) / 8;
    if (words == 0) return true;
    if (words > kWords - length_) return false;
    words_[length_ + words - 1] = 0;
    std::memcpy(words_ + length_, data, bytes);
    length_ += words;
    return true;
  }

  // A ProcessGroup stands by its address: its entry's owner dies with it.
  bool add_option(PyObject* option, bool may_spell) {
    if (option == Py_None || PyBool_Check(option)) return add_address(option);
    if (PyUnicode_CheckExact(option)) return add_text(option);
    if (PyLong_CheckExact(option)) {
      int overflow;
      const long value = PyLong_AsLongAndOverflow(option, &overflow);
      return !overflow && add('i') && add_bytes(&value, sizeof value);
    }
    if (PyTuple_CheckExact(option) || PyList_CheckExact(option)) {
      const auto item = PyTuple_CheckExact(option) ? PyTuple_GetItem : PyList_GetItem;
      const Py_ssize_t size = Py_SIZE(option);
      if (!add('(', size)) return false;
      for (Py_ssize_t i = 0; i < size; ++i)
        if (const Owned next(Py_XNewRef(item(option, i))); !next || !add_option(next, may_spell))
          return false;
      return true;
    }
    if (PyFloat_CheckExact(option)) {
      const double value = PyFloat_AsDouble(option);
      return add('f') && add_bytes(&value, sizeof value);
    }
    if (PyObject_TypeCheck(option, reinterpret_cast<PyTypeObject*>(replays_.group_type)))
      return add_address(option);
    if (!may_spell) return false;
    const Owned spelled(PyObject_CallFunctionObjArgs(replays_.spelling, option, nullptr));
    interrupted = !spelled;
    return spelled && add('~') && add_option(spelled, false);
  }

  bool add_text(PyObject* text) {
    Py_UCS4 letters[kLetters];
    const Py_ssize_t count = PyUnicode_GetLength(text);
    return PyUnicode_AsUCS4(text, letters, kLetters, 0) && add('s', count) &&
           add_bytes(letters, count * sizeof *letters);
  }

  bool add_address(const void* object) { return add('@', reinterpret_cast<uintptr_t>(object)); }

  bool add_tensor(PyObject* object, Memory& found) {
    DLTensor tensor;
    if (!read_plain(object, tensor, found)) return false;
    const auto [code, bits, lanes] = tensor.dtype;
    if (!add('t', uint64_t(tensor.ndim) << 32 | uint32_t{lanes} << 16 | bits << 8 | code) ||
        !add_bytes(tensor.shape, tensor.ndim * sizeof *tensor.shape))
      return false;
    if (bits > 8) return true;
    const Owned dtype(dtype_of(object));  // DLPack cannot tell uint8 from uint4, for one.
    return dtype && add_address(static_cast<PyObject*>(dtype));
  }

  static constexpr size_t kWords = 640;  // Enough for a list of kMaxRanks.
  static constexpr size_t kLetters = 128;
  const Replays& replays_;
  uint64_t words_[kWords];
  size_t length_ = 0;
};

bool group_is_live(const Replays& replays, const Entry& entry) {
  if (!entry.registered) return true;
  const Owned owner(call(entry.owner));
  return owner && PyDict_Contains(replays.live_groups, owner) == 1;
}

// Returns the engine's verdict, or None if another thread is in a call of this group.
PyObject* run_locked(Replays& replays, const Entry& entry, const Buffers& buffers) {
  const Owned locked(PyObject_Call(entry.acquire, replays.without_waiting, nullptr));
  if (locked != Py_True) return locked ? Py_NewRef(Py_None) : nullptr;
  ++replays.count;
  PyObject* verdict = execute(engine_of(entry.engine), entry.plan, buffers);
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  if (!verdict) PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(call(entry.release));
  if (!verdict) PyErr_Restore(type, error, traceback);
  return verdict;
}

PyObject* run_entry(Replays& replays, const Entry& entry, PyObject* given, const Memory* memory) {
  const bool fresh = given == Py_None, norms = entry.plan.kind == Kind::all_reduce_rmsnorm;
  Buffers buffers = {memory[kIn].start,       memory[kOut].start,    fresh,
                     memory[kResidual].start, memory[kWeight].start, nullptr};
  const Owned out(fresh ? new_tensor(entry.layout, buffers.out) : Py_NewRef(given));
  const Owned normed(norms && out ? new_tensor(entry.layout, buffers.normed) : nullptr);
  if (!out || (norms && !normed)) return nullptr;

  const Owned verdict(run_locked(replays, entry, buffers));
  if (verdict == Py_False)  // `fail` raises.
    return PyObject_CallFunctionObjArgs(entry.fail, entry.packed_plan, nullptr);
  if (verdict != Py_True) return Py_XNewRef(static_cast<PyObject*>(verdict));
  if (entry.bumps && !increment_version(given)) return nullptr;
  return norms ? PyTuple_Pack(2, static_cast<PyObject*>(normed), static_cast<PyObject*>(out))
               : Py_NewRef(static_cast<PyObject*>(out));
}

PyObject* none_despite_errors() {
  PyErr_Clear();
  Py_RETURN_NONE;
}

enum class Want { key, known, result };

template <Want want>
PyObject* with_key(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  Replays& replays = replays_of(self);
  if (count < 2 || count > kArguments) return PyErr_Format(PyExc_TypeError, "2 to 5 arguments");
  PyObject* args[kArguments];
  for (Py_ssize_t i = 0; i < kArguments; ++i) args[i] = i < count ? given[i] : Py_None;
  Key key(replays);
  if (!key.read(args)) return key.interrupted ? nullptr : none_despite_errors();
  if (want == Want::key) return PyBytes_FromStringAndSize(key.text(), key.bytes());

  bool found;
  const Entry* const entry = place_of(replays, key.text(), key.bytes(), found);
  const Memory in = key.memory[kIn], out = key.memory[kOut];
  const bool safe = in.start + in.bytes <= out.start || out.start + out.bytes <= in.start ||
                    (in.start == out.start && in.bytes == out.bytes);
  if (!found || !safe) Py_RETURN_NONE;
  if (want == Want::known) Py_RETURN_TRUE;
  const Owned storage(Py_NewRef(entry->storage)), keywords(Py_NewRef(entry->keywords));
  if (!group_is_live(replays, *entry)) return none_despite_errors();
  return run_entry(replays, *entry, args[kOut], key.memory);
}

// Until an entry exists, as in a process that only has device tensors, it reads nothing.
PyObject* run(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  if (!replays_of(self).any) Py_RETURN_NONE;
  return with_key<Want::result>(self, given, count);
}

PyObject* remember(PyObject* self, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"key",     "engine", "plan",  "layout",     "owner", "acquire",
                                "release", "fail",   "bumps", "registered", nullptr};
  Entry made;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "y#OOOOOOOpp", const_cast<char**>(names),
                                   &made.key, &made.key_bytes, &made.engine, &made.packed_plan,
                                   &made.layout, &made.owner, &made.acquire, &made.release,
                                   &made.fail, &made.bumps, &made.registered) ||
      !unpack(made.packed_plan, &made.plan, sizeof made.plan))
    return nullptr;
  const Owned storage(PyByteArray_FromStringAndSize(nullptr, sizeof made));
  const Owned owned(storage ? PyDict_Copy(keywords) : nullptr);
  if (!owned) return nullptr;
  made.storage = Py_NewRef(static_cast<PyObject*>(storage));
  made.keywords = Py_NewRef(static_cast<PyObject*>(owned));
  bool found;
  Entry*& place = place_of(replays_of(self), made.key, made.key_bytes, found);
  drop(std::exchange(place, new (PyByteArray_AsString(storage)) Entry(made)));
  replays_of(self).any = true;
  Py_RETURN_NONE;
}

PyObject* forget(PyObject* self, PyObject* owner) {
  for (Entry*& entry : replays_of(self).entries)
    if (entry && (owner == Py_None || entry->owner == owner)) drop(std::exchange(entry, nullptr));
  Py_RETURN_NONE;
}

PyObject* count(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(replays_of(self).count);
}

PyObject* new_replays(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *live_groups, *group_type, *spelling;
  if (!PyArg_ParseTuple(args, "O!O!O", &PyDict_Type, &live_groups, &PyType_Type, &group_type,
                        &spelling))
    return nullptr;
  const Owned without_waiting(PyTuple_Pack(1, Py_False));
  PyObject* self = without_waiting ? PyType_GenericAlloc(type, 0) : nullptr;
  if (!self) return nullptr;
  replays_of(self).without_waiting = Py_NewRef(+without_waiting);
  replays_of(self).live_groups = Py_NewRef(live_groups);
  replays_of(self).group_type = Py_NewRef(group_type);
  replays_of(self).spelling = Py_NewRef(spelling);
  return self;
}

void free_replays(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_DECREF(forget(self, Py_None));
  Py_DECREF(replays_of(self).live_groups);
  Py_DECREF(replays_of(self).group_type);
  Py_DECREF(replays_of(self).spelling);
  Py_DECREF(replays_of(self).without_waiting);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {{"run", as_method(run), METH_FASTCALL, nullptr},
                         {"key", as_method(with_key<Want::key>), METH_FASTCALL, nullptr},
                         {"knows", as_method(with_key<Want::known>), METH_FASTCALL, nullptr},
                         {"remember", as_method(remember), METH_VARARGS | METH_KEYWORDS, nullptr},
                         {"forget", forget, METH_O, nullptr},
                         {"count", count, METH_NOARGS, nullptr},
                         {}};

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_replays)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(free_replays)},
                       {Py_tp_methods, methods},
                       {}};

}  // namespace

PyType_Spec replays_spec = {"_core.Replays", sizeof(Replays), 0, Py_TPFLAGS_DEFAULT, slots};

}  // namespace arh

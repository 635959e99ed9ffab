// The `_core` module: one Engine per segment, on CPython's stable ABI. It trusts its one caller,
// routes/shm, with raw pointers. `_core.pyi` describes the methods.
#include "courier_binding.h"
#include "decode_binding.h"
#include "engine.h"
#include "heap.h"
#include "replay.h"
#include "tensors.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <new>
#include <utility>

namespace arh {
namespace {

// Raise it with any change to the segment's layout, the steps, the tuner or a fingerprint.
constexpr long kProtocol = 11;

bool alive(void* self, size_t rank) { return holds_lock(engine_of(self).descriptor, rank); }

bool interrupted(void* self) {
  Engine& engine = engine_of(self);
  PyEval_RestoreThread(engine.sleeper);
  const bool raised = PyErr_CheckSignals() != 0;
  engine.sleeper = PyEval_SaveThread();
  return raised;
}

// Any lane may call it, and the first one speaks.
bool waits_long(void* self, const bool* late) {
  Engine& engine = engine_of(self);
  const Channel& channel = engine.channel;
  const PyGILState_STATE state = PyGILState_Ensure();
  const unsigned long long number = channel.calls();
  PyObject* said =
      std::exchange(engine.long_call, number) == number
          ? Py_NewRef(Py_None)
          : PyObject_CallFunction(engine.say_long_wait, "y#Ky#d", &channel.fingerprint(),
                                  Py_ssize_t{sizeof(Fingerprint)}, number, late,
                                  static_cast<Py_ssize_t>(channel.size()), channel.timeout());
  const bool raised = !said;
  Py_XDECREF(said);
  PyGILState_Release(state);
  return raised;
}

char* pointer(unsigned long long address) { return reinterpret_cast<char*>(address); }

PyObject* run(PyObject* self, PyObject* args) {
  PyObject* packed_plan;
  unsigned long long in = 0, out = 0, residual = 0, weight = 0, normed = 0;
  int fresh = 0;
  Plan plan;
  if (!PyArg_ParseTuple(args, "O|KKpKKK", &packed_plan, &in, &out, &fresh, &residual, &weight,
                        &normed) ||
      !unpack(packed_plan, &plan, sizeof plan))
    return nullptr;
  return execute(
      engine_of(self), plan,
      {pointer(in), pointer(out), fresh != 0, pointer(residual), pointer(weight), pointer(normed)});
}

PyObject* run_uneven(PyObject* self, PyObject* args) {
  Engine& engine = engine_of(self);
  PyObject *packed_plan, *packed_spans;
  unsigned long long in, out;
  Plan plan;
  Span spans[2 * kMaxRanks];
  const size_t size = engine.channel.size();
  if (!PyArg_ParseTuple(args, "OKKO", &packed_plan, &in, &out, &packed_spans) ||
      !unpack(packed_plan, &plan, sizeof plan) ||
      !unpack(packed_spans, spans, 2 * size * sizeof(Span)))
    return nullptr;
  return without_gil(engine, std::max(spans[size - 1].end(), spans[2 * size - 1].end()), [&] {
    return engine.channel.begin(plan.fingerprint) &&
           engine.collectives.all_to_all_uneven(pointer(in), pointer(out), spans, spans + size);
  });
}

PyObject* reduce_rows(PyObject* self, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"first", "rank_stride", "in_stride", "out", "out_stride",
                                "rows",  "row_bytes",   "type",      "op",  nullptr};
  unsigned long long first, rank_stride, in_stride, out, out_stride, rows, row_bytes;
  unsigned type, op;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "KKKKKKKII", const_cast<char**>(names), &first,
                                   &rank_stride, &in_stride, &out, &out_stride, &rows, &row_bytes,
                                   &type, &op))
    return nullptr;
  Engine& engine = engine_of(self);
  return without_gil(engine, rows * row_bytes, [&] {
    engine.collectives.reduce_rows(pointer(first), rank_stride, in_stride, pointer(out), out_stride,
                                   {rows, row_bytes}, static_cast<Type>(type), static_cast<Op>(op));
    return true;
  });
}

PyObject* post(PyObject* self, PyObject*) {
  engine_of(self).channel.post();
  Py_RETURN_NONE;
}

PyObject* wait(PyObject* self, PyObject*) {
  Engine& engine = engine_of(self);
  return without_gil(engine, 0, [&] { return engine.channel.wait(); });
}

PyObject* abandon(PyObject* self, PyObject*) {
  engine_of(self).channel.abandon();
  Py_RETURN_NONE;
}

PyObject* set_timeout(PyObject* self, PyObject* seconds) {
  const double value = PyFloat_AsDouble(seconds);
  if (PyErr_Occurred()) return nullptr;
  engine_of(self).channel.set_timeout(value);
  Py_RETURN_NONE;
}

PyObject* failure(PyObject* self, PyObject*) {
  const Channel& channel = engine_of(self).channel;
  const Failure& failure = channel.failure();
  const auto size = static_cast<Py_ssize_t>(channel.size());
  Fingerprint fingerprints[kMaxRanks];
  for (size_t rank = 0; rank < channel.size(); ++rank)
    fingerprints[rank] = channel.fingerprint_of(rank);
  return Py_BuildValue("{si sn sK sy# sy# sy#}", "fault", static_cast<int>(failure.fault),
                       "reporter", static_cast<Py_ssize_t>(failure.reporter), "number",
                       static_cast<unsigned long long>(channel.calls()), "flags", failure.blamed,
                       size, "fingerprints", fingerprints,
                       size * static_cast<Py_ssize_t>(sizeof(Fingerprint)), "dispute",
                       &engine_of(self).collectives.dispute, Py_ssize_t{sizeof(Dispute)});
}

PyObject* traffic(PyObject* self, PyObject*) {
  const Engine& engine = engine_of(self);
  const unsigned long long steps = engine.channel.steps();
  const unsigned long long written = engine.collectives.traffic.written;
  const unsigned long long read = engine.collectives.traffic.read;
  return Py_BuildValue("KKK", steps, written, read);
}

PyObject* usage(PyObject* self, PyObject*) {
  const auto [way, lanes, regions] = engine_of(self).collectives.usage;
  return Py_BuildValue("inK", static_cast<int>(way), static_cast<Py_ssize_t>(lanes),
                       static_cast<unsigned long long>(regions));
}

PyObject* direct_calls(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(engine_of(self).collectives.direct.calls);
}

const Kernels* kernels_named(const char* name) {
  for (size_t index = 0; const Kernels* kernels = supported_kernels(index); ++index)
    if (std::strcmp(kernels->name, name) == 0) return kernels;
  return nullptr;
}

PyObject* new_engine(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"segment",   "address",       "descriptor", "rank",
                                "size",      "slot_bytes",    "tuning",     "timeout",
                                "crowded",   "isa",           "openmp",     "count_threads",
                                "long_wait", "say_long_wait", nullptr};
  PyObject *segment, *packed_tuning, *count_threads, *say_long_wait;
  int descriptor, crowded;
  unsigned long address, rank, size, slot_bytes, parallel, thread_number, thread_count;
  double timeout, long_wait;
  const char* isa;
  Tuning tuning;
  if (!PyArg_ParseTupleAndKeywords(
          args, keywords, "OkikkkOdps(kkk)OdO", const_cast<char**>(names), &segment, &address,
          &descriptor, &rank, &size, &slot_bytes, &packed_tuning, &timeout, &crowded, &isa,
          &parallel, &thread_number, &thread_count, &count_threads, &long_wait, &say_long_wait) ||
      !unpack(packed_tuning, &tuning, sizeof tuning))
    return nullptr;
  const Kernels* kernels = kernels_named(isa);
  if (!kernels || size < 2 || size > kMaxRanks || rank >= size || !tuning.fits(size, slot_bytes))
    return PyErr_Format(PyExc_ValueError, "no engine fits these sizes and '%s'", isa);
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (!self) return nullptr;
  Engine& engine = engine_of(self);
  engine.segment = Py_NewRef(segment);
  engine.count_threads = Py_NewRef(count_threads);
  engine.say_long_wait = Py_NewRef(say_long_wait);
  engine.descriptor = descriptor;
  new (&engine.channel)
      Channel(pointer(address), {rank, size, slot_bytes, timeout, crowded != 0, long_wait},
              {self, alive, interrupted, release_gil, waits_long});
  new (&engine.collectives) Collectives(engine.channel, *kernels, tuning);
  engine.collectives.workers.parallel = reinterpret_cast<Workers::Parallel>(parallel);
  engine.collectives.team = {reinterpret_cast<int (*)()>(thread_number),
                             reinterpret_cast<int (*)()>(thread_count)};
  return self;
}

void free_engine(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_DECREF(engine_of(self).segment);
  Py_DECREF(engine_of(self).count_threads);
  Py_DECREF(engine_of(self).say_long_wait);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* header_bytes(PyObject*, PyObject* size) {
  const size_t ranks = PyLong_AsSize_t(size);
  return PyErr_Occurred() ? nullptr : PyLong_FromSize_t(Channel::header_bytes(ranks));
}

// Some builds of Python lack os.memfd_create. A segment that cannot shrink cannot raise SIGBUS.
PyObject* sealed_memfd(PyObject*, PyObject* size) {
  const long bytes = PyLong_AsLong(size);
  if (PyErr_Occurred()) return nullptr;
  const int made = syscall(SYS_memfd_create, "all_reduce_hbm", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (made >= 0 && syscall(SYS_fchmod, made, 0600) == 0 && ftruncate(made, bytes) == 0 &&
      fcntl(made, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
    return PyLong_FromLong(made);
  PyErr_SetFromErrno(PyExc_OSError);
  if (made >= 0) close(made);
  return nullptr;
}

PyObject* isa(PyObject*, PyObject* index) {
  const Kernels* kernels = supported_kernels(PyLong_AsSize_t(index));
  return PyErr_Occurred() ? nullptr : Py_BuildValue("z", kernels ? kernels->name : nullptr);
}

constexpr int kKeywords = METH_VARARGS | METH_KEYWORDS;

PyMethodDef engine_methods[] = {{"run", run, METH_VARARGS, nullptr},
                                {"run_uneven", run_uneven, METH_VARARGS, nullptr},
                                {"reduce_rows", as_method(reduce_rows), kKeywords, nullptr},
                                {"post", post, METH_NOARGS, nullptr},
                                {"wait", wait, METH_NOARGS, nullptr},
                                {"abandon", abandon, METH_NOARGS, nullptr},
                                {"set_timeout", set_timeout, METH_O, nullptr},
                                {"failure", failure, METH_NOARGS, nullptr},
                                {"traffic", traffic, METH_NOARGS, nullptr},
                                {"usage", usage, METH_NOARGS, nullptr},
                                {"direct_calls", direct_calls, METH_NOARGS, nullptr},
                                {"map_heaps", map_heaps, METH_VARARGS, nullptr},
                                {}};

PyType_Slot engine_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_engine)},
                              {Py_tp_dealloc, reinterpret_cast<void*>(free_engine)},
                              {Py_tp_methods, engine_methods},
                              {}};

PyType_Spec engine_spec = {"_core.Engine", sizeof(Engine), 0, Py_TPFLAGS_DEFAULT, engine_slots};

int fill_module(PyObject* module) {
  const bool failed = !add_decode_type(module) || !add_type(module, "Engine", engine_spec) ||
                      !add_type(module, "Replays", replays_spec) ||
                      !add_type(module, "Courier", courier_spec) ||
                      PyModule_AddIntConstant(module, "PROTOCOL", kProtocol) != 0 ||
                      PyModule_AddIntConstant(module, "CAN_DEMOTE", can_demote()) != 0 ||
                      PyModule_AddIntConstant(module, "MAX_RANKS", kMaxRanks) != 0;
  return failed ? -1 : 0;
}

PyMethodDef module_methods[] = {{"header_bytes", header_bytes, METH_O, nullptr},
                                {"sealed_memfd", sealed_memfd, METH_O, nullptr},
                                {"use_torch", as_method(use_torch), kKeywords, nullptr},
                                {"isa", isa, METH_O, nullptr},
                                {"unmap", unmap, METH_VARARGS, nullptr},
                                {"give_back", give_back, METH_VARARGS, nullptr},
                                {"memory_at", memory_at, METH_VARARGS, nullptr},
                                {}};

PyModuleDef_Slot module_slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill_module)}, {}};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", nullptr, 0,      module_methods,
                      module_slots,          nullptr, nullptr, nullptr};

}  // namespace
}  // namespace arh

#ifndef TORCH_EXTENSION_NAME  // kernel-builder names the module.
#define TORCH_EXTENSION_NAME _core
#endif
#define ARH_JOIN(prefix, name) prefix##name
#define ARH_INIT(name) ARH_JOIN(PyInit_, name)

PyMODINIT_FUNC ARH_INIT(TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&arh::module); }

// An engine is one rank's channel and collectives, as a Python object that calls are run on.
#pragma once

#define PY_SSIZE_T_CLEAN
// We need 3.10's headers, for METH_FASTCALL and Py_NewRef. But kernel-builder checks the binary
// against 3.9's stable ABI, so no function that is newer than 3.9 may be linked.
#undef Py_LIMITED_API
#define Py_LIMITED_API 0x030a0000
#include <Python.h>

#include "../collectives/collectives.h"

namespace arh {

enum class Kind : uint64_t {
  compare,  // only compares the fingerprints
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  equal_splits,  // an all_to_all whose peers may be making one with splits
  all_reduce_rmsnorm
};

// A call without its pointers, as routes/shm/plans.py packs it.
struct Plan {
  Fingerprint fingerprint;
  Kind kind;
  Type type;
  Op op;
  Block block;
  uint64_t root;
  uint64_t result_bytes;
  Type weight_type;
  float eps;
};

struct Buffers {
  const char* in;
  char* out;
  bool fresh;            // whether the outputs were allocated for this call
  const char* residual;  // These three are for all_reduce_rmsnorm.
  const char* weight;
  char* normed;
};

struct Engine {
  PyObject base;
  PyObject* segment;  // keeps the mapping and the descriptor alive
  PyObject *count_threads, *say_long_wait;
  int descriptor;
  Heaps heaps;             // guarded by the GIL; a call works on a copy
  uint64_t heaps_offset;   // where they start in the segment
  uint64_t long_call;      // the number of the last call that was said to wait long
  bool busy;               // guarded by the GIL
  PyThreadState* sleeper;  // the calling thread while it has released the GIL, else null
  Channel channel;
  Collectives collectives;
};

inline PyObject* call(PyObject* function) { return PyObject_CallObject(function, nullptr); }

inline Engine& engine_of(void* self) { return *static_cast<Engine*>(self); }

// Whether `rank` lives, as the segment with this descriptor shows.
bool holds_lock(int descriptor, size_t rank);

// Copies a bytes object of exactly `bytes` into `to`, or sets an exception.
bool unpack(PyObject* packed, void* to, size_t bytes);

// Makes the type that `spec` describes, and gives it to the module. Returns whether that worked.
bool add_type(PyObject* module, const char* name, PyType_Spec& spec);

// Does nothing if this call has released it already.
void release_gil(void* engine);
// Marks the engine busy, for work on `bytes`, or sets an exception. Small work keeps the GIL until
// it has to wait for more than some microseconds.
bool enter(Engine& engine, size_t bytes);
// Returns `succeeded` as a bool, or null if a signal handler has raised meanwhile.
PyObject* leave(Engine& engine, bool succeeded);

template <class Body>
PyObject* without_gil(Engine& engine, size_t bytes, const Body& body) {
  return enter(engine, bytes) ? leave(engine, body()) : nullptr;
}

PyObject* execute(Engine& engine, const Plan& plan, const Buffers& buffers);

}  // namespace arh

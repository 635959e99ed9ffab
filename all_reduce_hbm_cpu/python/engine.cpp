#include "engine.h"

#include "heap.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>

namespace arh {
namespace {

constexpr size_t kThreadedBytes = 128 << 10;
constexpr size_t kMappedBytes = 32 << 20;  // From here malloc never reuses memory.
constexpr size_t kHugePage = 2 << 20;

// Page faults on a new output cost several times the collective, unless its pages are huge.
void prefer_huge_pages(char* start, size_t bytes) {
  if (!start || bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

bool run_plan(Engine& engine, const Plan& plan, const Buffers& buffers) {
  const auto [in, out, fresh, residual, weight, normed] = buffers;
  if (!engine.channel.begin(plan.fingerprint)) return false;
  if (fresh) {
    prefer_huge_pages(out, plan.result_bytes);
    prefer_huge_pages(normed, plan.result_bytes);
  }
  Collectives& run = engine.collectives;
  run.on_new_pages = fresh && plan.result_bytes >= kMappedBytes;
  const size_t bytes = plan.block.bytes();
  switch (plan.kind) {
    case Kind::all_reduce: return run.all_reduce(in, out, bytes, plan.type, plan.op);
    case Kind::all_gather: return run.all_gather(in, out, plan.block);
    case Kind::reduce_scatter: return run.reduce_scatter(in, out, plan.block, plan.type, plan.op);
    case Kind::broadcast: return run.broadcast(in, out, bytes, plan.root);
    case Kind::all_to_all: return run.all_to_all(in, out, bytes);
    case Kind::equal_splits: {
      Span spans[kMaxRanks];
      for (size_t rank = 0; rank < engine.channel.size(); ++rank)
        spans[rank] = {rank * bytes, bytes};
      return run.all_to_all_uneven(in, out, spans, spans);
    }
    case Kind::all_reduce_rmsnorm: {
      const size_t width = plan.block.row_bytes / size_of(plan.type);
      const Norm norm = {plan.type, plan.weight_type, width,  plan.eps,
                         out,       residual,         weight, normed};
      return run.all_reduce(in, out, bytes, plan.type, Op::sum, &norm);
    }
    default: return engine.channel.exchange();
  }
}

}  // namespace

// Each rank holds a POSIX lock on the byte of the segment at its rank. The kernel drops it when
// the process ends, and unlike a socket or a pipe it is not inherited by a forked child.
bool holds_lock(int descriptor, size_t rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(rank);
  lock.l_len = 1;
  return fcntl(descriptor, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool unpack(PyObject* packed, void* to, size_t bytes) {
  char* from;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(packed, &from, &length) != 0) return false;
  if (static_cast<size_t>(length) != bytes) {
    PyErr_SetString(PyExc_ValueError, "the native core does not match this package; rebuild it");
    return false;
  }
  std::memcpy(to, from, bytes);
  return true;
}

bool add_type(PyObject* module, const char* name, PyType_Spec& spec) {
  PyObject* const type = PyType_FromSpec(&spec);
  const bool added = type && PyObject_SetAttrString(module, name, type) == 0;
  Py_XDECREF(type);
  return added;
}

void release_gil(void* self) {
  Engine& engine = engine_of(self);
  if (!engine.sleeper) engine.sleeper = PyEval_SaveThread();
}

bool enter(Engine& engine, size_t bytes) {
  unsigned threads = 1;
  if ((bytes >= kThreadedBytes || engine.collectives.spreads(bytes)) &&
      engine.collectives.workers.parallel) {
    PyObject* count = call(engine.count_threads);
    if (!count) return false;
    threads = static_cast<unsigned>(PyLong_AsUnsignedLongMask(count));
    Py_DECREF(count);
  }
  if (engine.busy) {
    PyErr_SetString(PyExc_RuntimeError,
                    "a collective was called while this thread is inside another on the same "
                    "group, as from a signal handler; call it after the first has returned");
    return false;
  }
  engine.busy = true;
  engine.collectives.workers.threads = threads;
  engine.collectives.direct.heaps = engine.heaps;
  if (bytes >= kThreadedBytes) release_gil(&engine);
  return true;
}

PyObject* leave(Engine& engine, bool succeeded) {
  if (engine.sleeper) PyEval_RestoreThread(std::exchange(engine.sleeper, nullptr));
  engine.busy = false;
  return !succeeded && PyErr_Occurred() ? nullptr : PyBool_FromLong(succeeded);
}

PyObject* execute(Engine& engine, const Plan& plan, const Buffers& buffers) {
  const bool whole = plan.kind == Kind::all_reduce || plan.kind == Kind::all_reduce_rmsnorm ||
                     plan.kind == Kind::broadcast;
  const size_t bytes = plan.block.bytes() * (whole ? 1 : engine.channel.size());
  return without_gil(engine, bytes, [&] {
    if (run_plan(engine, plan, buffers)) return true;
    if (std::exchange(engine.collectives.direct.exposed, false))
      withdraw(engine, buffers.out, plan.result_bytes);
    return false;
  });
}

}  // namespace arh

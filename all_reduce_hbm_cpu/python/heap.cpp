#include "heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace arh {

// Python's own mmap would duplicate the descriptor, and closing that drops this rank's lock.
PyObject* map_heaps(PyObject* self, PyObject* args) {
  Engine& engine = engine_of(self);
  unsigned long long offset, bytes;
  if (!PyArg_ParseTuple(args, "KK", &offset, &bytes)) return nullptr;
  if (bytes >= Heaps::kMaxBytes) return PyErr_Format(PyExc_ValueError, "the heap is too large");
  const size_t total = bytes * engine.channel.size();
  void* const start = ftruncate(engine.descriptor, offset + total) != 0
                          ? MAP_FAILED
                          : mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE,
                                 engine.descriptor, offset);
  if (start == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
  madvise(start, total, MADV_DONTDUMP);  // A core dump would allocate every page.
  engine.heaps = {static_cast<char*>(start), bytes};
  engine.heaps_offset = offset;
  return PyLong_FromVoidPtr(start);
}

PyObject* unmap(PyObject*, PyObject* args) {
  unsigned long long start, bytes;
  if (!PyArg_ParseTuple(args, "KK", &start, &bytes)) return nullptr;
  munmap(reinterpret_cast<void*>(start), bytes);
  Py_RETURN_NONE;
}

PyObject* give_back(PyObject*, PyObject* args) {
  unsigned long long address, bytes;
  if (!PyArg_ParseTuple(args, "KK", &address, &bytes)) return nullptr;
  void* const start = reinterpret_cast<void*>(address);
  if (madvise(start, bytes, MADV_REMOVE) != 0) madvise(start, bytes, MADV_DONTNEED);  // Withdrawn.
  Py_RETURN_NONE;
}

PyObject* memory_at(PyObject*, PyObject* args) {
  unsigned long long start;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(args, "Kn", &start, &bytes)) return nullptr;
  constexpr int kWritable = 0x200;  // PyBUF_WRITE, which the limited API has only from 3.11.
  return PyMemoryView_FromMemory(reinterpret_cast<char*>(start), bytes, kWritable);
}

// A private mapping follows the file until a page is written to, so each page is written to. That
// loses nothing that this rank's other threads write to the same pages meanwhile.
void withdraw(const Engine& engine, char* start, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), lead = reinterpret_cast<uintptr_t>(start) % page;
  start -= lead;
  bytes += lead;
  const off_t offset = engine.heaps_offset + (start - engine.heaps.start);
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
           engine.descriptor, offset) == MAP_FAILED) {
    std::perror("all_reduce_hbm: cannot protect a shared tensor from a late peer");
    std::abort();  // The tensor may now be unmapped, or change at any time.
  }
  for (size_t at = 0; at < bytes; at += page)
    __atomic_fetch_add(static_cast<volatile char*>(start + at), 0, __ATOMIC_RELAXED);
  fallocate(engine.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

}  // namespace arh

// The system calls behind the heaps of direct.h. routes/shm/heap.py divides a heap into blocks.
#pragma once

#include "engine.h"

namespace arh {

// Methods of an engine, and functions of the module. `_core.pyi` describes them.
PyObject* map_heaps(PyObject* engine, PyObject* args);
PyObject* unmap(PyObject* module, PyObject* args);
PyObject* give_back(PyObject* module, PyObject* args);
PyObject* memory_at(PyObject* module, PyObject* args);

// Replaces the pages of `bytes` at `start`, in this rank's heap, with private copies. They keep
// their address and their values, and no peer can write to them any more.
void withdraw(const Engine& engine, char* start, size_t bytes);

}  // namespace arh

// `_core.Decode`: the kernels of a decode step, from tensors to new tensors. `_core.pyi` describes
// the methods. Each returns None, having done nothing, unless it serves exactly these arguments.
#include "decode_binding.h"

#include <utility>

#include "decode_call.h"

namespace arh {
namespace {

PyObject* decline() {
  PyErr_Clear();
  Py_RETURN_NONE;
}

PyObject* linear(DecodeCall& call, PyObject* const* args) {
  Linear layer;
  if (!call.read(args, layer, call.x.width())) return decline();
  char* out;
  PyObject* const result = call.reserve(layer.width(), 0) ? call.make(layer.rows(), out) : nullptr;
  const WithoutGil released;
  if (result) call.multiply(layer, call.x.data, out);
  return result;
}

// The first half of an MLP, with the norm before it.
struct Gating {
  RmsNorm norm;
  Linear gates, up;

  bool read(const DecodeCall& call, PyObject* const* args) {
    const size_t width = call.x.width();
    return call.read(args, norm, width) && call.read(args + 2, gates, width) &&
           call.read(args + 4, up, width) && up.rows() == gates.rows();
  }

  size_t scratch_elements(const Dense& x) const { return x.elements + x.tokens() * up.rows(); }

  void run(const DecodeCall& call, char* in, char* scratch, char* out) const {
    char* const gating = scratch + call.bytes(call.x.elements);
    call.normalise(norm, in, scratch, call.x.elements);
    call.multiply(gates, scratch, gating);
    call.multiply(up, scratch, out);
    call.kernels().gate({call.x.type, call.x.tokens() * up.rows(), gating, out, out});
  }
};

PyObject* gate(DecodeCall& call, PyObject* const* args) {
  Gating gating;
  if (!gating.read(call, args)) return decline();
  char *const scratch = call.reserve(call.x.width(), gating.scratch_elements(call.x)), *out;
  PyObject* const result = scratch ? call.make(gating.up.rows(), out) : nullptr;
  const WithoutGil released;
  if (result) gating.run(call, call.x.data, scratch, out);
  return result;
}

// A row-parallel layer, whose result is added to the residual.
struct Row {
  Linear products;
  const char* bias;
  PyObject *replay, *request, *all_reduce;

  bool read(const DecodeCall& call, PyObject* const* pair, size_t width, PyObject* summing) {
    if (!call.read(pair, products, width) || products.rows() != call.x.width()) return false;
    bias = std::exchange(products.bias.data, nullptr);
    return PyArg_UnpackTuple(summing, "summing", 3, 3, &replay, &request, &all_reduce);
  }

  // Leaves the sum of the ranks' products in `y`, which holds `out`. Or sets an exception.
  bool sum(const DecodeCall& call, const char* in, PyObject* y, char* out) const {
    {
      const WithoutGil released;
      call.multiply(products, in, out);
    }
    const Owned replayed(PyObject_CallFunctionObjArgs(replay, request, y, y, nullptr));
    return replayed == Py_None ? Owned(PyObject_CallFunctionObjArgs(all_reduce, y, nullptr))
                               : +replayed;
  }

  // Rounds as the layer's own code does, which another rank may be running.
  void add(const DecodeCall& call, char* sums, const char* residual) const {
    const size_t width = call.x.width();
    for (size_t token = 0; bias && token < call.x.tokens(); ++token)
      call.add(sums + call.bytes(token * width), bias, width);
    call.add(sums, residual, call.x.elements);
  }
};

PyObject* finish(DecodeCall& call, PyObject* const* args) {
  const Dense& x = call.x;
  Dense attended;
  Gating gating;
  Row out, down;
  if (x.dims != 3 || !call.read(args[0], attended) ||
      !attended.is(x.type, {x.shape[0], x.shape[1], attended.width()}) ||
      !gating.read(call, args + 1) || !out.read(call, args + 7, attended.width(), args[11]) ||
      !down.read(call, args + 9, gating.up.rows(), args[12]))
    return decline();
  const size_t widest = std::max({x.width(), attended.width(), gating.up.rows()});
  const size_t elements = gating.scratch_elements(x);
  char *const scratch = call.reserve(widest, 2 * elements), *sums;
  const Owned y(scratch ? call.make(x.width(), sums) : nullptr);
  if (!y || !out.sum(call, attended.data, y, sums)) return nullptr;
  char *const residual = scratch + call.bytes(elements), *gated = residual + call.bytes(x.elements);
  {
    const WithoutGil released;
    out.add(call, sums, x.data);
    std::memcpy(residual, sums, call.bytes(x.elements));
    gating.run(call, residual, scratch, gated);
  }
  if (!down.sum(call, gated, y, sums)) return nullptr;
  down.add(call, sums, residual);
  return Py_NewRef(y);
}

// Below, an index of 0 is for the queries, 1 for the keys and 2 for the values.
PyObject* project(DecodeCall& call, PyObject* const* args) {
  const Dense& x = call.x;
  const size_t sequences = x.shape[0], width = PyLong_AsSize_t(args[0]);
  Dense cos, sin;
  RmsNorm norm, head_norms[2];
  Linear layers[3];
  if (PyErr_Occurred() || width % 2 != 0 || !x.is(x.type, {sequences, 1, x.width()}) ||
      !call.read(args[1], cos) || !call.read(args + 3, norm, x.width()))
    return decline();
  const size_t angles = cos.shape[0] == 1 ? 1 : sequences;
  if (!cos.is(x.type, {angles, 1, width}) || !call.read(args[2], sin, {angles, 1, width}))
    return decline();
  for (size_t i = 0; i < 3; ++i)
    if (!call.read(args + 5 + 2 * i, layers[i], x.width()) || layers[i].rows() % width != 0)
      return decline();
  const bool norms_heads = args[11] != nullptr;
  if (norms_heads &&
      !(call.read(args + 11, head_norms[0], width) && call.read(args + 13, head_norms[1], width)))
    return decline();

  char* const normed = call.reserve(
      x.width(), x.elements + sequences * std::max(layers[0].rows(), layers[1].rows()));
  const Owned results(normed ? PyTuple_New(3) : nullptr);
  if (!results) return nullptr;
  char* outs[3];
  for (Py_ssize_t i = 0; i < 3; ++i) {
    PyObject* const made = call.make({sequences, layers[i].rows() / width, 1, width}, outs[i]);
    if (!made) return nullptr;
    PyTuple_SetItem(results, i, made);
  }
  Py_INCREF(+results);
  const WithoutGil released;
  char* const heads = normed + call.bytes(x.elements);
  call.normalise(norm, x.data, normed, x.elements);
  for (size_t i = 0; i < 2; ++i) {
    const size_t rows = layers[i].rows();
    call.multiply(layers[i], normed, heads);
    if (norms_heads) call.normalise(head_norms[i], heads, heads, sequences * rows);
    for (size_t sequence = 0; sequence < sequences; ++sequence) {
      const size_t at = call.bytes(sequence * rows), angle = call.bytes(sequence % angles * width);
      call.kernels().rotate({x.type, rows / width, width, heads + at, cos.data + angle,
                             sin.data + angle, outs[i] + at});
    }
  }
  call.multiply(layers[2], normed, outs[2]);
  return results;
}

PyObject* attend(DecodeCall& call, PyObject* const* args) {
  const Dense& query = call.x;
  Dense keys, values, visible;
  if (query.dims != 4 || !call.read(args[0], keys) || keys.dims != 4 || !PyFloat_Check(args[3]))
    return decline();
  const size_t sequences = query.shape[0], heads = query.shape[1], width = query.width();
  const size_t shared = keys.shape[1], positions = keys.shape[2];
  if (query.shape[2] != 1 || width > Attention::kMaxWidth || heads % shared != 0 ||
      !keys.is(query.type, {sequences, shared, positions, width}) ||
      !call.read(args[1], values, {sequences, shared, positions, width}) ||
      (args[2] != Py_None &&
       !(call.read(args[2], visible) && visible.is(Type::u8, {sequences, 1, 1, positions}))))
    return decline();
  const auto scale = static_cast<float>(PyFloat_AsDouble(args[3]));
  char* out;
  PyObject* const result = call.make({sequences, 1, heads * width}, out);
  if (!result) return nullptr;
  const WithoutGil released;
  const Attention job = {query.type, heads,     heads / shared, positions,    width, scale,
                         query.data, keys.data, values.data,    visible.data, out};
  call.workers(32 << 10).run(
      sequences * heads, call.bytes(2 * positions * width),
      [&](size_t begin, size_t end) { call.kernels().attend(job, begin, end); });
  return result;
}

// `body` gets the arguments after the first. The last `optional` are all there, or all null.
template <PyObject* (*body)(DecodeCall&, PyObject* const*), Py_ssize_t required,
          Py_ssize_t optional = 0>
PyObject* method(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  if (count != required && count != required + optional)
    return PyErr_Format(PyExc_TypeError, "takes %zd arguments, not %zd", required, count);
  PyObject* args[required + optional] = {};
  std::copy_n(given, count, args);
  DecodeCall call(*reinterpret_cast<Decode*>(self));
  return call.begin(args[0]) ? body(call, args + 1) : decline();
}

bool holds(PyObject* owner, PyObject* key, PyObject* value) {
  if (key == Py_None) return reinterpret_cast<PyObject*>(Py_TYPE(owner)) == value;
  if (key == Py_Ellipsis) return PyObject_Size(owner) == PyLong_AsSsize_t(value);
  if (Py_TYPE(owner) == &PyDictProxy_Type) return PySequence_Contains(owner, key) == 0;
  if (!PyDict_Check(owner)) return Owned(PyObject_GetAttr(owner, key)) == value;
  PyObject* const entry = PyDict_GetItemWithError(owner, key);
  return (entry ? entry : Py_None) == value;
}

PyObject* hold(PyObject*, PyObject* facts) {
  const Py_ssize_t size = PyTuple_Size(facts);
  if (size < 0) return nullptr;
  // The weights have pushed the owners out of the caches. Fetched together, they return sooner.
  for (Py_ssize_t i = 0; i < size; i += 3) __builtin_prefetch(PyTuple_GetItem(facts, i));
  for (Py_ssize_t i = 0; i + 3 <= size; i += 3)
    if (!holds(PyTuple_GetItem(facts, i), PyTuple_GetItem(facts, i + 1),
               PyTuple_GetItem(facts, i + 2))) {
      PyErr_Clear();
      Py_RETURN_FALSE;
    }
  Py_RETURN_TRUE;
}

PyObject* new_decode(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"isa", "parallel", "count_threads", "guards", nullptr};
  unsigned long isa, parallel;
  PyObject *count_threads, *guards;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "kkOO!", const_cast<char**>(names), &isa,
                                   &parallel, &count_threads, &PyTuple_Type, &guards))
    return nullptr;
  const Kernels* const kernels = supported_kernels(isa);
  if (!kernels) return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set %lu", isa);
  auto* const decode = reinterpret_cast<Decode*>(PyType_GenericAlloc(type, 0));
  if (!decode) return nullptr;
  *decode = {decode->base, kernels, reinterpret_cast<Workers::Parallel>(parallel), count_threads,
             guards};
  for (PyObject* held : {count_threads, guards}) Py_INCREF(held);
  return &decode->base;
}

void free_decode(PyObject* self) {
  const auto* const decode = reinterpret_cast<Decode*>(self);
  PyTypeObject* const type = Py_TYPE(self);
  for (PyObject* held : {decode->count_threads, decode->guards}) Py_DECREF(held);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {{"linear", as_method(method<linear, 3>), METH_FASTCALL, nullptr},
                         {"gate", as_method(method<gate, 7>), METH_FASTCALL, nullptr},
                         {"project", as_method(method<project, 12, 4>), METH_FASTCALL, nullptr},
                         {"attend", as_method(method<attend, 5>), METH_FASTCALL, nullptr},
                         {"finish", as_method(method<finish, 14>), METH_FASTCALL, nullptr},
                         {"hold", hold, METH_O, nullptr},
                         {}};

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_decode)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(free_decode)},
                       {Py_tp_methods, methods},
                       {}};

PyType_Spec spec = {"_core.Decode", sizeof(Decode), 0, Py_TPFLAGS_DEFAULT, slots};

}  // namespace

bool add_decode_type(PyObject* module) { return add_type(module, "Decode", spec); }

}  // namespace arh

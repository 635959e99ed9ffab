// `_core.Decode`: the kernels of a decode step, from tensors to a new tensor. `_core.pyi` describes
// the methods. Each returns None, having done nothing, unless it serves exactly these arguments.
#include "decode.h"

#include <cstdlib>
#include <cstring>

namespace arh {
namespace {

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

enum Setup {
  kTypes,
  kExchange,
  kAllocate,
  kDtypes,
  kGuards,
  kFlags,
  kGradEnabled,
  kRequiresGrad,
  kIsNeg,
  kStorageOffset,
  kCountThreads,
  kParallel,
  kIsa,
  kSetupSize
};

struct Decode {
  PyObject base;
  PyObject* setup;
  PyObject* field[kSetupSize];
  const DlExchange* exchange;
  const Kernels* kernels;
  Workers::Parallel parallel;
};

bool is_off(PyObject* result) {
  const bool off = result && (result == Py_False || PyObject_IsTrue(result) == 0);
  Py_XDECREF(result);
  return off;
}

constexpr size_t kMaxDims = 8;

// A contiguous CPU tensor that autograd does not follow.
struct Dense {
  char* data = nullptr;
  Type type;  // u8 stands for bool
  size_t dims, shape[kMaxDims], elements;

  size_t width() const { return shape[dims - 1]; }
  bool is(Type wanted, std::initializer_list<size_t> sizes) const {
    return type == wanted && std::equal(shape, shape + dims, sizes.begin(), sizes.end());
  }
};

// One call of a method.
class Call {
 public:
  Call(PyObject* self) : decode_(*reinterpret_cast<Decode*>(self)), kernels(*decode_.kernels) {}

  bool torch_is_plain() const {
    PyObject *guards = decode_.field[kGuards], *flags = decode_.field[kFlags];
    for (Py_ssize_t i = 0, size = PyTuple_Size(guards); i < size; ++i)
      if (!is_off(PyObject_CallNoArgs(PyTuple_GetItem(guards, i)))) return false;
    for (Py_ssize_t i = 0, size = PyTuple_Size(flags); i < size; i += 3)
      if (PyDict_GetItem(PyTuple_GetItem(flags, i), PyTuple_GetItem(flags, i + 1)) !=
          PyTuple_GetItem(flags, i + 2))
        return false;
    return true;
  }

  bool read(PyObject* object, Dense& found) const {
    PyObject* const* field = decode_.field;
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    DlTensor tensor;
    if (PySet_Contains(field[kTypes], type) != 1 || decode_.exchange->view(object, &tensor) != 0 ||
        tensor.device_type != 1 || !tensor.data || tensor.ndim < 1 || tensor.ndim > 8)
      return false;
    const int code = tensor.type_code * 256 + tensor.type_bits;
    if (code == 4 * 256 + 16)
      found.type = Type::bf16;
    else if (code == 2 * 256 + 16)
      found.type = Type::f16;
    else if (code == 2 * 256 + 32)
      found.type = Type::f32;
    else if (code == 6 * 256 + 8)
      found.type = Type::u8;
    else
      return false;
    int64_t elements = 1;
    for (int32_t dim = tensor.ndim; dim-- > 0; elements *= tensor.shape[dim])
      if (tensor.shape[dim] != 1 && tensor.strides[dim] != elements) return false;
    found.data = tensor.data + tensor.byte_offset;
    found.dims = static_cast<size_t>(tensor.ndim);
    found.elements = static_cast<size_t>(elements);
    std::copy_n(tensor.shape, found.dims, found.shape);
    if (!(reinterpret_cast<uintptr_t>(tensor.data) >> 44)) {  // perhaps a view of freed storage
      PyObject* offset = PyObject_CallFunctionObjArgs(field[kStorageOffset], object, nullptr);
      const size_t bytes = offset ? PyLong_AsSize_t(offset) * size_of(found.type) : SIZE_MAX;
      Py_XDECREF(offset);
      if (reinterpret_cast<uintptr_t>(tensor.data) <= bytes) return false;
    }
    return elements && is_off(PyObject_CallFunctionObjArgs(field[kIsNeg], object, nullptr)) &&
           (is_off(PyObject_GetAttr(object, field[kRequiresGrad])) ||
            is_off(PyObject_CallNoArgs(field[kGradEnabled])));
  }

  bool read_floats(PyObject* object, Dense& found) const {
    return read(object, found) && found.type != Type::u8;
  }

  // Makes a tensor of out's type and shape, and runs `body` without the GIL to fill out.data.
  template <class Body>
  PyObject* fill(Dense& out, const Body& body) const {
    PyObject *shape = PyTuple_New(out.dims), *strides = PyTuple_New(out.dims);
    for (size_t dim = out.dims, step = 1; dim-- > 0; step *= out.shape[dim]) {
      PyTuple_SetItem(shape, dim, PyLong_FromSize_t(out.shape[dim]));
      PyTuple_SetItem(strides, dim, PyLong_FromSize_t(step));
    }
    PyObject* result = PyObject_CallFunctionObjArgs(
        decode_.field[kAllocate], shape, strides,
        PyTuple_GetItem(decode_.field[kDtypes], static_cast<int>(out.type)), nullptr);
    Py_DECREF(shape);
    Py_DECREF(strides);
    DlTensor tensor;
    if (!result || decode_.exchange->view(result, &tensor) != 0) return nullptr;
    out.data = tensor.data;
    PyThreadState* const thread = PyEval_SaveThread();
    body();
    PyEval_RestoreThread(thread);
    return result;
  }

  Workers workers(size_t grain_bytes) const {
    PyObject* count = PyObject_CallNoArgs(decode_.field[kCountThreads]);
    const auto threads = static_cast<unsigned>(PyLong_AsLong(count));
    Py_XDECREF(count);
    return {decode_.parallel, threads, grain_bytes};
  }

 private:
  const Decode& decode_;

 public:
  const Kernels& kernels;
};

PyObject* refuse() {
  PyErr_Clear();
  Py_RETURN_NONE;
}

// For more tokens than fit one job, torch's matmul is the better, unless it must widen 16-bit
// numbers on a CPU with nothing beyond AVX2.
bool is_worth_it(const Kernels& kernels, Type type, size_t tokens) {
  return tokens <= Matvec::kMaxTokens ||
         (type != Type::f32 && std::strcmp(kernels.name, "avx2") == 0);
}

PyObject* linear(const Call& call, PyObject* const* args) {
  Dense x, matrix, bias;
  if (!call.read_floats(args[0], x) || !call.read(args[1], matrix)) return refuse();
  const size_t rows = matrix.shape[0], width = x.width(), tokens = x.elements / width;
  if (!matrix.is(x.type, {rows, width}) || !is_worth_it(call.kernels, x.type, tokens) ||
      (args[2] != Py_None && !(call.read(args[2], bias) && bias.is(x.type, {rows}))))
    return refuse();
  Matvec job = {x.type,    std::min(tokens, Matvec::kMaxTokens),
                rows,      width,
                nullptr,   matrix.data,
                bias.data, nullptr,
                nullptr};
  job.packed = static_cast<char*>(std::aligned_alloc(kCacheLine, job.packed_bytes()));
  if (!job.packed) return PyErr_NoMemory();
  const size_t size = size_of(x.type);
  // A thread's share is long enough to be cut into strips.
  const Workers workers = call.workers(std::max<size_t>(128 << 10, 24 * width * size));
  Dense out = x;
  out.shape[out.dims - 1] = rows;
  PyObject* const result = call.fill(out, [&] {
    for (size_t first = 0; first < tokens; first += job.tokens) {
      job.tokens = std::min(job.tokens, tokens - first);
      job.x = x.data + first * width * size;
      job.out = out.data + first * rows * size;
      call.kernels.pack(job);
      workers.run(rows, width * size,
                  [&](size_t begin, size_t end) { call.kernels.matvec(job, begin, end); });
    }
  });
  std::free(job.packed);
  return result;
}

PyObject* norm(const Call& call, PyObject* const* args) {
  Dense x, weight;
  if (!call.read_floats(args[0], x) || !call.read(args[1], weight) ||
      !weight.is(x.type, {weight.elements}) || x.width() % weight.elements != 0 ||
      !PyFloat_Check(args[2]))
    return refuse();
  const auto eps = static_cast<float>(PyFloat_AsDouble(args[2]));
  Dense out = x;
  return call.fill(out, [&] {
    call.kernels.norm(
        {x.type, x.type, weight.elements, eps, x.data, nullptr, weight.data, out.data}, 0,
        x.elements / weight.elements);
  });
}

PyObject* gate(const Call& call, PyObject* const* args) {
  Dense gates, up;
  if (!call.read_floats(args[0], gates) || !call.read(args[1], up) || up.type != gates.type ||
      !std::equal(up.shape, up.shape + up.dims, gates.shape, gates.shape + gates.dims))
    return refuse();
  Dense out = up;
  return call.fill(
      out, [&] { call.kernels.gate({up.type, up.elements, gates.data, up.data, out.data}); });
}

PyObject* rotate(const Call& call, PyObject* const* args) {
  Dense x, cos, sin;
  if (!call.read_floats(args[0], x) || !call.read(args[1], cos) || !call.read(args[2], sin))
    return refuse();
  const size_t sequences = x.shape[0], width = cos.width(), heads = x.width() / width;
  const size_t angles = cos.shape[0] == 1 ? 1 : sequences;
  if (!x.is(x.type, {sequences, 1, heads * width}) || !cos.is(x.type, {angles, 1, width}) ||
      !sin.is(x.type, {angles, 1, width}) || width % 2 != 0)
    return refuse();
  Dense out = {nullptr, x.type, 4, {sequences, heads, 1, width}, x.elements};
  return call.fill(out, [&] {
    const size_t bytes = width * size_of(x.type);
    for (size_t i = 0; i < sequences; ++i)
      call.kernels.rotate({x.type, heads, width, x.data + i * heads * bytes,
                           cos.data + i % angles * bytes, sin.data + i % angles * bytes,
                           out.data + i * heads * bytes});
  });
}

PyObject* attend(const Call& call, PyObject* const* args) {
  Dense query, keys, values, visible;
  if (!call.read_floats(args[0], query) || !call.read(args[1], keys) ||
      !call.read(args[2], values) || query.dims != 4 || keys.dims != 4 || !PyFloat_Check(args[4]))
    return refuse();
  const Type type = query.type;
  const size_t sequences = query.shape[0], heads = query.shape[1], width = query.width();
  const size_t shared = keys.shape[1], positions = keys.shape[2];
  if (query.shape[2] != 1 || width > Attention::kMaxWidth || heads % shared != 0 ||
      !keys.is(type, {sequences, shared, positions, width}) ||
      !values.is(type, {sequences, shared, positions, width}) ||
      (args[3] != Py_None &&
       !(call.read(args[3], visible) && visible.is(Type::u8, {sequences, 1, 1, positions}))))
    return refuse();
  const auto scale = static_cast<float>(PyFloat_AsDouble(args[4]));
  const Workers workers = call.workers(32 << 10);
  Dense out = {nullptr, type, 3, {sequences, 1, heads * width}, query.elements};
  return call.fill(out, [&] {
    const Attention job = {type,       heads,     heads / shared, positions,    width,   scale,
                           query.data, keys.data, values.data,    visible.data, out.data};
    workers.run(sequences * heads, 2 * positions * width * size_of(type),
                [&](size_t begin, size_t end) { call.kernels.attend(job, begin, end); });
  });
}

template <PyObject* (*body)(const Call&, PyObject* const*), Py_ssize_t arguments>
PyMethodDef method(const char* name) {
  const auto run = +[](PyObject* self, PyObject* const* args, Py_ssize_t count) {
    if (count != arguments) return PyErr_Format(PyExc_TypeError, "takes %zd arguments", arguments);
    const Call call(self);
    return call.torch_is_plain() ? body(call, args) : refuse();
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL,
          nullptr};
}

PyObject* new_decode(PyTypeObject* type, PyObject* setup, PyObject*) {
  auto* decode = reinterpret_cast<Decode*>(PyType_GenericAlloc(type, 0));
  decode->setup = Py_NewRef(setup);
  for (Py_ssize_t i = 0; i < kSetupSize; ++i) decode->field[i] = PyTuple_GetItem(setup, i);
  decode->exchange = static_cast<const DlExchange*>(
      PyCapsule_GetPointer(PyTuple_GetItem(setup, kExchange), "dlpack_exchange_api"));
  decode->kernels = supported_kernels(PyLong_AsSize_t(decode->field[kIsa]));
  decode->parallel = reinterpret_cast<Workers::Parallel>(PyLong_AsSize_t(decode->field[kParallel]));
  return &decode->base;
}

PyMethodDef methods[] = {method<linear, 3>("linear"), method<norm, 3>("norm"),
                         method<gate, 2>("gate"),     method<rotate, 3>("rotate"),
                         method<attend, 5>("attend"), {}};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(new_decode)}, {Py_tp_methods, methods}, {}};

PyType_Spec spec = {"_core.Decode", sizeof(Decode), 0, Py_TPFLAGS_DEFAULT, slots};

}  // namespace

int add_decode_type(PyObject* module) {
  PyObject* type = PyType_FromSpec(&spec);
  return PyModule_AddObject(module, "Decode", type);
}

}  // namespace arh

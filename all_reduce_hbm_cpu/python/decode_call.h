// What the methods of `_core.Decode` share: reading their tensors, and running kernels on them.
#pragma once

#include <cstdlib>
#include <cstring>
#include <optional>

#include "tensors.h"

namespace arh {

struct Decode {
  PyObject base;
  const Kernels* kernels;
  Workers::Parallel parallel;
  PyObject *count_threads, *guards;
};

constexpr size_t kMaxDims = 8;
using Shape = std::initializer_list<size_t>;

// A plain tensor that is not empty.
struct Dense {
  char* data = nullptr;
  Type type;  // bf16, f16, f32, or u8 for bool
  size_t dims, shape[kMaxDims], elements;
  size_t stride;  // of the first dimension

  size_t width() const { return shape[dims - 1]; }
  size_t tokens() const { return elements / width(); }
  bool is(Type wanted, Shape sizes) const {
    return type == wanted && std::equal(shape, shape + dims, sizes.begin(), sizes.end());
  }
};

// A linear layer's weight or bias. A weight's rows may lie apart.
struct Part : Dense {
  std::optional<Owned> source;
};

struct Linear {
  Part weight, bias;

  size_t rows() const { return weight.shape[0]; }
  size_t width() const { return weight.shape[1]; }
};

struct RmsNorm {
  Dense weight;
  float eps;
};

// One call of a method, on the tokens `x`. The other tensors have their dtype.
class DecodeCall {
 public:
  explicit DecodeCall(const Decode& decode) : decode_(decode) {}
  DecodeCall(const DecodeCall&) = delete;
  ~DecodeCall() { std::free(scratch_); }

  Dense x;

  const Kernels& kernels() const { return *decode_.kernels; }
  size_t bytes(size_t elements) const { return elements * size_of(x.type); }

  bool begin(PyObject* tokens) {
    for (Py_ssize_t i = 0, size = PyTuple_Size(decode_.guards); i < size; ++i)
      if (Owned(PyObject_CallObject(PyTuple_GetItem(decode_.guards, i), nullptr)) != Py_False)
        return false;
    if (!torch_is_plain() || !read(tokens, x) || x.type == Type::u8) return false;
    const Owned threads(PyObject_CallObject(decode_.count_threads, nullptr));
    threads_ = threads ? static_cast<unsigned>(PyLong_AsUnsignedLongMask(threads)) : 0;
    tokens_ = tokens;
    return threads_ != 0;
  }

  bool read(PyObject* object, Dense& found) const { return read_any(object, found, false); }

  bool read(PyObject* object, Dense& found, Shape shape) const {
    return read(object, found) && found.is(x.type, shape);
  }

  // From a weight and a bias or None. For more tokens than one job takes, torch's matmul is the
  // better, unless it must widen 16-bit numbers on a CPU with nothing beyond AVX2.
  bool read(PyObject* const* pair, Linear& found, size_t width) const {
    return (x.tokens() <= Matvec::kMaxTokens ||
            (x.type != Type::f32 && std::strcmp(kernels().name, "avx2") == 0)) &&
           read_part(pair[0], found.weight) && found.weight.is(x.type, {found.rows(), width}) &&
           (pair[1] == Py_None ||
            (read_part(pair[1], found.bias) && found.bias.is(x.type, {found.rows()})));
  }

  // From a weight and an eps.
  bool read(PyObject* const* pair, RmsNorm& found, size_t width) const {
    if (!PyFloat_Check(pair[1])) return false;
    found.eps = static_cast<float>(PyFloat_AsDouble(pair[1]));
    return read(pair[0], found.weight, {width});
  }

  // Returns a new tensor, or null with an exception set.
  PyObject* make(const size_t* shape, size_t dims, char*& data) const {
    const auto count = static_cast<Py_ssize_t>(dims);
    const Owned sizes(PyTuple_New(count)), strides(PyTuple_New(count)), dtype(dtype_of(tokens_));
    if (!sizes || !strides || !dtype) return nullptr;
    size_t stride = 1;
    for (Py_ssize_t dim = count; dim-- > 0; stride *= shape[dim]) {
      PyTuple_SetItem(sizes, dim, PyLong_FromSize_t(shape[dim]));
      PyTuple_SetItem(strides, dim, PyLong_FromSize_t(stride));
    }
    if (PyErr_Occurred()) return nullptr;
    const Owned layout(PyTuple_Pack(3, +sizes, +strides, +dtype));
    return layout ? new_tensor(layout, data) : nullptr;
  }

  PyObject* make(Shape shape, char*& data) const { return make(shape.begin(), shape.size(), data); }

  // A new tensor like x, but of this width.
  PyObject* make(size_t width, char*& data) const {
    Dense like = x;
    like.shape[like.dims - 1] = width;
    return make(like.shape, like.dims, data);
  }

  // Makes room to `multiply` tokens of up to this width, and returns room for `elements` more. Or
  // sets an exception.
  char* reserve(size_t width, size_t elements) {
    const size_t packed = Matvec::packed_bytes(std::min(x.tokens(), Matvec::kMaxTokens), width);
    const size_t lines = (packed + bytes(elements)) / kCacheLine + 1;
    scratch_ = static_cast<char*>(std::aligned_alloc(kCacheLine, lines * kCacheLine));
    if (!scratch_) PyErr_NoMemory();
    return scratch_ ? scratch_ + packed : nullptr;
  }

  // The rest needs no GIL.

  Workers workers(size_t grain_bytes) const { return {decode_.parallel, threads_, grain_bytes}; }

  // `in` has as many tokens as x.
  void multiply(const Linear& linear, const char* in, char* out) const {
    const size_t rows = linear.rows(), width = linear.width();
    // A thread's share is long enough to be cut into strips.
    const Workers threads = workers(std::max<size_t>(128 << 10, bytes(24 * width)));
    for (size_t first = 0; first < x.tokens(); first += Matvec::kMaxTokens) {
      const size_t tokens = std::min(Matvec::kMaxTokens, x.tokens() - first);
      const Matvec job = {x.type,
                          tokens,
                          rows,
                          width,
                          in + bytes(first * width),
                          linear.weight.data,
                          linear.bias.data,
                          out + bytes(first * rows),
                          scratch_,
                          linear.weight.stride};
      kernels().pack(job);
      threads.run(rows, bytes(width),
                  [&](size_t begin, size_t end) { kernels().matvec(job, begin, end); });
    }
  }

  // `out` may be `in`.
  void normalise(const RmsNorm& norm, char* in, char* out, size_t elements) const {
    const size_t width = norm.weight.elements;
    kernels().norm({x.type, x.type, width, norm.eps, in, nullptr, norm.weight.data, out}, 0,
                   elements / width);
  }

  void add(char* to, const char* other, size_t elements) const {
    const char* const sources[] = {to, other};
    kernels().reduce({x.type, Op::sum, sources, 2, to, nullptr}, 0, bytes(elements));
  }

 private:
  bool read_any(PyObject* object, Dense& found, bool gaps) const {
    DLTensor tensor;
    Memory memory;
    if (!read_plain(object, tensor, memory, gaps) || memory.bytes == 0) return false;
    found.dims = static_cast<size_t>(tensor.ndim);
    if (found.dims == 0 || found.dims > kMaxDims) return false;
    switch (tensor.dtype.code << 8 | tensor.dtype.bits) {
      case kDLBfloat << 8 | 16: found.type = Type::bf16; break;
      case kDLFloat << 8 | 16: found.type = Type::f16; break;
      case kDLFloat << 8 | 32: found.type = Type::f32; break;
      case kDLBool << 8 | 8: found.type = Type::u8; break;
      default: return false;
    }
    found.data = memory.start;
    found.elements = memory.bytes / size_of(found.type);
    std::copy_n(tensor.shape, found.dims, found.shape);
    found.stride = found.shape[0] == 1 ? found.elements : static_cast<size_t>(tensor.strides[0]);
    return true;
  }

  // From a tensor, or from decode/step.py's `Part`.
  bool read_part(PyObject* given, Part& found) const {
    if (!PyTuple_Check(given)) return read_any(given, found, true);
    if (PyTuple_Size(given) != 4) return false;
    const auto number = [&](Py_ssize_t i) { return PyLong_AsSize_t(PyTuple_GetItem(given, i)); };
    const size_t dim = number(1), start = number(2), stop = number(3);
    if (PyErr_Occurred()) return false;
    PyObject* const source = found.source.emplace(call(PyTuple_GetItem(given, 0)));
    if (!source || !read_any(source, found, true) || found.dims > 2 || dim >= found.dims ||
        start >= stop || stop > found.shape[dim])
      return false;
    found.data += start * (dim == 0 ? found.stride : 1) * size_of(found.type);
    found.elements = found.elements / found.shape[dim] * (stop - start);
    found.shape[dim] = stop - start;
    return true;
  }

  const Decode& decode_;
  PyObject* tokens_;
  unsigned threads_;
  char* scratch_ = nullptr;
};

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* const thread_ = PyEval_SaveThread();
};

}  // namespace arh

// Arithmetic on local memory: one table of functions per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace arh {

// routes/shm/plans.py lists these in the same order.
enum class Type : uint32_t { bf16, f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64 };
enum class Op : uint32_t { sum, avg, max, min };

constexpr size_t size_of(Type type) {
  constexpr size_t sizes[] = {2, 2, 4, 8, 1, 1, 2, 2, 4, 4, 8, 8};
  return sizes[static_cast<size_t>(type)];
}

// out = op(sources[0], sources[1], ...), taken in that order. `echo`, unless null, receives the
// result too. Either may be one of the sources. No pointer needs any alignment.
struct Reduction {
  Type type;
  Op op;
  const char* const* sources;
  size_t source_count;  // at least 2
  char* out;
  char* echo;
};

// For each row: hidden += residual (unless null), then normed = hidden / rms(hidden) * weight.
struct Norm {
  Type type;         // bf16, f16 or f32
  Type weight_type;  // `type` or f32
  size_t width;      // elements in a row
  float eps;
  char* hidden;
  const char* residual;
  const char* weight;
  char* normed;
};

// out = matrix @ vector in bf16, summed in fp32 and rounded once.
struct Matvec {
  size_t width;
  const char* matrix;
  const char* vector;
  char* out;
};

struct Kernels {
  const char* name;
  void (*reduce)(const Reduction&, size_t begin_byte, size_t end_byte);
  void (*norm)(const Norm&, size_t begin_row, size_t end_row);
  void (*matvec)(const Matvec&, size_t begin_row, size_t end_row);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

// The tables this CPU can run, best first. Returns null past the last one.
const Kernels* supported_kernels(size_t index);

// memcpy that, on x86, writes past the caches. It ends with a fence, without which a later release
// store would not order such writes.
void stream(char* to, const char* from, size_t bytes);

// While alive, makes this thread round to nearest and keep denormals. Without it a rank that
// called torch.set_flush_denormal(True) would compute other bits than its peers.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();

 private:
  uint64_t saved_;
};

}  // namespace arh

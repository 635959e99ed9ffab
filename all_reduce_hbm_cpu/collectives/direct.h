// Collectives on tensors that all ranks can see, which need no copy through the slots.
//
// Each rank has a *heap* in the segment, and every rank maps all of them. A rank whose tensor lies
// in its heap starts the call with an *offer* (protocol.h), which says where. If all ranks make the
// same kind of offer, they work on each other's tensors between that step and a second one:
//
//   pull  A rank reads what it needs of every input, and writes only its own output.
//   push  A rank reads only its own input, and writes its part of every output.
//   both  A rank works on one share of the payload, which it reads from every input and writes to
//         every output. So no byte is touched by two ranks.
//
// Otherwise nothing has been touched, and the call starts again through the slots.
//
// A pull leaves the input's cache lines with the readers, and its owner must take them back before
// it writes again. Two ranks that swap slots escape that, so they pull only what is too large to
// stay in the caches. A push can write past the caches, and a tuner finds out where that pays.
//
// Memory order:
//  1. The first step orders each rank's earlier use of its tensors before the peers' accesses, and
//     the second orders those before its later use. Threads are joined before the second.
//  2. A rank that fails leaves without waiting for its peers, but only after it has raised or
//     acquired the alarm. A peer may then read an input that has been used again, so every rank
//     looks at the alarm once more after the second step.
//  3. A peer may also still write to the output of a rank that has failed. `exposed` says so, and
//     the caller then has to move that output out of the heap.
#pragma once

#include <optional>

#include "algorithms.h"
#include "workers.h"

namespace arh {

struct Heaps {
  static constexpr size_t kMaxBytes = size_t{1} << 48;

  char* start = nullptr;  // of rank 0's, which the others' follow
  size_t bytes = 0;       // of each; 0 until this rank has mapped them
};

// A method returns nothing if the call has to go through the slots, and else whether it succeeded.
// The arguments are those of `Collectives`.
class Direct {
 public:
  Direct(Channel& channel, const Kernels& kernels, const Tuning& tuning, const Workers& workers)
      : channel_(channel), kernels_(kernels), tuning_(tuning), workers_(workers) {}

  Heaps heaps;
  bool exposed = false;  // whether a peer may yet write to the latest call's output
  uint64_t calls = 0;    // that have run here

  // Whether `bytes` at `at` lie in this rank's heap.
  bool holds(const char* at, size_t bytes) const {
    const size_t offset = offset_of(at);
    return offset < heaps.bytes && bytes <= heaps.bytes - offset;
  }

  std::optional<bool> all_reduce(const char* in, char* out, size_t bytes, Type type, Op op,
                                 const Norm* norm);
  std::optional<bool> all_gather(const char* in, char* out, Block block, bool streams);
  std::optional<bool> reduce_scatter(const char* in, char* out, Block block, Type type, Op op);
  std::optional<bool> all_to_all(const char* in, char* out, size_t bytes, bool streams);
  std::optional<bool> broadcast(const char* in, char* out, size_t bytes, size_t root, bool streams);

 private:
  enum class Offer : uint64_t { pull = 1, push, both };
  using Tuners = Tuner[Tuner::kSizes];

  // Where each rank's tensors are, as far as the offers tell.
  struct Tensors {
    char *in[kMaxRanks], *out[kMaxRanks];
  };

  size_t offset_of(const char* at) const {
    return reinterpret_cast<uintptr_t>(at) - reinterpret_cast<uintptr_t>(heaps.start) -
           channel_.rank() * heaps.bytes;
  }
  bool pulls(size_t bytes) const { return !channel_.swaps() || bytes > tuning_.uncached_bytes; }
  // `in` and `out` have `bytes` each. An offer of one tensor gives it as both.
  template <class Body>
  std::optional<bool> run(Offer offer, const char* in, const char* out, size_t bytes,
                          const Body& body);
  template <class Body>
  std::optional<bool> push(Tuners& tuners, char* out, size_t bytes, const Body& body);
  template <class Body>
  void for_each_part(Span span, const Body& body) const;
  template <class Body>
  void for_each_run(Block block, const Body& body) const;
  void reduce(const Tensors& all, size_t from, char* out, char* echo, size_t bytes, Type type,
              Op op) const;

  Channel& channel_;
  const Kernels& kernels_;
  const Tuning& tuning_;
  const Workers& workers_;
  Tuners gathers_, exchanges_;
  uint64_t nanoseconds_ = 0;  // the second step's note: the time of the latest trial
};

}  // namespace arh

// The collectives of one rank. Each needs a call that Channel::begin() has opened, writes no output
// before its first exchange, and returns false if the channel failed.
//
// A large call is cut into slices, each with a lane of its own, and all run in one parallel region.
// Lane i always has the i-th slice and thread i, so a thread meets the same memory in every call
// and waits only for its counterparts on the other ranks. An element's sum does not depend on the
// cut, so neither do its bits.
#pragma once

#include "algorithms.h"
#include "direct.h"
#include "workers.h"

namespace arh {

// More of the OpenMP runtime that `Workers::parallel` is from.
struct Team {
  int (*thread_number)() = nullptr;  // omp_get_thread_num
  int (*thread_count)() = nullptr;   // omp_get_num_threads
};

struct Dispute {
  uint64_t sender = 0, receiver = 0, sent = 0, expected = 0;
};

// How the latest call ran, and the parallel regions that lanes have taken so far.
struct Usage {
  Way way = Way::plain;
  size_t lanes = 1;
  uint64_t regions = 0;
};

class Collectives {
 public:
  Collectives(Channel& channel, const Kernels& kernels, const Tuning& tuning);

  Workers workers;  // Its `threads` may differ between ranks, and between calls.
  Team team;
  Direct direct;
  Traffic traffic;
  Usage usage;
  Dispute dispute;
  bool on_new_pages = false;  // of the next result: the kernel zeroes those into the caches

  // Whether a call whose input or result has this many bytes may use several threads.
  bool spreads(size_t bytes) const { return tuning_.lanes > 1 && bytes >= 4 * tuning_.lane_bytes; }

  // `out` may be `in`. With `norm`, whose `hidden` is `out`, rows are normalised as they finish.
  bool all_reduce(const char* in, char* out, size_t bytes, Type type, Op op,
                  const Norm* norm = nullptr);
  // With one row, the smaller buffer may be this rank's block of the larger.
  bool all_gather(const char* in, char* out, Block block);
  bool reduce_scatter(const char* in, char* out, Block block, Type type, Op op);
  // `bytes` for each rank. `out` may be `in`.
  bool all_to_all(const char* in, char* out, size_t bytes);
  // With a span for each rank. An extra step finds the longest, and checks that every rank
  // expects what it is sent. If one does not, the call fails as a mismatch and sets `dispute`.
  bool all_to_all_uneven(const char* in, char* out, const Span* sends, const Span* receives);
  // `out` may be `in`, which only the root reads.
  bool broadcast(const char* in, char* out, size_t bytes, size_t root);

  // Outside the steps: reduces `block`, which starts at `first` + rank * `rank_stride` for each
  // rank and has its rows `in_stride` apart, into rows that are `out_stride` apart.
  void reduce_rows(const char* first, size_t rank_stride, size_t in_stride, char* out,
                   size_t out_stride, Block block, Type type, Op op);

 private:
  // Calls that are tuned apart. A narrow sum is of 16-bit floats, which take more arithmetic.
  enum class Kind { sum, narrow_sum, norm, gather, scatter, exchange, uneven, broadcast };
  static constexpr size_t kKinds = 8;

  // All of it is equal on all ranks.
  struct Work {
    Kind kind;
    size_t bytes;              // what is sliced
    size_t blocks = 1;         // how many times that the larger of input and result has
    size_t unit = kCacheLine;  // a slice is a multiple of this
  };

  bool streams(size_t bytes) const { return bytes > tuning_.uncached_bytes && !on_new_pages; }
  Tuner::Choice choose(const Work& work, Tuner*& tuner);
  template <class Body>
  bool run(const Work& work, const Body& body);
  template <class Body>
  bool attempt(const Work& work, Tuner::Choice choice, Tuner* tuner, const Body& body);
  template <class Body>
  bool run_lane(Channel& channel, const Work& work, Span slice, Traffic& moved,
                const Body& body) const;
  template <class Body>
  bool run_lanes(const Work& work, size_t places, const Body& body);

  Channel& channel_;
  const Kernels& kernels_;
  Tuning tuning_;
  Tuner tuners_[kKinds][Tuner::kSizes];
};

}  // namespace arh

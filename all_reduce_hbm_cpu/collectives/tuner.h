// Chooses the *way* in which a call moves its data. All ways give the same bits, and which is
// fastest depends on the CPU and on where the ranks run: a virtual machine's cores even move
// between caches without saying so. So now and then a program's own calls try each way in turn.
//
// Ranks make the same calls and are given the same times, so their tuners choose alike.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace arh {

// routes/shm/tuning.py lists these in the same order.
enum class Way : uint8_t {
  plain,          // one phase after another, with ordinary stores
  pipeline,       // two ranks receive one piece while they send the next
  long_pipeline,  // the same with pieces of four times the size
  one_shot,       // every rank reduces everything
  streamed,       // slots are written past the caches, each only by one rank
  demoted,        // slots are pushed out to the shared cache once written
  uncached,       // the result is written past the caches
};

using Ways = uint32_t;  // a set
constexpr Ways only(Way way, bool if_so = true) { return Ways{if_so} << static_cast<int>(way); }
inline Way first_of(Ways ways) { return ways ? Way(__builtin_ctz(ways)) : Way::plain; }

// Equal on all ranks.
struct Tuning {
  uint64_t chunk_bytes;  // the most that a lane puts in its slot per step; at least a line a rank
  uint64_t piece_bytes;  // the same for the pipeline
  uint64_t one_shot_bytes;  // the largest all_reduce that takes one step unless pipelined
  uint64_t lane_bytes;      // the least worth a thread; a call of less than 4 times this has one
  uint64_t uncached_bytes;  // the smallest result that may have left the caches when it is read
  uint64_t lanes;           // the most that every rank has cores for
  uint64_t ways;            // those that may be taken; `plain` serves where none of them does
  uint64_t apart;           // whether the ranks share no cache, as far as the machine says
  uint64_t direct_bytes;    // the smallest shared input that is worth the two steps of direct.h

  bool fits(size_t ranks, size_t slot_bytes) const;
};

// For the calls of one kind and about one size.
class Tuner {
 public:
  struct Choice {
    Way way;
    bool trial;  // If so, record() must follow.
  };

  // Sizes are told apart by the power of two at or above them.
  static constexpr size_t kSizes = 32;
  static size_t power_for(size_t bytes) {
    return std::min<size_t>(kSizes - 1, 64 - __builtin_clzll((bytes - 1) | 1));
  }

  // `first` is taken until there has been a round of trials. Both are the same in every call.
  Choice choose(Ways ways, Way first);
  // A round times two calls in each way, after two that bring the caches into its state.
  // If the way that was held loses, it is timed again: the calls may just have become cheaper.
  void record(uint64_t nanoseconds, size_t bytes);

 private:
  static constexpr unsigned kFirstGap = 8, kLongestGap = 2048;  // calls between two rounds
  static constexpr size_t kWarmedBytes = 1 << 20;  // A larger call warms the caches by itself.

  unsigned gap_ = kFirstGap, calls_ = 0;  // since the last round, or in the way being tried
  Ways untried_ = 0;                      // in this round, with the one being tried
  Way best_ = Way::plain, held_ = Way::plain, tried_ = Way::plain;
  bool rematched_ = false;
  // The least time for a byte in this round: a whole number, which all ranks round alike.
  uint64_t least_ = 0;
};

}  // namespace arh

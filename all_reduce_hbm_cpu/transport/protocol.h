// How the ranks of a group keep in step over their segment.
//
// A call is a series of *steps*. In each, a rank fills its slot, post()s, wait()s until every
// peer has posted the same step, and then reads the peers' slots. Steps are numbered over all
// collectives, and a rank posts one by storing its number in a 64-bit counter: one for even steps
// and one for odd. The first step of a call also carries a fingerprint, in its counter's cache
// line, which every rank compares before it writes any output. Any step may carry a *note* there.
//
// The top bits of a call's first note are its *offer*, which is zero unless the rank wants to do
// without the slots (direct.h). If the offers differ, every rank sees that, drops the step and
// *starts over* with none. A dropped step counts for the rules below like any other.
//
// Data is copied through the slots, since process_vm_readv is slower at every size. The counter has
// a line of its own, since polling flags inside the payload takes its lines from their writer.
//
// A *lane* is a channel of its own, for one thread on each rank. It has its own counters, and its
// slots are a part of the main channel's.
//
// Memory order:
//  1. Data. post() stores the counter with release and wait() loads it with acquire, so what a
//     rank wrote to its slot, and its fingerprint, is visible to whoever sees the post. Streaming
//     stores are outside that rule, so stream() fences them itself.
//  2. Reuse. The same pair covers the other direction. A rank's reads of step s come before its
//     post of s + 1. A slot of step s is rewritten for s + 2, so after its writer has waited for
//     s + 1, and so after every read. No rank gets more than one step ahead of another.
//  3. Two ranks may swap slots instead: each fills the slot it has just read, whose cache lines it
//     already holds. The peer's writes to that slot came before the post that we acquired, and
//     the peer does not touch it again until it has acquired our next post. So a rank must never
//     read its own slot after posting it, and inbox() may be the next outbox().
//  4. A counter's line is rewritten two steps later, as a slot is, so the argument of 2 applies to
//     its fingerprint and note. It also means that a waiter sees step s or s - 2 there, and nothing
//     else.
//  5. Sleep. A sleeper raises `sleepers` and then reads the counter; a poster stores the counter
//     and then reads `sleepers`. All four are sequentially consistent, so at least one side sees
//     the other, and the futex closes the gap between the sleeper's read and its sleep.
//  6. Failure. A rank writes its `blamed` set, then claims the `alarm` with release. Whoever
//     acquires the alarm sees the set. The first alarm stays, so all ranks give the same cause.
//     A rank's threads share one set, so they only add to it, and not once they see an alarm.
//  7. Lanes. Rules 1 to 6 hold within each. They run only between two steps of the main channel,
//     whose slots carry nothing. A rank posts the first after its last read of any slot, and
//     starts its lanes after waiting for it. It posts the second after its lanes have ended, and
//     writes to no slot until it has waited for that. Starting and joining the threads orders the
//     lanes with their own rank, and those two steps with the others. So the slots may be divided
//     differently in every call, and a lane may be on another thread.
//
// Nothing read from the header is used as a length or an index without being checked.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "waiting.h"

namespace arh {

constexpr size_t kMaxRanks = 256;
constexpr size_t kMaxLanes = 64;
constexpr size_t kCacheLine = 64;
constexpr int kOfferShift = 62;

// What the ranks must agree on. The core only compares it.
struct Fingerprint {
  static constexpr size_t kWords = 6;
  uint64_t word[kWords];
};

// routes/shm/faults.py lists these in the same order.
enum class Fault : uint8_t { none, lost, timeout, abandoned, mismatch, corrupt };

struct Failure {
  Fault fault = Fault::none;
  size_t reporter = 0;          // the rank that noticed
  bool blamed[kMaxRanks] = {};  // the ranks that are lost, late or corrupt
};

// What a long wait asks of its surroundings, some 20 times a second.
struct Watch {
  void* context;
  bool (*alive)(void* context, size_t rank);
  bool (*interrupted)(void* context);
  void (*stops_spinning)(void* context) = nullptr;  // called first, when a wait turns out long
  // Called once in a call, when a wait has lasted `long_wait_seconds`. `late` has a flag a rank.
  // It returns whether it was interrupted.
  bool (*waits_long)(void* context, const bool* late) = nullptr;
};

struct ChannelOptions {
  size_t rank, size;
  size_t slot_bytes;  // a multiple of kCacheLine
  double timeout_seconds;
  bool crowded;  // ranks outnumber cores, so spinning would only delay the peer
  double long_wait_seconds = 30;
};

// One rank's end of a segment, for one thread at a time. Methods that return false have failed
// for good, and failure() says why, unless the call starts_over().
class Channel {
 public:
  // The segment starts as zeros, but for its first 64 bytes, which are left to its creator.
  Channel(char* segment, const ChannelOptions& options, const Watch& watch);

  // Whole pages. Those from header_bytes(rank) to header_bytes(rank + 1) are that rank's. After the
  // header, each rank has an *area* of two slots.
  static size_t header_bytes(size_t size);

  // Lane `index`, with the slots divided into `places`. Only the thread that made the call may be
  // `watching`, which is to look for interrupts. A lane has no calls of its own to begin().
  Channel lane(size_t index, size_t places, bool may_swap, bool watching) const;

  size_t rank() const { return options_.rank; }
  size_t size() const { return options_.size; }
  size_t slot_bytes() const { return options_.slot_bytes; }
  bool swaps() const { return swaps_; }
  bool crowded() const { return options_.crowded; }
  void set_timeout(double seconds) { options_.timeout_seconds = seconds; }
  double timeout() const { return options_.timeout_seconds; }
  uint64_t steps() const { return step_; }
  uint64_t calls() const { return call_; }
  const Failure& failure() const { return failure_; }
  const Fingerprint& fingerprint() const { return fingerprint_; }
  Fingerprint fingerprint_of(size_t rank) const;  // after a mismatch

  // Opens a call. The next wait() compares the fingerprints.
  bool begin(const Fingerprint& fingerprint);
  void post(uint64_t note = 0);
  bool wait();
  bool exchange(uint64_t note = 0) { return post(note), wait(); }
  uint64_t note_of(size_t rank) const;  // of the step that was waited for last
  uint64_t greatest_note() const;
  // Whether the last wait() returned false only because the offers differed. Ask it once.
  bool starts_over() { return std::exchange(starts_over_, false); }

  char* outbox() const { return slot(rank(), step_ + 1); }
  const char* inbox(size_t peer) const { return slot(peer, step_); }

  // For a wait outside the steps.
  void stop_spinning() const;
  bool interrupted() const { return watch_.interrupted(watch_.context); }

  // For a disagreement that every rank sees for itself, and that so needs no alarm.
  bool fail_as_mismatch();

  // Makes every rank's current and later calls fail. Any thread may call it, at any time.
  void abandon() { raise_alarm(Fault::abandoned); }
  // Raises the alarm, unless a rank already has, and heeds it. `blamed` may be null.
  bool give_up(Fault fault, const bool* blamed);
  // Fails if any rank has raised the alarm.
  bool heed_alarm();

 private:
  struct Header;
  struct Post;
  struct Desk;
  struct Office;

  Header& header() const;
  Office& office(size_t rank) const;
  Desk& desk(size_t rank) const;
  Post& post_of(size_t rank, uint64_t step) const;
  char* slot(size_t rank, uint64_t step) const;
  bool posted(size_t peer);
  bool wait_for(size_t peer, double& since);
  void sleep_on(size_t peer);
  bool keep_waiting(double waited);
  bool check_peers();
  void raise_alarm(Fault fault);

  char* segment_;
  char* slots_;
  size_t area_bytes_, desk_ = 0;
  bool swaps_;
  ChannelOptions options_;
  Watch watch_;
  uint64_t step_ = 0, call_ = 0, offer_ = 0;
  Fingerprint fingerprint_ = {};
  bool unchecked_ = false, waited_long_ = false, starts_over_ = false;
  Busy busy_;
  size_t astray_ = kMaxRanks;  // a peer whose counter is too far ahead to be true
  Failure failure_;
};

}  // namespace arh

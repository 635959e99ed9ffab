#include "protocol.h"

#include <sched.h>

#include <algorithm>

namespace arh {
namespace {

constexpr size_t kPage = 4096;

constexpr auto relaxed = std::memory_order_relaxed;
constexpr auto acquire = std::memory_order_acquire;
constexpr auto release = std::memory_order_release;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the futex is a counter's low half");
static_assert(std::atomic<uint64_t>::is_always_lock_free, "atomics must work across processes");

}  // namespace

// Fields are 128 bytes apart where they must not share traffic: CPUs fetch cache lines in pairs.
struct Channel::Header {
  alignas(128) char creators[64];
  alignas(128) std::atomic<uint64_t> alarm;  // reporter << 8 | fault
};

struct Channel::Post {
  alignas(128) std::atomic<uint64_t> counter;
  std::atomic<uint64_t> note, fingerprint[Fingerprint::kWords];
};

// A rank's end of a channel. Only `sleepers` is written by others.
struct Channel::Desk {
  Post posts[2];
  alignas(128) std::atomic<uint32_t> sleepers;
};

// A rank's part of the header.
struct Channel::Office {
  Desk desks[1 + kMaxLanes];  // the main channel's, and then the lanes'
  std::atomic<uint8_t> blamed[kMaxRanks];
};

size_t Channel::header_bytes(size_t size) {
  static_assert(sizeof(Header) <= kPage);
  return kPage + size * ((sizeof(Office) + kPage - 1) / kPage * kPage);
}

Channel::Channel(char* segment, const ChannelOptions& options, const Watch& watch)
    : segment_(segment),
      slots_(segment + header_bytes(options.size)),
      area_bytes_(2 * options.slot_bytes),
      swaps_(options.size == 2),
      options_(options),
      watch_(watch) {}

Channel Channel::lane(size_t index, size_t places, bool may_swap, bool watching) const {
  Channel lane(segment_, options_, watch_);
  const size_t share = options_.slot_bytes / places, unit = share < 8 * kPage ? kCacheLine : kPage;
  lane.options_.slot_bytes = share / unit * unit;
  lane.slots_ += 2 * index * lane.options_.slot_bytes;
  lane.swaps_ = swaps_ && may_swap;
  lane.desk_ = 1 + index;
  lane.busy_ = busy_;
  for (const Post& post : lane.desk(rank()).posts)  // It goes on from its last step.
    lane.step_ = std::max(lane.step_, post.counter.load(relaxed));
  if (!watching) {
    lane.watch_.interrupted = [](void*) { return false; };
    lane.watch_.stops_spinning = nullptr;
  }
  return lane;
}

Channel::Header& Channel::header() const { return *reinterpret_cast<Header*>(segment_); }

Channel::Office& Channel::office(size_t rank) const {
  return *reinterpret_cast<Office*>(segment_ + header_bytes(rank));
}

Channel::Desk& Channel::desk(size_t rank) const { return office(rank).desks[desk_]; }

Channel::Post& Channel::post_of(size_t rank, uint64_t step) const {
  return desk(rank).posts[step % 2];
}

char* Channel::slot(size_t rank, uint64_t step) const {
  if (swaps_) return slots_ + (rank + step) % 2 * area_bytes_;
  return slots_ + rank * area_bytes_ + step % 2 * options_.slot_bytes;
}

uint64_t Channel::note_of(size_t rank) const { return post_of(rank, step_).note.load(relaxed); }

uint64_t Channel::greatest_note() const {
  uint64_t greatest = 0;
  for (size_t rank = 0; rank < size(); ++rank) greatest = std::max(greatest, note_of(rank));
  return greatest;
}

void Channel::stop_spinning() const {
  if (watch_.stops_spinning) watch_.stops_spinning(watch_.context);
}

Fingerprint Channel::fingerprint_of(size_t rank) const {
  Fingerprint found;
  for (size_t i = 0; i < Fingerprint::kWords; ++i)
    found.word[i] = post_of(rank, step_).fingerprint[i].load(relaxed);
  return found;
}

bool Channel::begin(const Fingerprint& fingerprint) {
  if (failure_.fault != Fault::none) return false;
  ++call_;
  fingerprint_ = fingerprint;
  unchecked_ = true;
  waited_long_ = false;
  return heed_alarm();
}

void Channel::post(uint64_t note) {
  Post& mine = post_of(rank(), ++step_);
  // Written only now, so that the line that peers spin on changes hands once.
  if (unchecked_)
    for (size_t i = 0; i < Fingerprint::kWords; ++i)
      mine.fingerprint[i].store(fingerprint_.word[i], relaxed);
  offer_ = note >> kOfferShift;
  mine.note.store(note, relaxed);
  mine.counter.store(step_);
  if (desk(rank()).sleepers.load() != 0) wake_all(&mine.counter);
}

bool Channel::posted(size_t peer) {
  const uint64_t counter = post_of(peer, step_).counter.load(acquire);
  if (counter > step_) astray_ = peer;
  return counter >= step_;
}

bool Channel::wait() {
  double since = 0;
  for (size_t peer = 0; peer < size(); ++peer)
    if (peer != rank() && !posted(peer) && !wait_for(peer, since)) return false;
  return check_peers();
}

bool Channel::wait_for(size_t peer, double& since) {
  for (int spins = options_.crowded ? 0 : kSpins; spins > 0; --spins) {
    relax();
    if (posted(peer)) return true;
  }
  stop_spinning();
  double time = now();
  if (since == 0) since = time;
  while (!busy_.at(time) && time - since < kYieldSeconds) {
    sched_yield();
    const double before = std::exchange(time, now());
    busy_.note_yield(before, time);
    if (posted(peer)) return true;
  }
  while (!options_.crowded && now() - since < kBusySpinSeconds)
    if (relax(), posted(peer)) return true;
  do {
    sleep_on(peer);
    if (posted(peer)) return true;
  } while (keep_waiting(now() - since));
  return false;
}

void Channel::sleep_on(size_t peer) {
  Desk& theirs = desk(peer);
  theirs.sleepers.fetch_add(1);
  const auto& counter = post_of(peer, step_).counter;
  const uint64_t seen = counter.load();
  if (seen < step_) sleep_while(&counter, static_cast<uint32_t>(seen), &kNap);
  theirs.sleepers.fetch_sub(1);
}

// A rank cannot finish a call while another is late for it. So a rank that is gone is a fault
// exactly if someone is still late afterwards, which is why lateness is read last.
bool Channel::keep_waiting(double waited) {
  if (interrupted()) return give_up(Fault::abandoned, nullptr);
  bool lost[kMaxRanks] = {}, late[kMaxRanks] = {}, any_lost = false, any_late = false;
  for (size_t peer = 0; peer < size(); ++peer)
    any_lost |= lost[peer] = peer != rank() && !watch_.alive(watch_.context, peer);
  for (size_t peer = 0; peer < size(); ++peer) any_late |= late[peer] = !posted(peer);
  if (!any_late) return true;
  if (any_lost) return give_up(Fault::lost, lost);
  if (waited > options_.timeout_seconds) return give_up(Fault::timeout, late);
  if (!heed_alarm()) return false;
  if (waited < options_.long_wait_seconds || !watch_.waits_long || waited_long_) return true;
  waited_long_ = true;
  return !watch_.waits_long(watch_.context, late) || give_up(Fault::abandoned, nullptr);
}

bool Channel::check_peers() {
  if (astray_ < kMaxRanks) {
    bool corrupt[kMaxRanks] = {};
    corrupt[astray_] = true;
    return give_up(Fault::corrupt, corrupt);
  }
  bool differ = false, mixed = false;
  for (size_t peer = 0; unchecked_ && peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Fingerprint theirs = fingerprint_of(peer);
    for (size_t i = 0; i < Fingerprint::kWords; ++i)
      differ |= theirs.word[i] != fingerprint_.word[i];
    mixed |= note_of(peer) >> kOfferShift != offer_;
  }
  unchecked_ = false;
  if (differ) return fail_as_mismatch();
  starts_over_ = mixed;
  return !mixed;
}

bool Channel::fail_as_mismatch() {
  failure_ = {Fault::mismatch, rank(), {}};
  return false;
}

bool Channel::give_up(Fault fault, const bool* blamed) {
  if (!heed_alarm()) return false;
  for (size_t peer = 0; blamed && peer < size(); ++peer)
    if (blamed[peer]) office(rank()).blamed[peer].store(true, relaxed);
  raise_alarm(fault);
  if (heed_alarm()) failure_ = {Fault::corrupt, rank(), {}};  // Something erased the alarm.
  return false;
}

void Channel::raise_alarm(Fault fault) {
  uint64_t quiet = 0;
  header().alarm.compare_exchange_strong(quiet, rank() << 8 | static_cast<uint8_t>(fault),
                                         std::memory_order_acq_rel);
}

bool Channel::heed_alarm() {
  const uint64_t alarm = header().alarm.load(acquire);
  if (alarm == 0) return true;
  const auto fault = static_cast<Fault>(alarm & 0xff);
  const uint64_t reporter = alarm >> 8;
  if (reporter >= size() || fault == Fault::none || fault == Fault::mismatch ||
      fault > Fault::corrupt) {
    failure_ = {Fault::corrupt, rank(), {}};
    return false;
  }
  failure_ = {fault, reporter, {}};
  for (size_t peer = 0; peer < size(); ++peer)
    failure_.blamed[peer] = office(reporter).blamed[peer].load(relaxed) != 0;
  return false;
}

}  // namespace arh

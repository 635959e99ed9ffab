#include "collectives.h"

#include <sched.h>

#include <atomic>
#include <cstring>

#include "../transport/waiting.h"

namespace arh {
namespace {

// What a lane leaves for the calling thread, which acquires `state` before it reads the rest.
struct alignas(128) Outcome {
  enum State { running, done, failed };
  std::atomic<State> state;
  Traffic traffic;
};

// OpenMP's own barrier would wait as well, but deaf to Ctrl-C while a peer has stalled. Returns
// whether all lanes succeeded. If not, the alarm is raised, and those that still wait will hear it.
bool await(Channel& channel, const Outcome* outcomes, size_t count) {
  constexpr timespec kShortNap = {0, 5'000'000};
  constexpr double kPatience = 0.05;
  const double start = now();
  for (size_t lane = 0, spins = 0; lane < count;) {
    const Outcome::State state = outcomes[lane].state.load(std::memory_order_acquire);
    if (state == Outcome::failed) return false;
    if (state == Outcome::done) {
      ++lane;
    } else if (++spins < kSpins) {
      relax();
    } else if (now() - start < kPatience) {
      sched_yield();
    } else {
      if (channel.interrupted()) return channel.abandon(), false;
      nanosleep(&kShortNap, nullptr);
    }
  }
  return true;
}

}  // namespace

Collectives::Collectives(Channel& channel, const Kernels& kernels, const Tuning& tuning)
    : direct(channel, kernels, tuning_, workers),
      channel_(channel),
      kernels_(kernels),
      tuning_(tuning) {
  const size_t least_slot = std::max<size_t>(channel.size(), 3) * kCacheLine;
  tuning_.lanes = std::min<size_t>({tuning.lanes, kMaxLanes, channel.slot_bytes() / least_slot});
}

Tuner::Choice Collectives::choose(const Work& work, Tuner*& tuner) {
  const size_t total = work.bytes * work.blocks, small = tuning_.one_shot_bytes;
  if (total < tuning_.piece_bytes / 8) return {Way::plain, false};
  const size_t power = Tuner::power_for(total);
  const size_t bytes = size_t{1} << power;  // So that a tuner is always offered the same ways.

  const Kind kind = work.kind;
  const bool pair = channel_.size() == 2, sums = kind <= Kind::norm;
  const bool copies = !sums && kind != Kind::scatter, one_step = sums && bytes <= small;
  const bool relays = pair && (kind < Kind::norm || kind == Kind::gather || kind == Kind::exchange);
  const bool one_way = kind == Kind::broadcast;
  const Ways serving = only(Way::plain) | only(Way::demoted, bytes <= 4 * tuning_.chunk_bytes) |
                       only(Way::pipeline, pair && kind != Kind::norm) |
                       only(Way::long_pipeline, relays && bytes >= 16 * tuning_.piece_bytes) |
                       only(Way::one_shot, sums && !one_step && (pair || bytes <= 8 * small)) |
                       only(Way::streamed, bytes >= tuning_.piece_bytes / (one_way ? 4 : 1)) |
                       only(Way::uncached, copies && bytes >= tuning_.uncached_bytes);
  const Ways ways = serving & tuning_.ways;
  if ((ways & (ways - 1)) == 0) return {first_of(ways), false};

  Way first = first_of(ways);
  if (ways & only(Way::pipeline, !one_step)) first = Way::pipeline;
  if (ways & only(Way::uncached, bytes > tuning_.uncached_bytes)) first = Way::uncached;
  // Rewriting lines that a peer has read is several times slower between caches. Only a pair that
  // sends both ways escapes that, by swapping slots.
  const bool streams = one_way || (tuning_.apart && (!pair || spreads(bytes)));
  if (ways & only(Way::streamed, streams)) first = Way::streamed;
  tuner = &tuners_[static_cast<size_t>(kind)][power];
  return tuner->choose(ways, first);
}

// Every rank asks its tuner once, whether it has made an offer before or learns of one only now.
template <class Body>
bool Collectives::run(const Work& work, const Body& body) {
  Tuner* tuner = nullptr;
  const Tuner::Choice choice = choose(work, tuner);
  while (!attempt(work, choice, tuner, body))
    if (!channel_.starts_over()) return false;
  return true;
}

// Most calls take the channel's own steps and nothing else. The others are enclosed by two more.
// The first tells each rank's threads, and starts the ranks together. The last tells their times.
template <class Body>
bool Collectives::attempt(const Work& work, Tuner::Choice choice, Tuner* tuner, const Body& body) {
  const auto [way, trial] = choice;
  const size_t total = work.bytes * work.blocks, size = channel_.size();
  // A broadcast's slots have one writer anyway, which may run ahead unless the call is enclosed.
  const bool own_slots = way == Way::streamed && channel_.swaps() && work.kind != Kind::broadcast;
  const auto alone = [&] { return run_lane(channel_, work, {0, work.bytes}, traffic, body); };
  usage.way = way;
  usage.lanes = 1;
  if (!spreads(total) && !trial && !own_slots) return alone();

  if (!channel_.exchange(workers.parallel ? workers.threads : 1)) return false;
  uint64_t threads = spreads(total) ? tuning_.lanes : 1;
  for (size_t rank = 0; rank < size; ++rank)
    threads = std::clamp<uint64_t>(channel_.note_of(rank), 1, threads);
  usage.lanes =
      std::clamp<size_t>(std::min(total / tuning_.lane_bytes, work.bytes / work.unit), 1, threads);
  const bool in_lanes = usage.lanes > 1 || own_slots;
  if (!in_lanes && !trial) return alone();

  const double start = now();
  if (!(in_lanes ? run_lanes(work, threads, body) : alone())) return false;
  if (!channel_.exchange(static_cast<uint64_t>((now() - start) * 1e9))) return false;
  if (trial) tuner->record(channel_.greatest_note(), total);
  return true;
}

template <class Body>
bool Collectives::run_lane(Channel& channel, const Work& work, Span slice, Traffic& moved,
                           const Body& body) const {
  const bool copies = work.kind > Kind::norm;
  const bool large = work.bytes * work.blocks > tuning_.uncached_bytes;
  const bool uncached = usage.way == Way::uncached || (usage.way == Way::streamed && large);
  Lane lane(channel, kernels_, tuning_, usage.way, slice, copies && uncached && !on_new_pages);
  const bool succeeded = body(lane);
  moved.written += lane.traffic.written;
  moved.read += lane.traffic.read;
  return succeeded;
}

// The slots are divided into `places`, which stay where they are from one size to another. If
// OpenMP starts fewer threads than there are lanes, each takes several, in rising order. Then the
// lowest unfinished lane is running on every rank, so ranks cannot wait for each other in a circle.
template <class Body>
bool Collectives::run_lanes(const Work& work, size_t places, const Body& body) {
  const size_t count = usage.lanes, units = (work.bytes + work.unit - 1) / work.unit;
  Outcome outcomes[kMaxLanes];
  for (size_t lane = 0; lane < count; ++lane)
    outcomes[lane].state.store(Outcome::running, std::memory_order_relaxed);
  bool all_succeeded = false;
  auto serve = [&](size_t thread, size_t threads) {
    bool succeeded = true;
    for (size_t lane = thread; lane < count; lane += threads) {
      const size_t begin = units * lane / count * work.unit;
      const size_t end = units * (lane + 1) / count * work.unit;
      Channel channel = channel_.lane(lane, places, usage.way != Way::streamed, thread == 0);
      succeeded = succeeded && run_lane(channel, work, part_of({0, work.bytes}, begin, end - begin),
                                        outcomes[lane].traffic, body);
      outcomes[lane].state.store(succeeded ? Outcome::done : Outcome::failed,
                                 std::memory_order_release);
    }
    if (thread == 0) all_succeeded = succeeded && await(channel_, outcomes, count);
  };

  if (count == 1) {
    serve(0, 1);
  } else {
    auto region = [&] { serve(team.thread_number(), team.thread_count()); };
    channel_.stop_spinning();
    ++usage.regions;
    // With all of torch's threads: GNU's OpenMP ends those that a region leaves out.
    workers.parallel([](void* data) { (*static_cast<decltype(region)*>(data))(); }, &region,
                     workers.threads, 0);
  }
  if (!all_succeeded) return channel_.give_up(Fault::corrupt, nullptr);  // The first alarm stays.
  for (size_t lane = 0; lane < count; ++lane) {
    traffic.written += outcomes[lane].traffic.written;
    traffic.read += outcomes[lane].traffic.read;
  }
  return true;
}

bool Collectives::all_reduce(const char* in, char* out, size_t bytes, Type type, Op op,
                             const Norm* norm) {
  if (const auto done = direct.all_reduce(in, out, bytes, type, op, norm)) return *done;
  Work work = {type <= Type::f16 ? Kind::narrow_sum : Kind::sum, bytes};
  if (norm && bytes) work = {Kind::norm, bytes, 1, norm->width * size_of(type)};
  return run(work, [&](Lane& lane) { return lane.all_reduce(in, out, type, op, norm); });
}

bool Collectives::all_gather(const char* in, char* out, Block block) {
  if (const auto done = direct.all_gather(in, out, block, streams(block.bytes() * channel_.size())))
    return *done;
  return run({Kind::gather, block.bytes(), channel_.size()},
             [&](Lane& lane) { return lane.all_gather(in, out, block); });
}

bool Collectives::reduce_scatter(const char* in, char* out, Block block, Type type, Op op) {
  if (const auto done = direct.reduce_scatter(in, out, block, type, op)) return *done;
  return run({Kind::scatter, block.bytes(), channel_.size()},
             [&](Lane& lane) { return lane.reduce_scatter(in, out, block, type, op); });
}

bool Collectives::all_to_all(const char* in, char* out, size_t bytes) {
  if (const auto done = direct.all_to_all(in, out, bytes, streams(bytes * channel_.size())))
    return *done;
  return run({Kind::exchange, bytes, channel_.size()},
             [&](Lane& lane) { return lane.all_to_all(in, out, bytes); });
}

// The peers' lengths only decide the number of steps. Memory is addressed by our own alone.
bool Collectives::all_to_all_uneven(const char* in, char* out, const Span* sends,
                                    const Span* receives) {
  const size_t size = channel_.size(), rank = channel_.rank();
  uint64_t ours[2 * kMaxRanks];
  for (size_t peer = 0; peer < size; ++peer) {
    ours[peer] = sends[peer].bytes;
    ours[size + peer] = receives[peer].bytes;
  }
  std::memcpy(channel_.outbox(), ours, 2 * size * sizeof *ours);
  if (!channel_.exchange()) return false;

  const auto lengths_of = [&](size_t owner) {
    return owner == rank ? ours : reinterpret_cast<const uint64_t*>(channel_.inbox(owner));
  };
  uint64_t longest = 0;
  for (size_t sender = 0; sender < size; ++sender)
    for (size_t receiver = 0; receiver < size; ++receiver) {
      const uint64_t sent = lengths_of(sender)[receiver];
      const uint64_t expected = lengths_of(receiver)[size + sender];
      if (sent != expected) {
        dispute = {sender, receiver, sent, expected};
        return channel_.fail_as_mismatch();
      }
      longest = std::max(longest, sent);
    }
  return run({Kind::uneven, longest, size},
             [&](Lane& lane) { return lane.all_to_all(in, out, sends, receives); });
}

bool Collectives::broadcast(const char* in, char* out, size_t bytes, size_t root) {
  if (const auto done = direct.broadcast(in, out, bytes, root, streams(bytes))) return *done;
  return run({Kind::broadcast, bytes}, [&](Lane& lane) { return lane.broadcast(in, out, root); });
}

void Collectives::reduce_rows(const char* first, size_t rank_stride, size_t in_stride, char* out,
                              size_t out_stride, Block block, Type type, Op op) {
  const size_t size = channel_.size();
  workers.run(block.bytes() ? block.rows : 0, block.row_bytes, [&](size_t row, size_t end) {
    const char* sources[kMaxRanks];
    for (; row < end; ++row) {
      for (size_t rank = 0; rank < size; ++rank)
        sources[rank] = first + rank * rank_stride + row * in_stride;
      kernels_.reduce({type, op, sources, size, out + row * out_stride, nullptr}, 0,
                      block.row_bytes);
    }
  });
  traffic.read += (size - 1) * block.bytes();
}

}  // namespace arh

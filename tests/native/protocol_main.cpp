// The core with threads as ranks and tiny slots, for the sanitizers. Every buffer has its exact
// size, and all data passes through ordinary loads and stores that they can see.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "check.h"
#include "collectives/collectives.h"
#include "decode_checks.h"

using namespace arh;

namespace {

constexpr size_t kSlotBytes = 2048;

using Values = std::vector<int32_t>;
using Random = std::minstd_rand;

constexpr Ways kAllWays = 127;

std::atomic<size_t> dead_rank{kMaxRanks};
std::atomic<bool> ctrl_c{false};
thread_local bool is_rank_0 = false;

char* raw(Values& values) { return reinterpret_cast<char*>(values.data()); }

int32_t value(size_t rank, size_t call, size_t index) {
  return static_cast<int32_t>((rank * 7919 + call * 104729 + index * 31) % 1000003);
}

Values input(size_t rank, size_t call, size_t count) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = value(rank, call, i);
  return values;
}

int32_t sum(size_t size, size_t call, size_t index) {
  int32_t total = 0;
  for (size_t rank = 0; rank < size; ++rank) total += value(rank, call, index);
  return total;
}

// A stand-in for OpenMP, which may start fewer threads than it is asked for.
thread_local int thread_number = 0, thread_count = 1, most_threads = 64, regions = 0;

void parallel(void (*body)(void*), void* data, unsigned threads, unsigned) {
  const int count = std::min<int>(threads, most_threads);
  const auto member = [=](int number) { thread_number = number, thread_count = count, body(data); };
  std::vector<std::thread> others;
  for (int number = 1; number < count; ++number) others.emplace_back(member, number);
  member(0);
  for (std::thread& other : others) other.join();
  ++regions;
}

void give_threads(Collectives& run, unsigned threads) {
  run.workers = {parallel, threads, 128};
  run.team = {[] { return thread_number; }, [] { return thread_count; }};
}

Tuning tuning_of(Ways ways, size_t lanes, size_t piece_bytes = 320) {
  return {512, piece_bytes, 96, 128, 1024, lanes, ways, false, 1};
}

void on_ranks(size_t size, double timeout, const std::function<void(Channel&)>& body) {
  const size_t bytes = Channel::header_bytes(size) + 2 * size * kSlotBytes;
  const std::unique_ptr<char, void (*)(void*)> segment(
      static_cast<char*>(std::aligned_alloc(128, bytes)), std::free);
  std::memset(segment.get(), 0, bytes);
  const Watch watch = {nullptr, [](void*, size_t rank) { return rank != dead_rank; },
                       [](void*) { return is_rank_0 && ctrl_c; }};
  std::vector<std::thread> threads;
  for (size_t rank = 0; rank < size; ++rank)
    threads.emplace_back([&, rank] {
      Channel channel(segment.get(), {rank, size, kSlotBytes, timeout, size > 2}, watch);
      is_rank_0 = rank == 0;
      body(channel);
    });
  for (std::thread& thread : threads) thread.join();
}

void uneven_call(Collectives& run, size_t rank, size_t size, size_t call) {
  const auto length = [&](size_t from, size_t to) { return size_t(value(from, call, to)) % 90; };
  std::vector<Span> sends, receives;
  Values in, expected;
  for (size_t peer = 0; peer < size; ++peer) {
    sends.push_back({in.size() * 4, length(rank, peer) * 4});
    receives.push_back({expected.size() * 4, length(peer, rank) * 4});
    for (int32_t item : input(rank, call + peer, length(rank, peer))) in.push_back(item);
    for (int32_t item : input(peer, call + rank, length(peer, rank))) expected.push_back(item);
  }
  Values out(expected.size());
  CHECK(run.all_to_all_uneven(raw(in), raw(out), sends.data(), receives.data()));
  CHECK(out == expected);
}

void norm_call(Collectives& run, size_t size, size_t rows, size_t width) {
  std::vector<float> in(rows * width, 2), hidden(in), normed(in), residual(in), weight(width, 3);
  const auto bytes = [](std::vector<float>& v) { return reinterpret_cast<char*>(v.data()); };
  const Norm norm = {Type::f32,     Type::f32,       width,         0,
                     bytes(hidden), bytes(residual), bytes(weight), bytes(normed)};
  CHECK(run.all_reduce(bytes(in), norm.hidden, in.size() * 4, Type::f32, Op::sum, &norm));
  for (size_t i = 0; i < in.size(); ++i)
    CHECK(hidden[i] == float(2 * size + 2) && std::fabs(normed[i] - 3) < 1e-5f);
}

// Element `i` of this rank's result. The kinds are all_reduce, all_gather, reduce_scatter,
// all_to_all and broadcast.
int32_t answer(size_t kind, const Channel& channel, size_t call, size_t rows, size_t width,
               size_t i) {
  const size_t rank = channel.rank(), size = channel.size(), count = rows * width;
  if (kind == 0) return sum(size, call, i);
  if (kind == 1) return value(i / width % size, call, i / width / size * width + i % width);
  if (kind == 2) return sum(size, call, (i / width * size + rank) * width + i % width);
  if (kind == 3) return value(i / count, call, rank * count + i % count);
  return value(call % size, call, i);
}

void random_call(Channel& channel, Collectives& run, size_t call, Random& shared) {
  const size_t rank = channel.rank(), size = channel.size(), kind = shared() % 7;
  const size_t rows = shared() % 4, width = shared() % (call % 3 ? 20 : 300), count = rows * width;
  const Block block = {rows, width * 4};
  CHECK(channel.begin({{kind, rows, width}}));
  Values in = input(rank, call, kind == 2 || kind == 3 ? count * size : count);
  Values out(kind == 1 || kind == 3 ? count * size : count);
  if (kind == 0) {
    if (call % 2) out = in;
    CHECK(run.all_reduce(raw(call % 2 ? out : in), raw(out), count * 4, Type::i32, Op::sum));
  } else if (kind == 1) {
    CHECK(run.all_gather(raw(in), raw(out), block));
  } else if (kind == 2) {
    CHECK(run.reduce_scatter(raw(in), raw(out), block, Type::i32, Op::sum));
  } else if (kind == 3) {
    if (call % 2) out = in;
    CHECK(run.all_to_all(raw(call % 2 ? out : in), raw(out), count * 4));
  } else if (kind == 4) {
    CHECK(run.broadcast(raw(in), raw(out), count * 4, call % size));
  } else {
    return kind == 5 ? uneven_call(run, rank, size, call) : norm_call(run, size, rows, width);
  }
  for (size_t i = 0; i < out.size(); ++i)
    CHECK(out[i] == answer(kind, channel, call, rows, width, i));
}

// Ranks have different numbers of threads in every call, and far more than there are cores.
void random_calls(size_t size, const Tuning& tuning, size_t calls, const Kernels& kernels) {
  on_ranks(size, 60, [&](Channel& channel) {
    Collectives run(channel, kernels, tuning);
    Random shared(size + tuning.ways), own(channel.rank() + 100);
    for (size_t call = 0; call < calls; ++call) {
      if (own() % 100 == 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(3));  // To the futex.
      give_threads(run, own() % 20 ? 2 + own() % 5 : 1);
      most_threads = own() % 4 ? 64 : 1 + own() % 2;
      regions = 0;
      random_call(channel, run, call, shared);
      CHECK(regions == (run.usage.lanes > 1));
    }
    CHECK((run.usage.regions > 0) == (tuning.lanes > 1));
  });
}

// Kernels that call `spy` before each reduction.
std::function<void(const Reduction&)> spy;

Kernels spying() {
  Kernels kernels = kPortable;
  kernels.reduce = [](const Reduction& job, size_t begin, size_t end) {
    spy(job);
    kPortable.reduce(job, begin, end);
  };
  return kernels;
}

// Each rank shares its input, its output, both or neither, and uses both again straight after.
void direct_calls(size_t size, size_t calls) {
  constexpr size_t kHeapInts = 4096;
  Values heaps(size * kHeapInts);
  on_ranks(size, 60, [&](Channel& channel) {
    Collectives run(channel, kPortable, tuning_of(kAllWays, 3));
    run.direct.heaps = {raw(heaps), 4 * kHeapInts};
    const size_t rank = channel.rank();
    Random shared(size), own(rank + 100);
    for (size_t call = 0; call < calls; ++call) {
      give_threads(run, 1 + own() % 3);
      const size_t kind = shared() % 5, rows = kind == 3 ? 1 : 1 + shared() % 3;
      const size_t width = 1 + shared() % 110, count = rows * width;
      const bool in_place = shared() % 2 && kind != 1 && kind != 2, all_share = shared() % 2;
      Values given = input(rank, call, kind == 2 || kind == 3 ? count * size : count);
      Values result(kind == 1 || kind == 3 ? count * size : count);
      int32_t *in = given.data(), *out = result.data(), *const heap = &heaps[rank * kHeapInts];
      if (all_share || own() % 2) in = heap + own() % 99;
      if (all_share || own() % 2) out = heap + kHeapInts / 2 + own() % 99;
      if (in_place) out = in;
      std::memmove(in, given.data(), 4 * given.size());
      char *const from = reinterpret_cast<char*>(in), *const to = reinterpret_cast<char*>(out);
      const Block block = {rows, width * 4};
      const uint64_t before = run.direct.calls;
      CHECK(channel.begin({{kind, rows, width}}));
      CHECK(kind == 0   ? run.all_reduce(from, to, count * 4, Type::i32, Op::sum)
            : kind == 1 ? run.all_gather(from, to, block)
            : kind == 2 ? run.reduce_scatter(from, to, block, Type::i32, Op::sum)
            : kind == 3 ? run.all_to_all(from, to, count * 4)
                        : run.broadcast(from, to, count * 4, call % size));
      const bool swaps_slots = size == 2 && kind == 2 && 4 * given.size() <= 1024;
      CHECK(!run.direct.exposed && (!all_share || run.direct.calls == before + !swaps_slots));
      for (size_t i = 0; i < result.size(); ++i)
        CHECK(out[i] == answer(kind, channel, call, rows, width, i));
    }
  });
}

// Rank 1 stalls while it reads. Rank 0 gives up, though it has posted both steps of the call.
void a_late_reader_gets_no_result() {
  const Kernels kernels = spying();
  constexpr size_t kBytes = 2048;  // Two ranks would not pull less.
  Values heaps(2 * kBytes / 4), outs[2] = {Values(kBytes / 4), Values(kBytes / 4)};
  std::atomic<bool> over{false};
  spy = [&](const Reduction& job) {
    while (job.out == raw(outs[1]) && !over) std::this_thread::yield();
  };
  on_ranks(2, 0.2, [&](Channel& channel) {
    Collectives run(channel, kernels, tuning_of(kAllWays, 1));
    run.direct.heaps = {raw(heaps), kBytes};
    const char* const in = raw(heaps) + kBytes * channel.rank();
    CHECK(channel.begin({}) &&
          !run.all_reduce(in, raw(outs[channel.rank()]), kBytes, Type::i32, Op::sum));
    CHECK(channel.failure().fault == Fault::timeout);
    over = true;
  });
}

// Thread i has the i-th quarter of every call. Streamed, what rank 1 sends lies in rank 1's area,
// and in the i-th quarter of that.
void lanes_keep_their_slices() {
  constexpr size_t kCount = 1024;
  const Kernels kernels = spying();
  Values xs[2] = {Values(kCount), Values(kCount)};
  std::atomic<const char*> area{nullptr};
  std::atomic<unsigned> seen{0};
  spy = [&](const Reduction& job) {
    if (job.out < raw(xs[0]) || job.out >= raw(xs[0]) + 4 * kCount) return;
    CHECK((job.out - raw(xs[0])) / kCount == size_t(thread_number));
    CHECK((job.sources[1] - area.load()) / (kSlotBytes / 2) == size_t(thread_number));
    seen |= 1 << thread_number;
  };
  on_ranks(2, 60, [&](Channel& channel) {
    Collectives run(channel, kernels, tuning_of(only(Way::streamed), 8));
    give_threads(run, 4 + channel.rank());
    char* const x = raw(xs[channel.rank()]);
    if (channel.rank() == 0) area = channel.inbox(0) + 2 * kSlotBytes;
    for (size_t call = 0; call < 5; ++call)
      CHECK(channel.begin({}) && run.all_reduce(x, x, 4 * kCount, Type::i32, Op::sum));
  });
  CHECK(seen == 0b1111);
}

// Lane 2 of rank 1 stalls, so rank 0's own thread has finished while another still waits.
void a_lane_stalls(Fault fault, double timeout, const std::function<void()>& meanwhile) {
  const Kernels kernels = spying();
  Values xs[2] = {Values(1024), Values(1024)};
  std::atomic<bool> over{false};
  spy = [&](const Reduction& job) {
    if (job.out < raw(xs[1]) || job.out >= raw(xs[1]) + 4096 || thread_number != 2 || over) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    meanwhile();
    while (!over) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  on_ranks(2, 60, [&](Channel& channel) {
    Collectives run(channel, kernels, tuning_of(only(Way::plain), 4));
    give_threads(run, 4);
    char* const x = raw(xs[channel.rank()]);
    if (channel.rank() == 0) channel.set_timeout(timeout);
    CHECK(channel.begin({}) && !run.all_reduce(x, x, 4096, Type::i32, Op::sum));
    CHECK(channel.failure().fault == fault && channel.failure().reporter == 0);
    CHECK(channel.failure().blamed[1] == (fault != Fault::abandoned));
    over = true;
  });
  ctrl_c = false;
  dead_rank = kMaxRanks;
}

// A rank's lanes may give up one after another, each for a reason of its own.
void the_first_lane_to_fail_names_the_cause() {
  on_ranks(3, 60, [](Channel& channel) {
    if (channel.rank() != 0) return;
    const bool late[] = {false, true, false}, lost[] = {false, false, true};
    channel.lane(0, 2, true, true).give_up(Fault::timeout, late);
    channel.lane(1, 2, true, false).give_up(Fault::lost, lost);
    CHECK(!channel.heed_alarm() && channel.failure().fault == Fault::timeout);
    CHECK(std::equal(late, late + 3, channel.failure().blamed));
  });
}

// It keeps its way against a gain that may be noise, and follows a real one.
void the_tuner_follows_the_times() {
  Tuner tuner;
  const Ways ways = only(Way::plain) | only(Way::pipeline) | only(Way::streamed);
  const auto after = [&](std::map<Way, uint64_t> times) {
    size_t trials = 0;
    Way last = Way::plain;
    for (size_t call = 0; call < 5000; ++call) {
      const auto [way, trial] = tuner.choose(ways, Way::pipeline);
      trials += trial;
      if (trial) tuner.record(times.at(way), 1000);
      if (!trial) last = way;
    }
    CHECK(trials < 80);
    return last;
  };
  CHECK(after({{Way::plain, 99}, {Way::pipeline, 100}, {Way::streamed, 400}}) == Way::pipeline);
  CHECK(after({{Way::plain, 500}, {Way::pipeline, 480}, {Way::streamed, 400}}) == Way::streamed);
  CHECK(after({{Way::plain, 90}, {Way::pipeline, 100}, {Way::streamed, 400}}) == Way::plain);
}

// At some point of a round, all calls become four times cheaper, as when they turn in place.
void the_tuner_is_not_misled_by_a_change_of_pace() {
  const Ways ways = only(Way::plain) | only(Way::streamed) | only(Way::uncached);
  for (size_t slow_trials = 0; slow_trials < 8; ++slow_trials) {
    Tuner tuner;
    for (size_t call = 0, trials = 0; call < 50; ++call) {
      const auto [way, trial] = tuner.choose(ways, Way::streamed);
      CHECK(trial || way == Way::streamed);
      const uint64_t time = way == Way::streamed ? 100'000 : 200'000;
      if (trial) tuner.record(time * (trials++ < slow_trials ? 4 : 1), 2 << 20);
    }
  }
}

// Rank 2 does `instead` in place of the call. The others must fail with `fault`.
void fails_with(Fault fault, double timeout, const std::function<void(Channel&)>& instead) {
  on_ranks(4, timeout, [&](Channel& channel) {
    if (channel.rank() == 2) return instead(channel);
    CHECK(!(channel.begin({{1, 2, 3}}) && channel.exchange()));
    CHECK(channel.failure().fault == fault);
    for (size_t rank : {0, 1, 2, 3})
      if (fault == Fault::lost || fault == Fault::timeout)
        CHECK(channel.failure().blamed[rank] == (rank == 2));
    CHECK(!channel.begin({{1, 2, 3}}));
  });
}

}  // namespace

int main() {
  for (size_t index = 0; const Kernels* kernels = supported_kernels(index); ++index) {
    for (size_t size : {2, 3, 5, 8}) random_calls(size, tuning_of(kAllWays, 1), 600, *kernels);
    for (size_t piece_bytes : {64, 320})
      random_calls(2, tuning_of(only(Way::pipeline), 1, piece_bytes), 300, *kernels);
    decode_checks::all(*kernels);
  }
  for (size_t size : {2, 3, 5}) random_calls(size, tuning_of(kAllWays, 6), 1200 / size, kPortable);
  for (Ways way = 1; way < kAllWays; way *= 2)
    for (size_t piece_bytes : {64, 320})
      random_calls(2, tuning_of(way, 6, piece_bytes), 100, kPortable);
  for (size_t size : {2, 3, 5}) direct_calls(size, 1500 / size);
  a_late_reader_gets_no_result();
  lanes_keep_their_slices();
  a_lane_stalls(Fault::abandoned, 60, [] { ctrl_c = true; });
  a_lane_stalls(Fault::lost, 60, [] { dead_rank = 1; });
  a_lane_stalls(Fault::timeout, 1.5, [] {});
  the_first_lane_to_fail_names_the_cause();
  the_tuner_follows_the_times();
  the_tuner_is_not_misled_by_a_change_of_pace();
  fails_with(Fault::mismatch, 60, [](Channel& c) { CHECK(c.begin({{1, 2, 4}}) && !c.exchange()); });
  fails_with(Fault::abandoned, 60, [](Channel& c) { c.abandon(); });
  fails_with(Fault::timeout, 0.5, [](Channel&) {});
  fails_with(Fault::lost, 60, [](Channel&) { dead_rank = 2; });
  std::puts("ok");
}

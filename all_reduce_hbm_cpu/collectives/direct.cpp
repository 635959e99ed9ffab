#include "direct.h"

#include <cstring>

namespace arh {
namespace {

// An offer's note has the input's offset. With this flag, the slot has the output's.
constexpr uint64_t kApart = Heaps::kMaxBytes;
constexpr size_t kPieceBytes = 8 << 10;  // What stays in the first-level cache between two passes.

// The `index`-th of `count` nearly equal shares, in whole cache lines.
Span share_of(size_t bytes, size_t index, size_t count) {
  const size_t share = (bytes + count * kCacheLine - 1) / (count * kCacheLine) * kCacheLine;
  return part_of({0, bytes}, index * share, share);
}

}  // namespace

template <class Body>
std::optional<bool> Direct::run(Offer offer, const char* in, const char* out, size_t bytes,
                                const Body& body) {
  if (bytes < tuning_.direct_bytes || !holds(in, bytes)) return {};
  const bool apart = out != in;
  const uint64_t out_offset = offset_of(out);
  if (apart) std::memcpy(channel_.outbox(), &out_offset, sizeof out_offset);
  exposed = offer != Offer::pull;
  const uint64_t kind = static_cast<uint64_t>(offer) << kOfferShift;
  if (!channel_.exchange(kind | (apart ? kApart : 0) | offset_of(in))) {
    if (!channel_.starts_over()) return false;
    exposed = false;
    return {};
  }

  Tensors all;
  for (size_t rank = 0; rank < channel_.size(); ++rank) {
    uint64_t from = offset_of(in), to = out_offset;
    if (rank != channel_.rank()) {
      const uint64_t note = channel_.note_of(rank);
      to = from = note % kApart;
      if (note & kApart) std::memcpy(&to, channel_.inbox(rank), sizeof to);
    }
    if (std::max(from, to) > heaps.bytes - bytes) return channel_.give_up(Fault::corrupt, nullptr);
    all.in[rank] = heaps.start + rank * heaps.bytes + from;
    all.out[rank] = heaps.start + rank * heaps.bytes + to;
  }
  body(all);
  ++calls;
  if (!channel_.exchange(nanoseconds_)) return false;
  exposed = false;
  return channel_.heed_alarm();
}

// Calls body(all, whether to write the peers' outputs past the caches). The tuner is asked only
// once the offers have agreed, so all ranks ask it equally often.
template <class Body>
std::optional<bool> Direct::push(Tuners& tuners, char* out, size_t bytes, const Body& body) {
  const Ways ways = (only(Way::plain) | only(Way::streamed)) & tuning_.ways;
  Tuner& tuner = tuners[Tuner::power_for(bytes)];
  Tuner::Choice choice = {first_of(ways), false};
  const std::optional<bool> done = run(Offer::push, out, out, bytes, [&](const Tensors& all) {
    const bool far = tuning_.apart || bytes > tuning_.uncached_bytes;
    if (ways & (ways - 1)) choice = tuner.choose(ways, far ? Way::streamed : Way::plain);
    const double start = choice.trial ? now() : 0;
    body(all, choice.way == Way::streamed);
    if (choice.trial) nanoseconds_ = static_cast<uint64_t>((now() - start) * 1e9);
  });
  if (choice.trial && *done) tuner.record(channel_.greatest_note(), bytes);
  return done;
}

// Calls body(part) on parts that cover `span`, on all threads.
template <class Body>
void Direct::for_each_part(Span span, const Body& body) const {
  workers_.run((span.bytes + kCacheLine - 1) / kCacheLine, kCacheLine, [&](size_t at, size_t end) {
    body(part_of(span, at * kCacheLine, (end - at) * kCacheLine));
  });
}

// Calls body(offset in the block, offset in the whole tensor for rank 0's block, bytes) on unbroken
// runs that cover the block.
template <class Body>
void Direct::for_each_run(Block block, const Body& body) const {
  for_each_part({0, block.bytes()}, [&](Span part) {
    size_t row = part.offset / block.row_bytes, column = part.offset % block.row_bytes;
    for (size_t at = part.offset; at < part.end(); ++row, column = 0) {
      const size_t bytes = std::min(part.end() - at, block.row_bytes - column);
      body(at, row * channel_.size() * block.row_bytes + column, bytes);
      at += bytes;
    }
  });
}

// Reduces, in rank order, the `bytes` that start `from` into each rank's input.
void Direct::reduce(const Tensors& all, size_t from, char* out, char* echo, size_t bytes, Type type,
                    Op op) const {
  const size_t size = channel_.size();
  const char* sources[kMaxRanks];
  for (size_t rank = 0; rank < size; ++rank) sources[rank] = all.in[rank] + from;
  kernels_.reduce({type, op, sources, size, out, echo, size == 2 ? echo : nullptr}, 0, bytes);
}

std::optional<bool> Direct::all_reduce(const char* in, char* out, size_t bytes, Type type, Op op,
                                       const Norm* norm) {
  const size_t size = channel_.size(), rank = channel_.rank();
  if (!norm && holds(out, bytes))
    return run(Offer::both, in, out, bytes, [&](const Tensors& all) {
      for_each_part(share_of(bytes, rank, size), [&](Span part) {
        const size_t most = size == 2 ? part.bytes : kPieceBytes;
        for (size_t done = 0; done < part.bytes; done += most) {
          const auto [at, count] = part_of(part, done, most);
          reduce(all, at, out + at, all.out[(rank + 1) % size] + at, count, type, op);
          for (size_t turn = 2; turn < size; ++turn)
            std::memcpy(all.out[(rank + turn) % size] + at, out + at, count);
        }
      });
    });

  // In a pull each rank reads N - 1 payloads, so among many ranks the slots are faster.
  if (out == in || !pulls(bytes) || (size > 2 && bytes > tuning_.one_shot_bytes)) return {};
  const std::optional<bool> done = run(Offer::pull, in, in, bytes, [&](const Tensors& all) {
    for_each_part({0, bytes}, [&](Span part) {
      reduce(all, part.offset, out + part.offset, nullptr, part.bytes, type, op);
    });
  });
  if (norm && done.value_or(false)) {
    const size_t row_bytes = norm->width * size_of(type);
    workers_.run(bytes / row_bytes, row_bytes,
                 [&](size_t row, size_t end) { kernels_.norm(*norm, row, end); });
  }
  return done;
}

std::optional<bool> Direct::all_gather(const char* in, char* out, Block block, bool streams) {
  const size_t size = channel_.size(), rank = channel_.rank();
  const size_t total = block.bytes() * size, own = rank * block.row_bytes;
  if (holds(out, total))
    return push(gathers_, out, total, [&](const Tensors& all, bool streamed) {
      for_each_run(block, [&](size_t at, size_t whole, size_t bytes) {
        // Staggered, so that ranks meet different peers.
        for (size_t turn = 1; turn < size; ++turn)
          move(all.out[(rank + turn) % size] + whole + own, in + at, bytes, streamed);
        move(out + whole + own, in + at, bytes, streams);
      });
    });

  if (!pulls(total)) return {};
  return run(Offer::pull, in, in, block.bytes(), [&](const Tensors& all) {
    for_each_run(block, [&](size_t at, size_t whole, size_t bytes) {
      for (size_t turn = 0; turn < size; ++turn) {
        const size_t owner = (rank + turn) % size;
        move(out + whole + owner * block.row_bytes, all.in[owner] + at, bytes, streams);
      }
    });
  });
}

std::optional<bool> Direct::reduce_scatter(const char* in, char* out, Block block, Type type,
                                           Op op) {
  const size_t own = channel_.rank() * block.row_bytes;
  const size_t total = block.bytes() * channel_.size();
  if (!pulls(total)) return {};
  return run(Offer::pull, in, in, total, [&](const Tensors& all) {
    for_each_run(block, [&](size_t at, size_t whole, size_t bytes) {
      reduce(all, whole + own, out + at, nullptr, bytes, type, op);
    });
  });
}

std::optional<bool> Direct::all_to_all(const char* in, char* out, size_t bytes, bool streams) {
  const size_t size = channel_.size(), rank = channel_.rank(), total = bytes * size;
  // Calls body(peer, where this rank keeps that peer's block, where the peer keeps ours).
  const auto for_each_peer = [&](size_t first, const auto& body) {
    for (size_t turn = first; turn < size; ++turn)
      body((rank + turn) % size, (rank + turn) % size * bytes, rank * bytes);
  };
  const auto copy = [&](char* to, const char* from, bool streamed) {
    for_each_part({0, bytes}, [&](Span part) {
      move(to + part.offset, from + part.offset, part.bytes, streamed);
    });
  };

  if (out == in)  // Every two ranks swap a block, and each of them does half of that.
    return run(Offer::both, in, out, total, [&](const Tensors& all) {
      for_each_peer(1, [&](size_t peer, size_t here, size_t there) {
        for_each_part(share_of(bytes, rank > peer, 2), [&](Span part) {
          std::swap_ranges(out + here + part.offset, out + here + part.end(),
                           all.in[peer] + there + part.offset);
        });
      });
    });
  if (holds(out, total))
    return push(exchanges_, out, total, [&](const Tensors& all, bool streamed) {
      for_each_peer(0, [&](size_t peer, size_t here, size_t there) {
        copy(all.out[peer] + there, in + here, peer == rank ? streams : streamed);
      });
    });
  if (!pulls(total)) return {};
  return run(Offer::pull, in, in, total, [&](const Tensors& all) {
    for_each_peer(0, [&](size_t peer, size_t here, size_t there) {
      copy(out + here, all.in[peer] + there, streams);
    });
  });
}

std::optional<bool> Direct::broadcast(const char* in, char* out, size_t bytes, size_t root,
                                      bool streams) {
  return run(Offer::pull, in, in, bytes, [&](const Tensors& all) {
    for_each_part({0, bytes}, [&](Span part) {
      move(out + part.offset, all.in[root] + part.offset, part.bytes, streams);
    });
  });
}

}  // namespace arh

#include "direct.h"

#include <cstring>

namespace arh {
namespace {

constexpr uint64_t kPull = uint64_t{1} << kOfferShift, kPush = uint64_t{2} << kOfferShift;
// The rest of an offer is the input's offset. With this flag, the slot has the output's.
constexpr uint64_t kApart = Heaps::kMaxBytes;
constexpr size_t kPieceBytes = 8 << 10;  // What stays in the first-level cache between two passes.

// The `index`-th of `count` nearly equal shares, in whole cache lines.
Span share_of(size_t bytes, size_t index, size_t count) {
  const size_t share = (bytes + count * kCacheLine - 1) / (count * kCacheLine) * kCacheLine;
  return part_of({0, bytes}, index * share, share);
}

}  // namespace

template <class Body>
std::optional<bool> Direct::run(const char* in, size_t bytes, char* pushed, const Body& body) {
  if (bytes < tuning_.direct_bytes || !holds(in, bytes)) return {};
  const bool apart = pushed && pushed != in;
  const uint64_t out_offset = offset_of(pushed);
  if (apart) std::memcpy(channel_.outbox(), &out_offset, sizeof out_offset);
  exposed = pushed;
  if (!channel_.exchange((pushed ? kPush : kPull) | (apart ? kApart : 0) | offset_of(in))) {
    if (!channel_.starts_over()) return false;
    exposed = false;
    return {};
  }

  Tensors all;
  for (size_t rank = 0; rank < channel_.size(); ++rank) {
    uint64_t from = offset_of(in), to = pushed ? out_offset : from;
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
  if (!channel_.exchange()) return false;
  exposed = false;
  return channel_.heed_alarm();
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
    return run(in, bytes, out, [&](const Tensors& all) {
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
  if (out == in || (size > 2 && bytes > tuning_.one_shot_bytes)) return {};
  const std::optional<bool> done = run(in, bytes, nullptr, [&](const Tensors& all) {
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
  return run(in, block.bytes(), nullptr, [&](const Tensors& all) {
    for_each_run(block, [&](size_t at, size_t whole, size_t bytes) {
      for (size_t turn = 0; turn < size;
           ++turn) {  // Staggered, so that ranks read different peers.
        const size_t owner = (rank + turn) % size;
        move(out + whole + owner * block.row_bytes, all.in[owner] + at, bytes, streams);
      }
    });
  });
}

std::optional<bool> Direct::reduce_scatter(const char* in, char* out, Block block, Type type,
                                           Op op) {
  const size_t own = channel_.rank() * block.row_bytes;
  return run(in, block.bytes() * channel_.size(), nullptr, [&](const Tensors& all) {
    for_each_run(block, [&](size_t at, size_t whole, size_t bytes) {
      reduce(all, whole + own, out + at, nullptr, bytes, type, op);
    });
  });
}

// In place, every two ranks swap a block, and each of them does half of that.
std::optional<bool> Direct::all_to_all(const char* in, char* out, size_t bytes, bool streams) {
  const size_t size = channel_.size(), rank = channel_.rank();
  return run(in, bytes * size, out == in ? out : nullptr, [&](const Tensors& all) {
    for (size_t turn = out == in; turn < size; ++turn) {
      const size_t peer = (rank + turn) % size;
      char *const ours = out + peer * bytes, *const theirs = all.in[peer] + rank * bytes;
      for_each_part(out == in ? share_of(bytes, rank > peer, 2) : Span{0, bytes}, [&](Span part) {
        if (out != in) return move(ours + part.offset, theirs + part.offset, part.bytes, streams);
        std::swap_ranges(ours + part.offset, ours + part.end(), theirs + part.offset);
      });
    }
  });
}

std::optional<bool> Direct::broadcast(const char* in, char* out, size_t bytes, size_t root,
                                      bool streams) {
  return run(in, bytes, nullptr, [&](const Tensors& all) {
    for_each_part({0, bytes}, [&](Span part) {
      move(out + part.offset, all.in[root] + part.offset, part.bytes, streams);
    });
  });
}

}  // namespace arh

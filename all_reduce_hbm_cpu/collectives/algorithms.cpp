// A slice streams through the slots one *chunk* at a time. Where a rank has different data for
// each peer, its slot is divided into *cells*, one for each peer. An empty slice still takes one
// step, so that its fingerprint is checked.
#include "algorithms.h"

#include <cstring>

namespace arh {
namespace {

constexpr size_t kStreamedBytes = 2 << 10;   // Shorter runs do not pay for the fence.
constexpr size_t kClaimedBytes = 256 << 10;  // The longest run of a peer's lines worth claiming.

}  // namespace

void move(char* to, const char* from, size_t bytes, bool streams) {
  if (to == from || bytes == 0) return;
  if (streams && bytes >= kStreamedBytes) return stream(to, from, bytes);
  std::memcpy(to, from, bytes);
}

Lane::Lane(Channel& channel, const Kernels& kernels, const Tuning& tuning, Way way, Span slice,
           bool streams_result)
    : channel_(channel),
      kernels_(kernels),
      way_(way == Way::long_pipeline ? Way::pipeline : way),
      slice_(slice),
      streams_result_(streams_result) {
  const size_t slot = channel.slot_bytes();
  const bool in_pieces = channel.size() == 2 && way != Way::plain && way != Way::streamed;
  const size_t piece = tuning.piece_bytes * (way == Way::long_pipeline ? 4 : 1);
  piece_bytes_ = std::min(piece, slot / 3 / kCacheLine * kCacheLine);
  chunk_bytes_ = std::min({slot, tuning.chunk_bytes, in_pieces ? 4 * piece_bytes_ : slot});
  one_shot_bytes_ = std::min(tuning.one_shot_bytes, chunk_bytes_);
}

// Calls step(chunk) on successive chunks of the slice, at least once, until one fails.
template <class Step>
bool Lane::for_each_chunk(size_t chunk_bytes, const Step& step) const {
  size_t offset = 0;
  do {
    if (!step(part_of(slice_, offset, chunk_bytes))) return false;
    offset += chunk_bytes;
  } while (offset < slice_.bytes);
  return true;
}

// Calls move(offset in the whole tensor, offset in `part`, bytes) for each unbroken run of `part`
// of the block of rank `owner`.
template <class Move>
void Lane::for_each_run(Block block, size_t owner, Span part, const Move& move) const {
  if (part.bytes == 0) return;
  size_t row = part.offset / block.row_bytes, column = part.offset % block.row_bytes;
  for (size_t at = 0; at < part.bytes; ++row, column = 0) {
    const size_t bytes = std::min(part.bytes - at, block.row_bytes - column);
    move((row * channel_.size() + owner) * block.row_bytes + column, at, bytes);
    at += bytes;
  }
}

size_t Lane::cell_of(size_t sender, size_t receiver) const {
  return receiver - (receiver > sender);
}

size_t Lane::cell_bytes() const {
  return chunk_bytes_ / (channel_.size() - 1) / kCacheLine * kCacheLine;
}

void Lane::send(char* to, const char* from, size_t bytes) {
  traffic.written += bytes;
  move(to, from, bytes, way_ == Way::streamed);
  if (way_ == Way::demoted) demote(to, bytes);
}

void Lane::receive(char* to, const char* from, size_t bytes) {
  traffic.read += bytes;
  keep(to, from, bytes);
}

void Lane::keep(char* to, const char* from, size_t bytes) const {
  move(to, from, bytes, streams_result_);
}

// Reduces, in rank order, `own` and this rank's cell in each peer's slot. Cells of no bytes make
// that the start of the slot.
void Lane::reduce(const char* own, size_t inbox_cell_bytes, char* out, char* echo, size_t bytes,
                  Type type, Op op) {
  const size_t size = channel_.size(), rank = channel_.rank();
  const char* sources[kMaxRanks];
  for (size_t peer = 0; peer < size; ++peer)
    sources[peer] =
        peer == rank ? own : channel_.inbox(peer) + cell_of(peer, rank) * inbox_cell_bytes;
  const char* claimed = channel_.swaps() && bytes <= kClaimedBytes ? sources[1 - rank] : nullptr;
  const bool sends = echo && (way_ == Way::streamed || way_ == Way::demoted);
  kernels_.reduce({type, op, sources, size, out, sends ? nullptr : echo, claimed}, 0, bytes);
  traffic.read += (size - 1) * bytes;
  if (sends) return send(echo, out, bytes);
  if (echo) traffic.written += bytes;
}

// Every rank publishes everything and reduces everything: one step, but each rank reads
// (N - 1) times the payload.
bool Lane::one_shot(const char* in, char* out, size_t bytes, Type type, Op op) {
  send(channel_.outbox(), in, bytes);
  if (!channel_.exchange()) return false;
  reduce(in, 0, out, nullptr, bytes, type, op);
  return true;
}

// The chunk is cut into one *share* per rank, its owner. First each rank sends every owner its
// share. Then each owner reduces its share into both its output and its slot, and the others copy
// it from there. Two steps, but a rank reads less than twice the payload whatever N is.
bool Lane::two_shot(const char* in, char* out, size_t bytes, Type type, Op op) {
  const size_t size = channel_.size(), rank = channel_.rank();
  const size_t share_bytes = (bytes + size * kCacheLine - 1) / (size * kCacheLine) * kCacheLine;
  const auto share_of = [&](size_t owner) {
    return part_of({0, bytes}, owner * share_bytes, share_bytes);
  };

  for (size_t peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    const Span share = share_of(peer);
    send(channel_.outbox() + cell_of(rank, peer) * share_bytes, in + share.offset, share.bytes);
  }
  if (!channel_.exchange()) return false;

  const Span own = share_of(rank);
  reduce(in + own.offset, share_bytes, out + own.offset, channel_.outbox(), own.bytes, type, op);
  if (!channel_.exchange()) return false;

  for (size_t turn = 1; turn < size; ++turn) {  // Staggered, so that ranks read different peers.
    const size_t peer = (rank + turn) % size;
    const Span share = share_of(peer);
    receive(out + share.offset, channel_.inbox(peer), share.bytes);
  }
  return true;
}

bool Lane::all_reduce(const char* in, char* out, Type type, Op op, const Norm* norm) {
  if (way_ == Way::pipeline) return pair_all_reduce(in, out, type, op);
  const bool whole = slice_.bytes <= one_shot_bytes_ || way_ == Way::one_shot;
  const size_t row_bytes = norm ? norm->width * size_of(type) : 0;
  size_t rows_done = row_bytes ? slice_.offset / row_bytes : 0;
  return for_each_chunk(whole ? chunk_bytes_ : cell_bytes() * channel_.size(), [&](Span chunk) {
    const auto algorithm = whole ? &Lane::one_shot : &Lane::two_shot;
    if (!(this->*algorithm)(in + chunk.offset, out + chunk.offset, chunk.bytes, type, op))
      return false;
    if (row_bytes == 0) return true;
    kernels_.norm(*norm, rows_done, chunk.end() / row_bytes);
    rows_done = chunk.end() / row_bytes;
    return true;
  });
}

// Each rank publishes a chunk of its block, and copies every rank's chunk into place.
bool Lane::all_gather(const char* in, char* out, Block block) {
  const size_t size = channel_.size(), rank = channel_.rank(), row = block.row_bytes;
  if (way_ == Way::pipeline && block.rows == 1)
    return pair_exchange(in, out + (1 - rank) * row, in, out + rank * row);
  return for_each_chunk(chunk_bytes_, [&](Span chunk) {
    send(channel_.outbox(), in + chunk.offset, chunk.bytes);
    if (!channel_.exchange()) return false;
    for (size_t turn = 0; turn < size; ++turn) {
      const size_t owner = (rank + turn) % size;
      const char* from = owner == rank ? in + chunk.offset : channel_.inbox(owner);
      for_each_run(block, owner, chunk, [&](size_t whole, size_t at, size_t bytes) {
        keep(out + whole, from + at, bytes);
      });
    }
    traffic.read += (size - 1) * chunk.bytes;
    return true;
  });
}

// The first half of two_shot, with a chunk of each rank's block as that rank's share.
bool Lane::reduce_scatter(const char* in, char* out, Block block, Type type, Op op) {
  const size_t size = channel_.size(), rank = channel_.rank(), cell = cell_bytes();
  return for_each_chunk(cell, [&](Span chunk) {
    for (size_t peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      char* const to = channel_.outbox() + cell_of(rank, peer) * cell;
      for_each_run(block, peer, chunk, [&](size_t whole, size_t at, size_t bytes) {
        send(to + at, in + whole, bytes);
      });
    }
    if (!channel_.exchange()) return false;

    char* const result = out + chunk.offset;
    const char* own = result;
    if (block.rows == 1)
      own = in + rank * block.row_bytes + chunk.offset;
    else
      for_each_run(block, rank, chunk, [&](size_t whole, size_t at, size_t bytes) {
        std::memcpy(result + at, in + whole, bytes);
      });
    reduce(own, cell, result, nullptr, chunk.bytes, type, op);
    return true;
  });
}

bool Lane::all_to_all(const char* in, char* out, size_t bytes) {
  const size_t own = channel_.rank() * bytes, other = bytes - own;
  if (way_ == Way::pipeline) return pair_exchange(in + other, out + other, in + own, out + own);
  Span spans[kMaxRanks];
  for (size_t rank = 0; rank < channel_.size(); ++rank) spans[rank] = {rank * bytes, bytes};
  return all_to_all(in, out, spans, spans);
}

// Each step moves one cell between every two ranks, in both directions.
bool Lane::all_to_all(const char* in, char* out, const Span* sends, const Span* receives) {
  const size_t size = channel_.size(), rank = channel_.rank(), cell = cell_bytes();
  return for_each_chunk(cell, [&](Span chunk) {
    const auto chunk_of = [&](Span span) { return part_of(span, chunk.offset, chunk.bytes); };
    for (size_t peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const Span part = chunk_of(sends[peer]);
      send(channel_.outbox() + cell_of(rank, peer) * cell, in + part.offset, part.bytes);
    }
    if (!channel_.exchange()) return false;
    for (size_t turn = 0; turn < size; ++turn) {
      const size_t peer = (rank + turn) % size;
      const Span part = chunk_of(receives[peer]);
      if (peer == rank)
        keep(out + part.offset, in + chunk_of(sends[rank]).offset, part.bytes);
      else
        receive(out + part.offset, channel_.inbox(peer) + cell_of(peer, rank) * cell, part.bytes);
    }
    return true;
  });
}

// The root publishes the next chunk while the others copy out the last one.
bool Lane::broadcast(const char* in, char* out, size_t root) {
  const bool sending = channel_.rank() == root;
  return for_each_chunk(chunk_bytes_, [&](Span chunk) {
    if (sending) send(channel_.outbox(), in + chunk.offset, chunk.bytes);
    if (!channel_.exchange()) return false;
    if (sending)
      keep(out + chunk.offset, in + chunk.offset, chunk.bytes);
    else
      receive(out + chunk.offset, channel_.inbox(root), chunk.bytes);
    return true;
  });
}

}  // namespace arh

// The collectives, as the steps of one lane. Each writes no output before its first exchange, and
// returns false if the channel failed. collectives.h says what they compute.
#pragma once

#include <algorithm>

#include "../simd/kernels.h"
#include "../transport/protocol.h"
#include "tuner.h"

namespace arh {

// Bytes that this rank has written to, and read from, the segment.
struct Traffic {
  uint64_t written = 0, read = 0;
};

// A rank's *block* of a tensor that is gathered or scattered along some dimension: `rows` runs of
// `row_bytes`. In the whole tensor, each row of rank 0 is followed by that row of rank 1, and so
// on.
struct Block {
  size_t rows, row_bytes;
  size_t bytes() const { return rows * row_bytes; }
};

struct Span {
  size_t offset, bytes;
  size_t end() const { return offset + bytes; }
};

// The part of `whole` that starts `offset` into it and is at most `most` long. It may be empty.
inline Span part_of(Span whole, size_t offset, size_t most) {
  offset = std::min(offset, whole.bytes);
  return {whole.offset + offset, std::min(most, whole.bytes - offset)};
}

// Copies, unless `to` is `from`. With `streams`, it writes past the caches.
void move(char* to, const char* from, size_t bytes, bool streams);

// A lane moves one *slice* of the payload, or of each rank's block of it. Pointers are to the
// whole.
class Lane {
 public:
  Lane(Channel& channel, const Kernels& kernels, const Tuning& tuning, Way way, Span slice,
       bool streams_result);

  Traffic traffic;

  // With `norm`, the slice is of whole rows.
  bool all_reduce(const char* in, char* out, Type type, Op op, const Norm* norm);
  bool all_gather(const char* in, char* out, Block block);
  bool reduce_scatter(const char* in, char* out, Block block, Type type, Op op);
  bool all_to_all(const char* in, char* out, size_t bytes);
  bool all_to_all(const char* in, char* out, const Span* sends, const Span* receives);
  bool broadcast(const char* in, char* out, size_t root);

 private:
  bool one_shot(const char* in, char* out, size_t bytes, Type type, Op op);
  bool two_shot(const char* in, char* out, size_t bytes, Type type, Op op);
  bool pair_all_reduce(const char* in, char* out, Type type, Op op);
  bool pair_exchange(const char* from, char* to, const char* own_from, char* own_to);
  void reduce(const char* own, size_t inbox_cell_bytes, char* out, char* echo, size_t bytes,
              Type type, Op op);
  size_t cell_of(size_t sender, size_t receiver) const;
  size_t cell_bytes() const;
  void send(char* to, const char* from, size_t bytes);
  void receive(char* to, const char* from, size_t bytes);
  void keep(char* to, const char* from, size_t bytes) const;
  template <class Step>
  bool for_each_chunk(size_t chunk_bytes, const Step& step) const;
  template <class Move>
  void for_each_run(Block block, size_t owner, Span part, const Move& move) const;

  Channel& channel_;
  const Kernels& kernels_;
  Way way_;
  Span slice_;
  bool streams_result_;
  size_t chunk_bytes_, piece_bytes_, one_shot_bytes_;
};

}  // namespace arh

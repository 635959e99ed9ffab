#include "tuner.h"

#include <algorithm>
#include <utility>

#include "../transport/protocol.h"

namespace arh {

bool Tuning::fits(size_t ranks, size_t slot_bytes) const {
  return (slot_bytes | chunk_bytes | piece_bytes) % kCacheLine == 0 &&
         ranks * kCacheLine <= chunk_bytes && chunk_bytes <= slot_bytes && piece_bytes > 0 &&
         3 * piece_bytes <= slot_bytes && lane_bytes > 0 && lanes > 0 && direct_bytes > 0;
}

Tuner::Choice Tuner::choose(Ways ways, Way first) {
  if (untried_) return {tried_, true};
  if (gap_ == kFirstGap) best_ = first;
  if (calls_++ < gap_) return {best_, false};
  untried_ = ways;
  tried_ = held_ = best_;  // The others are measured against it.
  rematched_ = false;
  least_ = UINT64_MAX;
  calls_ = 0;
  gap_ = std::min(kLongestGap, 8 * gap_);
  return {tried_, true};
}

void Tuner::record(uint64_t nanoseconds, size_t bytes) {
  const unsigned warming = bytes <= kWarmedBytes ? 2 : 0;
  if (++calls_ <= warming) return;
  uint64_t cost = (nanoseconds << 16) / bytes;
  if (tried_ != held_) cost += cost / 32;  // A smaller gain may be noise.
  if (cost < least_) least_ = cost, best_ = tried_;
  const bool hopeless = cost / 3 > least_ / 2;
  if (calls_ < warming + 2 && !hopeless) return;
  untried_ &= ~only(tried_);
  if (!untried_ && best_ != held_ && !std::exchange(rematched_, true)) untried_ = only(held_);
  tried_ = first_of(untried_);
  calls_ = 0;
}

}  // namespace arh

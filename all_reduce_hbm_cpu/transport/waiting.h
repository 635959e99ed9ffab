// What a wait is made of: it spins for some microseconds, yields for kYieldSeconds, and then sleeps
// in naps.
//
// A yield to a process that computes costs a whole time slice, whereas a sleeper that is woken runs
// at once. So after a yield that took kSliceSeconds, a channel counts the machine as *busy* for a
// while, and meanwhile sleeps without yielding. That changes only how long a wait takes.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdint>

namespace arh {

constexpr int kSpins = 512;
constexpr double kYieldSeconds = 2e-3;
constexpr double kSliceSeconds = 1e-3;
constexpr double kBusySpinSeconds = 50e-6;  // on a busy machine, if the rank has a core of its own
constexpr timespec kNap = {0, 50'000'000};

// On a quiet machine too a yield is slow now and then, when a peer computes. So the while starts
// short, and grows with each slow yield, until quick ones have lasted for several time slices.
class Busy {
 public:
  bool at(double time) const { return time < until_; }

  void note_yield(double start, double end) {
    if (end - start > kSliceSeconds) {
      until_ = end + seconds_;
      seconds_ = std::min(4 * seconds_, kLongestSeconds);
      quick_seconds_ = 0;
    } else if ((quick_seconds_ += end - start) > kQuietSeconds) {
      seconds_ = kShortestSeconds;
    }
  }

 private:
  static constexpr double kShortestSeconds = 2e-3, kLongestSeconds = 0.25;
  static constexpr double kQuietSeconds = 10e-3;
  double until_ = 0, seconds_ = kShortestSeconds;  // of the next while
  double quick_seconds_ = 0;                       // since the last slow yield
};

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Sleeps unless the 32 bits at `word` differ from `seen`. It may return early.
inline void sleep_while(const void* word, uint32_t seen, const timespec* longest) {
  syscall(SYS_futex, word, FUTEX_WAIT, seen, longest, nullptr, 0);
}

inline void wake_all(const void* word) {
  syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace arh

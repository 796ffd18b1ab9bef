// Prints how many GB/s the CPU back end's threads can read from memory: the best of several passes
// over 2 GiB, with each thread following from one to eight streams, and prefetching near or far.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "backend/ref/host_limits.h"

namespace {

constexpr int64_t kBytes = int64_t{2} << 30;
constexpr int64_t kHugePageBytes = 2 << 20;

using Line = uint64_t __attribute__((vector_size(64)));

struct Pattern {
  int streams;
  int lines_ahead;
};

[[gnu::target_clones("avx512f", "avx2", "default")]] uint64_t read_lines(const Line* lines,
                                                                         int64_t count,
                                                                         Pattern pattern) {
  // An odd length keeps the streams out of each other's sets in the caches.
  const int64_t length = (count / pattern.streams - 37) | 1;
  Line all = {};
  for (int64_t index = 0; index < length; ++index) {
    for (int stream = 0; stream < pattern.streams; ++stream) {
      __builtin_prefetch(lines + stream * length + index + pattern.lines_ahead);
      all ^= lines[stream * length + index];
    }
  }
  return all[0] ^ all[1] ^ all[2] ^ all[3] ^ all[4] ^ all[5] ^ all[6] ^ all[7];
}

double seconds_to_read(const Line* lines, int threads, Pattern pattern) {
  const int64_t share = kBytes / int64_t{sizeof(Line)} / threads;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::jthread> readers(threads);
  for (int thread = 0; thread < threads; ++thread) {
    readers[thread] = std::jthread([=] {
      [[maybe_unused]] const volatile uint64_t kept =
          read_lines(lines + thread * share, share, pattern);
    });
  }
  readers.clear();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main() {
  void* memory = std::aligned_alloc(kHugePageBytes, kBytes + kHugePageBytes);
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  double least = 1e9;
  for (const int streams : {1, 2, 4, 8}) {
    for (const int lines_ahead : {0, 16, 64, 128}) {
      least =
          std::min(least, seconds_to_read(static_cast<Line*>(memory), sapwood::ref::usable_cores(),
                                          {streams, lines_ahead}));
    }
  }
  std::free(memory);
  std::printf("%.2f\n", 1e-9 * kBytes / least);
}

#include "tiers/store/runs.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>

#include "base/arithmetic.h"

namespace sapwood::store {

void for_each_run(size_t total, size_t run_length, int threads,
                  const std::function<void(size_t first, size_t count)>& work) {
  std::atomic<size_t> next = 0;
  const auto take_runs = [&] {
    for (size_t first = next.fetch_add(run_length); first < total;
         first = next.fetch_add(run_length)) {
      work(first, std::min(run_length, total - first));
    }
  };
  const size_t wanted = std::min<size_t>(threads, ceil_div(total, run_length));
  std::vector<std::jthread> others;
  try {
    while (others.size() + 1 < wanted && next < total) {
      others.emplace_back(take_runs);
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
  }
  take_runs();
}

size_t run_length(std::span<const StorePage> pages, int64_t bytes, int64_t most) {
  int64_t largest = 1;
  for (const StorePage& page : pages) {
    largest = std::max(largest, page.bytes());
  }
  return std::clamp<int64_t>(bytes / largest, 1, most);
}

}  // namespace sapwood::store

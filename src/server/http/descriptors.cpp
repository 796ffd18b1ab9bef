#include "server/http/descriptors.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace sapwood {
namespace {

// Enough for the active batches, image downloads and a store's threads.
constexpr int64_t kMostReserved = 128;

rlimit file_limits() {
  rlimit limits{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limits);
  return limits;
}

}  // namespace

DescriptorBudget::DescriptorBudget() {
  rlimit limits = file_limits();
  limits.rlim_cur = limits.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limits);
  refresh();
}

void DescriptorBudget::refresh() {
  limit_ = std::min<rlim_t>(file_limits().rlim_cur, std::numeric_limits<int>::max());
  if (spare_ < 0) {
    spare_ = open("/dev/null", O_RDONLY | O_CLOEXEC);
  }
}

int64_t DescriptorBudget::reserve() const {
  return std::min(limit_ / 4, kMostReserved);
}

bool DescriptorBudget::release_spare() {
  return spare_ >= 0 && close(std::exchange(spare_, -1)) == 0;
}

}  // namespace sapwood

// How much of this machine the process may use, containers' limits included.
#pragma once

#include <cstdint>
#include <string>

namespace sapwood::ref {

struct HostMemory {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // counting the page cache, which the kernel gives up when asked
};

// Both read /proc and /sys under `root`, and know cgroups of versions 1 and 2.
HostMemory host_memory(const std::string& root = "");
int usable_cores(const std::string& root = "");

}  // namespace sapwood::ref

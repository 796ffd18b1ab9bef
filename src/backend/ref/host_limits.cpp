#include "backend/ref/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <vector>

namespace sapwood::ref {
namespace {

// The word at `index`, counted from the one after `label`, or from the start if that is empty.
// Nothing if the file is missing or the word is not a number, such as "max".
std::optional<int64_t> read_number(const std::string& path, std::string_view label = "",
                                   int index = 0) {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) {
  }
  for (int count = 0; count <= index; ++count) {
    file >> word;
  }
  int64_t number = 0;
  if (!file || std::from_chars(word.data(), word.data() + word.size(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return number;
}

// The process's group and all above it, any of which may set a limit. A container often mounts its
// own group as the top one, so that the deeper folders do not exist.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // "id:controller,controller:/path"
    const size_t names_start = line.find(':') + 1;
    const size_t names_end = line.find(':', names_start);
    const std::string names = line.substr(names_start, names_end - names_start);
    if (names.empty() || ("," + names + ",").find("," + controller + ",") != std::string::npos) {
      const std::string mount = root + "/sys/fs/cgroup/" + (names.empty() ? "" : controller);
      const std::string path = line.substr(names_end + 1) + "/";
      for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
        folders.push_back(mount + path.substr(0, end + 1));
      }
    }
  }
  return folders;
}

int cores_in_affinity() {
  std::vector<cpu_set_t> sets(8);  // of 1,024 cores each
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, sets.data()) != 0) {
    return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  }
  return CPU_COUNT_S(bytes, sets.data());
}

}  // namespace

HostMemory host_memory(const std::string& root) {
  const int64_t installed_kib = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 1024;
  const int64_t total_kib =
      read_number(root + "/proc/meminfo", "MemTotal:").value_or(installed_kib);
  const int64_t free_kib = read_number(root + "/proc/meminfo", "MemAvailable:").value_or(total_kib);
  HostMemory memory = {total_kib * 1024, free_kib * 1024};

  const auto apply_limit = [&](const std::string& folder, const char* file, const char* used) {
    if (const auto limit_bytes = read_number(folder + file)) {
      const int64_t used_bytes = read_number(folder + "memory.stat", used).value_or(0);
      memory.total_bytes = std::min(memory.total_bytes, *limit_bytes);
      memory.free_bytes = std::clamp<int64_t>(*limit_bytes - used_bytes, 0, memory.free_bytes);
    }
  };
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    apply_limit(folder, "memory.max", "anon");
    apply_limit(folder, "memory.limit_in_bytes", "total_rss");
  }
  return memory;
}

int usable_cores(const std::string& root) {
  int64_t cores = cores_in_affinity();
  // Rounds down, because threads that outrun their quota are all stopped together.
  const auto apply_quota = [&](std::optional<int64_t> quota_us, std::optional<int64_t> period_us) {
    if (quota_us > 0 && period_us > 0) {
      cores = std::min(cores, *quota_us / *period_us);
    }
  };
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    apply_quota(read_number(folder + "cpu.max"), read_number(folder + "cpu.max", "", 1));
    apply_quota(read_number(folder + "cpu.cfs_quota_us"),
                read_number(folder + "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace sapwood::ref

#include "exec/mesh/numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "base/log.h"

namespace sapwood {
namespace {

using CoreSet = std::array<cpu_set_t, 8>;  // of 1,024 cores each

}  // namespace

NumaNode::NumaNode(int number, const std::string& root) : number_(number) {
  std::ifstream list(format("{}/sys/devices/system/node/node{}/cpulist", root, number));
  if (!list) {
    throw StartupError("--numa-node names node {}, which this machine does not have", number);
  }
  CoreSet allowed{};
  sched_getaffinity(0, sizeof allowed, allowed.data());
  for (int first = 0; list >> first; list.ignore()) {  // "0-3,8,10-11"
    int last = first;
    if (list.peek() == '-') {
      list.ignore() >> last;
    }
    for (int core = first; core <= last; ++core) {
      if (CPU_ISSET_S(core, sizeof allowed, allowed.data())) {
        cores_.push_back(core);
      }
    }
  }
  if (cores_.empty()) {
    throw StartupError("--numa-node names node {}, which has no core that this process may use",
                       number);
  }
}

void NumaNode::enter() const {
  CoreSet cores{};
  for (const int core : cores_) {
    CPU_SET_S(core, sizeof cores, cores.data());
  }
  constexpr int kWordBits = 64;
  std::vector<uint64_t> nodes(number_ / kWordBits + 1);
  nodes.back() = uint64_t{1} << number_ % kWordBits;
  // Containers often forbid the second call. Pages then still lie where they are first written.
  if (sched_setaffinity(0, sizeof cores, cores.data()) != 0 ||
      syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes.data(), nodes.size() * kWordBits + 1) != 0) {
    log_warning("a rank is not fully bound to NUMA node {}: {}", number_,
                std::generic_category().message(errno));
  }
}

}  // namespace sapwood

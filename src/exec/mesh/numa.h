// Keeps a rank on one NUMA node.
#pragma once

#include <string>
#include <vector>

namespace sapwood {

class NumaNode {
 public:
  // Reads /sys under `root`. Throws a StartupError if the calling thread may use none of its cores.
  explicit NumaNode(int number, const std::string& root = "");

  const std::vector<int>& cores() const { return cores_; }  // that the thread may use

  // From now on the calling thread, and those that it starts, run on these cores. Their memory
  // comes from the node for as long as that has any.
  void enter() const;

 private:
  int number_;
  std::vector<int> cores_;
};

}  // namespace sapwood

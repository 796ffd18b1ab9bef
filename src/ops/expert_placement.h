// What an ExpertsOp offers if it can run with only some of a layer's experts.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace sapwood {

class ExpertPlacement {
 public:
  static constexpr int32_t kElsewhere = -1;

  // For each expert that a router may choose, its index in the op's spec. One that is elsewhere
  // adds nothing to the output.
  void place(std::vector<int32_t> table) { table_ = std::move(table); }

 protected:
  ~ExpertPlacement() = default;

  int32_t held_as(int32_t expert) const { return table_.empty() ? expert : table_[expert]; }

 private:
  std::vector<int32_t> table_;  // empty: the op has them all
};

}  // namespace sapwood

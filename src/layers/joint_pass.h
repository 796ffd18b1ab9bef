// What a pass through the model knows of those that run beside it, in the other attention groups.
#pragma once

#include <algorithm>
#include <vector>

namespace sapwood {

class Turns;

struct JointPass {
  void add_group(int own_tokens, int longer_half, int longest_row) {
    tokens.push_back(own_tokens);
    most_tokens = std::max(most_tokens, longer_half);
    has_prompts |= longest_row > 1;
  }

  int spare_slot = 0;  // of padding rows
  // By attention group; 0 for one that only runs a padding row. Empty if all passes have the same
  // shape, and then the next two are unused.
  std::vector<int> tokens{};
  int most_tokens = 0;       // of any group, in either half
  bool has_prompts = false;  // a row of some group feeds several tokens that are not drafts
  Turns* turns = nullptr;    // if it is one of two halves of a step
};

}  // namespace sapwood

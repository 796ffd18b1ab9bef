// What a model's layers share or leave to the executor, gathered while the model is built.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/id.h"
#include "format/cache_layout.h"
#include "format/page_cut.h"
#include "layers/outline.h"
#include "ops/attention.h"
#include "ops/comm.h"
#include "ops/moe.h"

namespace sapwood {

class Adaptation;

using ClaimId = Id<struct ClaimTag>;
using RotaryId = Id<struct RotaryTag>;

struct Assembly {
  // One layer's share of a plane of the layout.
  struct Claim {
    bool is_striped() const { return std::ranges::any_of(cuts, &PageCut::is_stripe); }

    int group = 0;
    int plane = 0;
    int layer = 0;
    int heads = 0;  // if not 0, a page is [heads, page_tokens] rows, and its op can mask a tree
    PageCuts cuts{};
  };

  struct Rotary {
    RotarySpec spec;
    std::unique_ptr<RotaryOp> op;
  };

  struct LabeledOp {
    std::string label;
    const Op* op = nullptr;  // owned by its layer
  };

  CacheLayout layout;
  Mesh mesh;
  Comm* comm = nullptr;          // null for a single rank, and in a plan
  std::vector<Claim> claims;     // by ClaimId
  std::vector<Rotary> rotaries;  // by RotaryId
  std::vector<LabeledOp> ops;
  std::shared_ptr<std::byte> selection_memory;  // of sparse attention; it outlives a sublayer
  int selection_columns = 0;
  Outline outline{};  // given to a stage; a whole model fills it in
  std::function<void(const ExpertsSpec&, ExpertsOp&)>
      on_experts;                    // if set, sees each layer of experts
  Adaptation* adaptation = nullptr;  // null unless adapters are served
};

}  // namespace sapwood

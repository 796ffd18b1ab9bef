// What a pipeline stage must know of the layers that it does not build. A plan of the whole model
// finds it.
#pragma once

#include <vector>

#include "format/cache_layout.h"
#include "layers/adaptation.h"

namespace sapwood {

struct Outline {
  std::vector<Retention> cache_groups;  // so that a group has the same number in every stage
  int shared_selection_columns = 0;     // if some layer attends by an earlier one's choice
  int lookahead = 0;  // as in CacheLayout; not 0 if a draft head runs on the last stage
  std::vector<int> tapped_layers{};       // whose inputs that head reads, in order
  std::vector<Projection> projections{};  // of all layers, for which an adapter has terms
};

}  // namespace sapwood

// How ranks divide one layer's cached page, in terms that need no knowledge of its contents.
#pragma once

#include <vector>

#include "format/mesh.h"

namespace sapwood {

// The undivided page is `rounds` times a row of sections, whose sizes are in the given ratio. Each
// section has an equal part for each peer, in their order. A rank's page is its parts, end to end.
struct PageCut {
  Peer peer;
  int rounds = 1;
  std::vector<int> sections = {1};
  bool is_stripe = false;  // each round is a run of positions, one for each peer
};

// Each cuts what the one before has left. With none, the rank has the whole page.
using PageCuts = std::vector<PageCut>;

}  // namespace sapwood

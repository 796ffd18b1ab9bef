// How the simulator reports a broken rule. It throws, because nothing after that means anything.
#pragma once

#include <stdexcept>

namespace sapwood::sim {

inline void require(bool holds, const char* rule) {
  if (!holds) {
    throw std::logic_error(rule);
  }
}

}  // namespace sapwood::sim

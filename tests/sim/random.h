// Seeded draws that are the same with every standard library.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/arithmetic.h"

namespace sapwood::sim {

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  // Both bounds are included.
  int between(int least, int most) {
    return least + static_cast<int>(random_bits(seed_, draws_++) % (most - least + 1));
  }

  bool one_in(int cases) { return between(1, cases) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  uint64_t seed_;
  uint64_t draws_ = 0;
};

}  // namespace sapwood::sim

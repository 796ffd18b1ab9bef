#include "layers/rearrange.h"

namespace sapwood {

RowOrder& RowOrder::append(int first, int count) {
  return append_rotary(first, count, /*interleaved=*/false);
}

RowOrder& RowOrder::append_rotary(int first, int count, bool interleaved) {
  const int pairs = count / 2;
  for (int index = 0; index < count; ++index) {
    rows_.push_back(first + (interleaved ? index % pairs * 2 + index / pairs : index));
  }
  return *this;
}

}  // namespace sapwood

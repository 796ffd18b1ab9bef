// The pixels behind some of a prompt's tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/sha256.h"

namespace sapwood {

// An image, or one tile of it, at the size at which the model sees it.
struct Picture {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // line by line
  // It becomes a grid of tokens, which the prompt has line by line too.
  int rows = 0;
  int columns = 0;
  Digest hash{};  // of the above, and of how the bytes become numbers

  int tokens() const { return rows * columns; }
};

struct PlacedPicture {
  int start = 0;  // the position of its first token
  std::shared_ptr<const Picture> picture;

  int end() const { return start + picture->tokens(); }
};

using PromptPictures = std::vector<PlacedPicture>;  // in order, and not overlapping

}  // namespace sapwood

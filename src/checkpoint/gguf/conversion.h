// What llama.cpp's converter does to the weights of an architecture, besides renaming them.
#pragma once

#include "checkpoint/gguf/container.h"

namespace sapwood::gguf {

struct Conversion {
  bool offsets_norms = false;  // the file's gains include the 1 that the model adds
  bool pairs_halves = false;   // the rows of queries and keys that rotate together are neighbours
};

Conversion conversion_of(const Container& container);

}  // namespace sapwood::gguf

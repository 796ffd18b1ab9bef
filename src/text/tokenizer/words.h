// Text on its way from the added tokens, through the normalizer and pre-tokenizer, to the model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sapwood::tokenization {

struct Span {
  size_t begin;
  size_t end;

  std::string_view of(std::string_view text) const { return {text.data() + begin, end - begin}; }
};

// What lies between two added tokens. Always valid UTF-8.
struct Passage {
  std::string text;
  bool starts_input;  // whether `text` begins with what was the first character of the input
};

// A passage cut into the words that the model encodes one by one.
struct Words : Passage {
  std::vector<Span> spans;  // in order, and none is empty
};

}  // namespace sapwood::tokenization

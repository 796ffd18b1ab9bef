// The "decoder" of tokenizer.json, restated so that a text can be decoded a token at a time: each
// token has bytes of its own, and a few rules cover the rest.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood::tokenization {

class Decoder {
 public:
  using Step = std::function<void(std::string& token, bool is_first)>;

  // Refuses a decoder that must see the whole text.
  explicit Decoder(const Json& component);

  std::string bytes_of(std::string_view spelling, bool is_first) const;
  DecodingRules rules() const { return rules_; }

 private:
  void add_token_step(const Json& step, const std::string& type);
  void add_text_step(const Json& step, const std::string& type);

  std::vector<Step> steps_;
  DecodingRules rules_;
};

}  // namespace sapwood::tokenization

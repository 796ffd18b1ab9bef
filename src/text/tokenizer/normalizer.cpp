#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/bert_normalizer.h"
#include "text/tokenizer/character_map.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

using Step = Normalizer::Step;

Step normal_form(NormalForm form) {
  return [form](Passage& passage) { passage.text = normalize(passage.text, form); };
}

Step prepend(std::string prefix) {
  return [prefix = std::move(prefix)](Passage& passage) {
    if (!passage.text.empty()) {
      passage.text.insert(0, prefix);
    }
  };
}

Step replace(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](Passage& passage) {
    if (passage.text.empty()) {
      return;
    }
    // A replacement takes the place of the last character that it replaces.
    const size_t kept_bytes = content.empty() ? 0 : first_character(passage.text).bytes;
    const Span first = pattern.replace_all(passage.text, content);
    passage.starts_input &= first.begin > 0 || first.end <= kept_bytes;
  };
}

Step strip(bool left, bool right) {
  return [left, right](Passage& passage) {
    std::string& text = passage.text;
    const size_t leading = left ? leading_space_bytes(text) : 0;
    text.erase(0, leading);
    text.resize(text.size() - (right ? trailing_space_bytes(text) : 0));
    passage.starts_input &= leading == 0;
  };
}

void strip_accents(Passage& passage) {
  rewrite_characters(passage, [](std::string& out, char32_t code, std::string_view bytes) {
    out += is_mark(code) ? "" : bytes;
  });
}

Step make_step(const Json& step) {
  const std::string type = string_field(step, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return normal_form({.compatibility = type[2] == 'K', .composed = type.back() == 'C'});
  }
  if (type == "Lowercase") {
    return [](Passage& passage) { passage.text = lowercase(passage.text); };
  }
  if (type == "Prepend") {
    return prepend(string_field(step, "prepend"));
  }
  if (type == "Replace") {
    return replace(Pattern::of_step(step), string_field(step, "content"));
  }
  if (type == "Strip") {
    return strip(bool_field(step, "strip_left", true), bool_field(step, "strip_right", true));
  }
  if (type == "StripAccents") {
    return strip_accents;
  }
  if (type == "BertNormalizer") {
    return normalize_as_bert(step);
  }
  if (type == "Precompiled") {
    return map_characters(step);
  }
  throw StartupError("the normalizer {} is not supported", type);
}

}  // namespace

Normalizer::Normalizer(const Json& component) {
  for (const Json* step : steps_of(component, "normalizers")) {
    steps_.push_back(make_step(*step));
  }
}

Passage Normalizer::normalize(Passage passage) const {
  for (const Step& step : steps_) {
    step(passage);
  }
  return passage;
}

}  // namespace sapwood::tokenization

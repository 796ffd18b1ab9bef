#include "text/tokenizer/decoder.h"

#include <charconv>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/word_piece.h"

namespace sapwood::tokenization {
namespace {

using Step = Decoder::Step;

void separate_with_space(std::string& token, bool is_first) {
  if (!is_first) {
    token.insert(token.begin(), ' ');
  }
}

// "<0x41>" becomes "A".
void read_byte_token(std::string& token, bool /*is_first*/) {
  uint8_t byte = 0;
  if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
      std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
    token.assign(1, static_cast<char>(byte));
  }
}

Step replace(const Json& step) {
  return [pattern = Pattern::of_step(step), content = string_field(step, "content")](
             std::string& token, bool /*is_first*/) { pattern.replace_all(token, content); };
}

Step metaspace(const Metaspace& settings) {
  const bool prepends = settings.prepend != Metaspace::Prepend::kNever;
  return [marker = Pattern::literal(settings.marker), prepends](std::string& token, bool is_first) {
    marker.replace_all(token, is_first && prepends ? "" : " ");
  };
}

Step strip(const Json& step) {
  return [content = string_field(step, "content"), start = count_field(step, "start"),
          stop = count_field(step, "stop")](std::string& token, bool /*is_first*/) {
    for (int count = 0; count < start && !content.empty() && token.starts_with(content); ++count) {
      token.erase(0, content.size());
    }
    for (int count = 0; count < stop && !content.empty() && token.ends_with(content); ++count) {
      token.resize(token.size() - content.size());
    }
  };
}

}  // namespace

Decoder::Decoder(const Json& component) {
  if (component.is_null()) {
    steps_.emplace_back(separate_with_space);
  }
  bool is_fused = false;  // from then on, a step sees the whole text as one token
  for (const Json* step : steps_of(component, "decoders")) {
    const std::string type = string_field(*step, "type");
    if (type != "Fuse") {
      is_fused ? add_text_step(*step, type) : add_token_step(*step, type);
    }
    is_fused |= type == "Fuse" || type == "ByteLevel";
  }
}

void Decoder::add_token_step(const Json& step, const std::string& type) {
  // After ByteFallback a token may be part of a character, which only a literal search can take.
  const bool sees_bytes = rules_.replaces_each_byte;
  const bool is_literal =
      step["pattern"].find("Regex") == nullptr && step["pattern"]["String"] != Json("");
  if (type == "ByteLevel" && !sees_bytes) {
    steps_.emplace_back([](std::string& token, bool /*is_first*/) { read_spelled_bytes(token); });
  } else if (type == "ByteFallback") {
    steps_.emplace_back(read_byte_token);
    rules_.replaces_each_byte = true;
  } else if (type == "Replace" && (is_literal || !sees_bytes)) {
    steps_.push_back(replace(step));
  } else if (type == "Metaspace") {
    steps_.push_back(metaspace(Metaspace(step)));
  } else if (type == "WordPiece" && !sees_bytes) {
    steps_.push_back(join_word_pieces(step));
  } else if (type == "Strip" && !sees_bytes) {
    steps_.push_back(strip(step));
  } else {
    throw StartupError("the decoder {} is not supported{}", type,
                       sees_bytes ? " after ByteFallback" : "");
  }
}

void Decoder::add_text_step(const Json& step, const std::string& type) {
  if (type != "Strip" || string_field(step, "content").size() != 1 ||
      count_field(step, "stop") != 0 || rules_.leading_strip_count != 0) {
    throw StartupError(
        "the decoder {} is not supported after Fuse or ByteLevel, where only one Strip of a "
        "leading ASCII character is",
        type);
  }
  rules_.leading_character = string_field(step, "content")[0];
  rules_.leading_strip_count = count_field(step, "start");
}

std::string Decoder::bytes_of(std::string_view spelling, bool is_first) const {
  std::string bytes(spelling);
  for (const Step& step : steps_) {
    step(bytes, is_first);
  }
  return bytes;
}

}  // namespace sapwood::tokenization

#include "text/parsers/literal_reader.h"

#include <cctype>
#include <charconv>
#include <utility>

#include "base/json.h"
#include "text/parsers/pattern.h"

namespace sapwood {
namespace {

// Leaves room for the request that brings the call back as history.
constexpr size_t kMaxDepth = Json::kMaxDepth - 16;
constexpr std::string_view kReplacementEscape = "\\ufffd";

bool is_among(char byte, std::string_view bytes) {
  return bytes.find(byte) != std::string_view::npos;
}

bool is_word_byte(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return std::isalnum(code) != 0 || code >= 0x80 || is_among(byte, "_+-.");
}

std::optional<std::string> word_as_json(const std::string& word) {
  if (word == "True" || word == "False" || word == "None") {
    return word == "True" ? "true" : word == "False" ? "false" : "null";
  }
  // The parser would skip a byte-order mark.
  if (static_cast<unsigned char>(word.front()) < 0x80 && Json::parse(word)) {
    return word;
  }
  double number = 0;  // as in ".5" and "1."
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  const bool is_number = error == std::errc() && end == word.data() + word.size();
  return is_number && is_among('.', word) ? std::optional(Json(number).dump()) : std::nullopt;
}

char closer_of(char level) {
  return level == '{' ? '}' : level == '[' ? ']' : ')';
}

}  // namespace

LiteralReader LiteralReader::of_keywords() {
  LiteralReader reader;
  reader.expecting_ = Expecting::kKey;
  reader.open_ = "=";
  reader.owes_brace_ = true;
  return reader;
}

ArgumentReader::Status LiteralReader::read(std::string_view& input, Ending ending,
                                           std::string& json) {
  json += std::exchange(owes_brace_, false) ? "{" : "";
  bool is_valid = true;
  while (is_valid && !input.empty() && expecting_ != Expecting::kNothing) {
    if (!word_.empty() && !is_word_byte(input.front())) {
      is_valid = end_word(json);
    } else {
      is_valid = take(input.front(), json);
      input.remove_prefix(is_valid ? 1 : 0);
    }
  }
  if (is_valid && ending == Ending::kStopped && !word_.empty()) {
    is_valid = end_word(json);
  }
  if (is_valid && expecting_ == Expecting::kNothing) {
    return Status::kWhole;
  }
  if (!is_valid || ending == Ending::kStopped) {
    close_all(json);
    return Status::kBroken;
  }
  if (ending == Ending::kCut) {
    json += gap_ + (expecting_ == Expecting::kKey && !word_.empty() ? "\"" : "") + word_;
    json += half_ + escape_;
    return Status::kCut;
  }
  return Status::kReading;
}

bool LiteralReader::take(char byte, std::string& json) {
  if (!escape_.empty()) {
    take_in_escape(byte, json);
  } else if (quote_ != 0) {
    take_in_string(byte, json);
  } else if (!word_.empty()) {
    word_ += byte;
  } else if (is_among(byte, kWhitespace)) {
    gap_ += byte;
  } else {
    return take_punctuation(byte, json) || open_item(byte, json);
  }
  return true;
}

bool LiteralReader::take_punctuation(char byte, std::string& json) {
  if (open_.empty()) {
    return false;
  }
  const bool may_close = expecting_ == Expecting::kComma ||
                         expecting_ == (is_in_object() ? Expecting::kKey : Expecting::kValue);
  if (may_close && byte == closer_of(open_.back())) {
    std::erase(gap_, ',');
    json += std::exchange(gap_, {}) + (is_in_object() ? '}' : ']');
    open_.pop_back();
    expecting_ = open_.empty() ? Expecting::kNothing : Expecting::kComma;
  } else if (expecting_ == Expecting::kComma && byte == ',') {
    gap_ += byte;
    expecting_ = is_in_object() ? Expecting::kKey : Expecting::kValue;
  } else if (expecting_ == Expecting::kColon && byte == (open_.back() == '=' ? '=' : ':')) {
    json += std::exchange(gap_, {}) + ':';
    expecting_ = Expecting::kValue;
  } else {
    return false;
  }
  return true;
}

bool LiteralReader::open_item(char byte, std::string& json) {
  if (expecting_ != Expecting::kValue && expecting_ != Expecting::kKey) {
    return false;
  }
  if (byte == '"' || byte == '\'') {
    quote_ = byte;
    json += std::exchange(gap_, {}) + '"';
  } else if (is_word_byte(byte)) {
    word_ += byte;
  } else if (expecting_ == Expecting::kValue && is_among(byte, "{[(") && open_.size() < kMaxDepth) {
    open_ += byte;
    json += std::exchange(gap_, {}) + (byte == '{' ? '{' : '[');
    expecting_ = byte == '{' ? Expecting::kKey : Expecting::kValue;
  } else {
    return false;
  }
  return true;
}

// A word that is no value is kept as a string, so that its text is not lost.
bool LiteralReader::end_word(std::string& json) {
  const bool is_key = expecting_ == Expecting::kKey;
  const std::optional<std::string> value = is_key ? std::nullopt : word_as_json(word_);
  json += std::exchange(gap_, {}) + value.value_or(Json(word_).dump());
  word_.clear();
  end_item();
  return is_key || value;
}

void LiteralReader::take_in_string(char byte, std::string& json) {
  if (byte != '\\') {
    replace_lone_half(json);
  }
  if (byte == quote_) {
    quote_ = 0;
    json += '"';
    end_item();
  } else if (byte == '\\') {
    escape_ = "\\";
  } else if (byte == '"' || static_cast<unsigned char>(byte) < 0x20) {
    const std::string quoted = Json(std::string_view(&byte, 1)).dump();
    json.append(quoted, 1, quoted.size() - 2);
  } else {
    json += byte;
  }
}

void LiteralReader::take_in_escape(char byte, std::string& json) {
  const bool is_first = escape_.size() == 1;
  const bool fits = is_first ? is_among(byte, "\"\\/bfnrt'ux")
                             : std::isxdigit(static_cast<unsigned char>(byte)) != 0;
  if (!fits) {
    replace_lone_half(json);
    json += '\\' + std::exchange(escape_, {});
    take_in_string(byte, json);
    return;
  }
  escape_ += byte;
  const char kind = escape_[1];
  if (escape_.size() == (kind == 'u' ? 6 : kind == 'x' ? 4 : 2)) {
    end_escape(json);
  }
}

void LiteralReader::end_escape(std::string& json) {
  const std::string escape = std::exchange(escape_, {});
  const char kind = escape[1];
  uint32_t code = 0;
  std::from_chars(escape.data() + 2, escape.data() + escape.size(), code, 16);
  const bool is_low_half = code >= 0xdc00 && code < 0xe000;
  if (is_low_half) {
    json += half_.empty() ? std::string(kReplacementEscape) : std::exchange(half_, {}) + escape;
    return;
  }
  replace_lone_half(json);
  if (code >= 0xd800 && code < 0xdc00) {
    half_ = escape;
  } else {
    json += kind == '\'' ? "'" : kind == 'x' ? "\\u00" + escape.substr(2) : escape;
  }
}

void LiteralReader::replace_lone_half(std::string& json) {
  json += std::exchange(half_, {}).empty() ? "" : kReplacementEscape;
}

void LiteralReader::end_item() {
  if (expecting_ == Expecting::kKey) {
    expecting_ = Expecting::kColon;
  } else {
    expecting_ = open_.empty() ? Expecting::kNothing : Expecting::kComma;
  }
}

void LiteralReader::close_all(std::string& json) {
  if (quote_ != 0) {
    replace_lone_half(json);
    json += (escape_.empty() ? "" : "\\") + escape_ + '"';
    end_item();
  }
  if (expecting_ == Expecting::kColon) {
    json += ":null";
  } else if (expecting_ == Expecting::kValue && (open_.empty() || is_in_object())) {
    json += "null";
  }
  for (; !open_.empty(); open_.pop_back()) {
    json += is_in_object() ? '}' : ']';
  }
}

bool LiteralReader::is_in_object() const {
  return open_.back() == '{' || open_.back() == '=';
}

std::optional<std::string> literal_as_json(std::string_view text) {
  std::string json;
  text = trim(text);
  const auto status = LiteralReader().read(text, Ending::kStopped, json);
  const bool is_exact = status == ArgumentReader::Status::kWhole && text.empty();
  return is_exact ? std::optional(std::move(json)) : std::nullopt;
}

std::string close_json(std::string_view start) {
  std::string json;
  LiteralReader().read(start, Ending::kStopped, json);
  return json;
}

}  // namespace sapwood

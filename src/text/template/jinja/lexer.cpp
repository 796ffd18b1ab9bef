#include "text/template/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "base/utf8.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

using enum Token::Type;

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDecimal = "0123456789";

// Every kind of line ending becomes "\n", and one at the very end is dropped.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (size_t index = 0; index < source.size(); ++index) {
    if (!source.substr(index).starts_with("\r\n")) {
      text += source[index] == '\r' ? '\n' : source[index];
    }
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

bool skip(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  text.remove_prefix(found ? prefix.size() : 0);
  return found;
}

// Skips digits that single underscores may separate, and tells whether there were any.
bool skip_digits(std::string_view& text, std::string_view digits) {
  const auto is_digit_at = [&](size_t index) {
    return index < text.size() && digits.find(text[index]) != kNowhere;
  };
  size_t end = 0;
  while (is_digit_at(end) || (end > 0 && is_digit_at(end + 1) && text[end] == '_')) {
    ++end;
  }
  text.remove_prefix(end);
  return end > 0;
}

// Skips the end of a tag, and the whitespace that goes with it: all after "-%}", none after "+%}",
// and otherwise one newline. An expression's "}}" takes no newline.
bool skip_closer(std::string_view& text, std::string_view closer) {
  const bool is_block = closer != "}}";
  if (skip(text, closer)) {
    skip(text, is_block ? "\n" : "");
    return true;
  }
  if (text.empty() || !text.substr(1).starts_with(closer)) {
    return false;
  }
  if (text[0] == '-') {
    text = strip_left(text.substr(3));
    return true;
  }
  return is_block && skip(text, "+") && skip(text, closer);
}

// If `text` starts with a tag that holds only `name`, returns what follows the name and its spaces.
std::optional<std::string_view> after_bare_tag(std::string_view text, std::string_view name) {
  if (!skip(text, "{%-") && !skip(text, "{%+") && !skip(text, "{%")) {
    return std::nullopt;
  }
  text = strip_left(text);
  return skip(text, name) ? std::optional(strip_left(text)) : std::nullopt;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(normalize_lines(source)), rest_(source_) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && rest_.substr(tag + 1, 1).find_first_of("{%#") == kNowhere) {
        tag = rest_.find('{', tag + 1);
      }
      read_text(std::min(tag, rest_.size()));
      if (rest_.starts_with("{#")) {
        read_comment();
      } else if (!rest_.empty() && !read_raw_block()) {
        read_tag();
      }
    }
    add(kEnd);
    return std::move(tokens_);
  }

 private:
  size_t offset() const { return rest_.data() - source_.data(); }

  std::string read_since(size_t start) const { return source_.substr(start, offset() - start); }

  int line() {
    line_ += std::count(source_.begin() + counted_, source_.begin() + offset(), '\n');
    counted_ = offset();
    return line_;
  }

  void add(Token::Type type, std::string_view spelling = {}, Value value = {}) {
    tokens_.push_back({type, line(), std::string(spelling), std::move(value)});
  }

  // Reads `size` bytes of text, less the whitespace that the tag after them claims.
  void read_text(size_t size) {
    std::string_view text = rest_.substr(0, size);
    const std::string_view tag = rest_.substr(size, 3);
    if (tag.ends_with('-')) {
      text = strip_right(text);
    } else if (!tag.empty() && !tag.ends_with('+') && !tag.starts_with("{{")) {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || offset() == 0 || source_[offset() - 1] == '\n';
      if (starts_line && strip_left(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) {
      add(kText, {}, text);
    }
    rest_.remove_prefix(size);
  }

  std::string_view take_opener() {
    const std::string_view opener = rest_.substr(0, 2);
    rest_.remove_prefix(2);
    skip(rest_, rest_.starts_with('-') ? "-" : "+");
    return opener;
  }

  void read_comment() {
    const int first_line = line();
    take_opener();
    while (!skip_closer(rest_, "#}")) {
      if (rest_.empty()) {
        fail_at(first_line, "a comment is never closed");
      }
      rest_.remove_prefix(1);
    }
  }

  bool read_raw_block() {
    std::optional<std::string_view> body = after_bare_tag(rest_, "raw");
    if (!body || !(skip(*body, "%}") || (body->starts_with('-') && skip_closer(*body, "%}")))) {
      return false;
    }
    const int first_line = line();
    rest_ = *body;
    for (size_t tag = rest_.find("{%"); tag != kNowhere; tag = rest_.find("{%", tag + 1)) {
      std::optional<std::string_view> after = after_bare_tag(rest_.substr(tag), "endraw");
      if (after && skip_closer(*after, "%}")) {
        read_text(tag);
        rest_ = *after;
        return true;
      }
    }
    fail_at(first_line, "'raw' is never closed");
  }

  void read_tag() {
    const int first_line = line();
    const std::string_view opener = take_opener();
    const std::string_view closer = opener == "{{" ? "}}" : "%}";
    add(kSymbol, opener);
    // Inside brackets, "}}" closes two dicts.
    for (open_brackets_ = 0;; read_token()) {
      rest_ = strip_left(rest_);
      if (rest_.empty()) {
        fail_at(first_line, "'{}' is never closed", opener);
      }
      if (const int last_line = line(); open_brackets_ <= 0 && skip_closer(rest_, closer)) {
        tokens_.push_back({kSymbol, last_line, std::string(closer)});
        return;
      }
    }
  }

  void read_token() {
    const auto is_name_part = [](char32_t code) { return code == '_' || is_alphanumeric(code); };
    if (kDecimal.find(rest_[0]) != kNowhere) {
      add(kLiteral, {}, take_number());
    } else if (rest_[0] == '"' || rest_[0] == '\'') {
      add(kLiteral, {}, take_string());
    } else if (is_name_part(decode_utf8(rest_).code)) {
      const size_t start = offset();
      while (!rest_.empty() && is_name_part(decode_utf8(rest_).code)) {
        take_character(rest_);
      }
      add(kName, read_since(start));
    } else {
      read_symbol();
    }
  }

  void read_symbol() {
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (skip(rest_, symbol)) {
        return add(kSymbol, symbol);
      }
    }
    const std::string_view symbol = take_character(rest_);
    if (symbol.find_first_of("+-*/%~<>=.:|,()[]{}") == kNowhere) {
      fail_at(line(), "unexpected character '{}'", symbol);
    }
    open_brackets_ += symbol.find_first_of("([{") != kNowhere ? 1 : 0;
    open_brackets_ -= symbol.find_first_of(")]}") != kNowhere ? 1 : 0;
    add(kSymbol, symbol);
  }

  // Skips one of `marks` and the digits after it, or nothing.
  bool skip_marked_digits(std::initializer_list<std::string_view> marks,
                          std::string_view digits = kDecimal) {
    return std::ranges::any_of(marks, [&](std::string_view mark) {
      std::string_view ahead = rest_;
      const bool found = skip(ahead, mark) && skip_digits(ahead, digits);
      rest_ = found ? ahead : rest_;
      return found;
    });
  }

  Value take_number() {
    const size_t start = offset();
    const bool is_index = source_[offset() - 1] == '.';  // `pairs.0.1` holds no float
    const int base = skip_marked_digits({"0x", "0X"}, "0123456789abcdefABCDEF") ? 16
                     : skip_marked_digits({"0o", "0O"}, "01234567")             ? 8
                     : skip_marked_digits({"0b", "0B"}, "01")                   ? 2
                                                                                : 10;
    bool is_float = false;
    if (base == 10 && skip_digits(rest_, kDecimal) && !is_index) {
      is_float = skip_marked_digits({"."});
      is_float |= skip_marked_digits({"e", "e+", "e-", "E", "E+", "E-"});
    }
    std::string digits = read_since(start + (base == 10 ? 0 : 2));
    std::erase(digits, '_');
    if (is_float) {
      return std::strtod(digits.c_str(), nullptr);
    }
    int64_t number = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number, base).ec !=
        std::errc()) {
      fail_at(line(), "integers beyond 64 bits are not supported");
    }
    return number;
  }

  std::string take_string() {
    const int first_line = line();
    const std::string_view quote = take_character(rest_);
    std::string text;
    while (!skip(rest_, quote)) {
      if (rest_.size() < 2) {
        fail_at(first_line, "a string is never closed");
      }
      text += skip(rest_, "\\") ? take_escape() : std::string(take_character(rest_));
    }
    return text;
  }

  // What follows a backslash.
  std::string take_escape() {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (rest_[0] >= '0' && rest_[0] <= '7') {
      return take_code(8, 1, 3);
    }
    const std::string_view letter = take_character(rest_);
    if (const size_t index = kLetters.find(letter); index != kNowhere) {
      return {kMeanings[index]};
    }
    if (const size_t index = std::string_view("xuU").find(letter); index != kNowhere) {
      return take_code(16, 2 << index, 2 << index);
    }
    if (letter == "N") {
      fail_at(line(), "the escape \\N{{name}} is not supported");
    }
    if (letter.size() > 1) {
      return escape_non_ascii(letter);  // Jinja escapes it first, which doubles the backslash
    }
    return letter == "\n" ? "" : format("\\{}", letter);
  }

  std::string take_code(int base, int least_digits, int most_digits) {
    const std::string_view digits = rest_.substr(0, most_digits);
    uint32_t code = 0;
    const auto used =
        std::from_chars(digits.begin(), digits.end(), code, base).ptr - digits.begin();
    if (used < least_digits || code > 0x10ffff || code >> 11 == 0x1b) {
      fail_at(line(), "a string has an escape that names no character");
    }
    rest_.remove_prefix(used);
    return encode(std::u32string(1, code));
  }

  std::string source_;
  std::string_view rest_;
  size_t counted_ = 0;  // `line_` is the line of this offset
  int line_ = 1;
  int open_brackets_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (!is_valid_utf8(source)) {
    const auto bad = std::ranges::mismatch(source, repair_utf8(source)).in1;
    fail_at(1 + std::count(source.begin(), bad, '\n'), "the text is not valid UTF-8");
  }
  return Lexer(source).run();
}

}  // namespace sapwood::jinja

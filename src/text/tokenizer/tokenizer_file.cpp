#include "text/tokenizer/tokenizer_file.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

// Walks JSON text without building anything. What is rare or small is left to Json::parse.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : text_(text) {}

  // The next byte that is not white space, or 0 at the end.
  char peek() {
    for (; offset_ < text_.size(); ++offset_) {
      const char byte = text_[offset_];
      if (byte != ' ' && byte != '\n' && byte != '\t' && byte != '\r') {
        return byte;
      }
    }
    return 0;
  }

  bool accept(char byte) {
    const bool found = peek() == byte;
    offset_ += found ? 1 : 0;
    return found;
  }

  void expect(char byte) {
    if (!accept(byte)) {
      fail(sapwood::format("expected '{}'", byte));
    }
  }

  // `read_item` must consume one item.
  void read_list(char open, char close, const auto& read_item) {
    expect(open);
    if (!accept(close)) {
      do {
        read_item();
      } while (accept(','));
      expect(close);
    }
  }

  // `read_value` gets the key, which lasts until the next string is read, and consumes the value.
  void read_object(const auto& read_value) {
    read_list('{', '}', [&] {
      const std::string_view key = read_string();
      expect(':');
      read_value(key);
    });
  }

  // The result lasts until the next call.
  std::string_view read_string() {
    const std::string_view quoted = skip_string();
    if (!has_escapes_) {
      return quoted.substr(1, quoted.size() - 2);
    }
    unescaped_ = parse(quoted);
    return unescaped_.as_string();
  }

  TokenId read_id() {
    peek();
    TokenId id = kNoToken;
    offset_ =
        std::from_chars(text_.data() + offset_, text_.data() + text_.size(), id).ptr - text_.data();
    if (id < 0 || id > kMaxTokenId) {
      fail(sapwood::format("expected a token id from 0 to {}", kMaxTokenId));
    }
    return id;
  }

  double read_score() {
    peek();
    double score = NAN;
    offset_ = std::from_chars(text_.data() + offset_, text_.data() + text_.size(), score).ptr -
              text_.data();
    if (!std::isfinite(score)) {
      fail("expected a token's score");
    }
    return score;
  }

  Json read_any() {
    const size_t start = offset_;
    int depth = 0;
    for (char byte = peek(); byte != 0; byte = peek()) {
      if (depth == 0 && (byte == ',' || byte == '}' || byte == ']')) {
        break;
      }
      if (byte == '"') {
        skip_string();
      } else {
        depth += int{byte == '{' || byte == '['} - int{byte == '}' || byte == ']'};
        ++offset_;
      }
    }
    return parse(text_.substr(start, offset_ - start));
  }

  [[noreturn]] void fail(std::string_view problem) const {
    const std::string_view before = text_.substr(0, offset_);
    throw StartupError("line {}: {}{}", std::count(before.begin(), before.end(), '\n') + 1, problem,
                       offset_ < text_.size() ? "" : ", but the file ends");
  }

 private:
  std::string_view skip_string() {
    expect('"');
    const size_t start = offset_ - 1;
    has_escapes_ = false;
    for (; offset_ < text_.size() && text_[offset_] != '"'; ++offset_) {
      if (text_[offset_] == '\\') {
        has_escapes_ = true;
        ++offset_;
      }
    }
    expect('"');
    return text_.substr(start, offset_ - start);
  }

  Json parse(std::string_view value) const {
    Result<Json> parsed = Json::parse(value);
    if (!parsed) {
      fail("the value that ends here is " + parsed.error().message);
    }
    return *std::move(parsed);
  }

  std::string_view text_;
  size_t offset_ = 0;
  bool has_escapes_ = false;  // of the last string
  Json unescaped_;
};

void read_vocabulary(Cursor& cursor, TokenizerFile& file) {
  cursor.read_object([&](std::string_view spelling) {
    if (valid_bytes(spelling) < spelling.size()) {
      cursor.fail("a token is not valid UTF-8");
    }
    file.spellings.push_back(spelling);
    file.ids.push_back(cursor.read_id());
  });
}

// Each is ["spelling", score], and its place is its id.
void read_scored_token(Cursor& cursor, TokenizerFile& file) {
  cursor.expect('[');
  const std::string_view spelling = cursor.read_string();
  if (valid_bytes(spelling) < spelling.size() || std::ssize(file.ids) > kMaxTokenId) {
    cursor.fail("a token is not valid UTF-8, or is one too many");
  }
  file.spellings.push_back(spelling);
  file.ids.push_back(static_cast<TokenId>(file.ids.size()));
  cursor.expect(',');
  file.scores.push_back(cursor.read_score());
  cursor.expect(']');
}

// A merge is ["left", "right"], or "left right" in older files.
void read_merge(Cursor& cursor, StringList& parts) {
  if (cursor.accept('[')) {
    parts.push_back(cursor.read_string());
    cursor.expect(',');
    parts.push_back(cursor.read_string());
    cursor.expect(']');
    return;
  }
  const std::string_view merge = cursor.read_string();
  if (merge.starts_with("#version")) {
    return;
  }
  const size_t space = merge.find(' ');
  if (space == std::string_view::npos || space != merge.rfind(' ')) {
    cursor.fail(sapwood::format("the merge \"{}\" does not have two parts", merge));
  }
  parts.push_back(merge.substr(0, space));
  parts.push_back(merge.substr(space + 1));
}

Json read_model(Cursor& cursor, TokenizerFile& file) {
  Json model = Json::object();
  cursor.read_object([&](std::string_view key) {
    if (key == "vocab" && cursor.peek() == '{') {
      read_vocabulary(cursor, file);
    } else if (key == "vocab" && cursor.peek() == '[') {
      cursor.read_list('[', ']', [&] { read_scored_token(cursor, file); });
    } else if (key == "merges") {
      cursor.read_list('[', ']', [&] { read_merge(cursor, file.merge_parts); });
      model.set("merges", Json::array());  // old files have no "type", and are known by this key
    } else {
      model.set(key, cursor.read_any());
    }
  });
  return model;
}

}  // namespace

TokenizerFile parse_tokenizer_file(std::string_view text) {
  TokenizerFile file{.components = Json::object()};
  Cursor cursor(text);
  cursor.read_object([&](std::string_view key) {
    const std::string name(key);
    file.components.set(name, name == "model" ? read_model(cursor, file) : cursor.read_any());
  });
  if (cursor.peek() != 0) {
    cursor.fail("text follows the JSON object");
  }
  return file;
}

}  // namespace sapwood::tokenization

#include "text/template/jinja/token_stream.h"

#include <algorithm>

#include "text/template/jinja/error.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {

const Token& TokenStream::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& TokenStream::next() {
  const Token& token = peek();
  position_ = std::min(position_ + 1, tokens_.size() - 1);
  return token;
}

bool TokenStream::at(std::string_view spelling, size_t ahead) const {
  return peek(ahead).spelling == spelling;
}

bool TokenStream::accept(std::string_view spelling) {
  const bool found = at(spelling);
  position_ += found ? 1 : 0;
  return found;
}

void TokenStream::expect(std::string_view spelling) {
  if (!accept(spelling)) {
    fail_expecting(format("'{}'", spelling));
  }
}

const std::string& TokenStream::expect_name() {
  if (peek().type != Token::Type::kName) {
    fail_expecting("a name");
  }
  return next().spelling;
}

void TokenStream::fail_expecting(std::string_view wanted) const {
  const Token& found = peek();
  fail_at(found.line, "expected {}, not {}", wanted,
          repr(found.spelling.empty() ? found.value : found.spelling));
}

bool TokenStream::mentions_since(size_t start, std::string_view name) const {
  return std::any_of(tokens_.begin() + start, tokens_.begin() + position_,
                     [&](const Token& token) { return token.spelling == name; });
}

}  // namespace sapwood::jinja

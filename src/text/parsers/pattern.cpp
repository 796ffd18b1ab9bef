#include "text/parsers/pattern.h"

#include <algorithm>
#include <cctype>

namespace sapwood {

std::string_view trim_start(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kWhitespace), text.size()));
}

std::string_view trim(std::string_view text) {
  text = trim_start(text);
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

size_t find_marker(std::string_view text, std::string_view marker) {
  size_t place = marker.empty() ? text.size() : text.find(marker.front());
  while (place < text.size() && !marker.starts_with(text.substr(place, marker.size()))) {
    place = text.find(marker.front(), place + 1);
  }
  return std::min(place, text.size());
}

Match& Match::then(std::string_view pattern) {
  while (found() && !pattern.empty()) {
    if (pattern.starts_with("$(")) {
      const size_t end = pattern.find("$)");
      take_optional(pattern.substr(2, end - 2));
      pattern.remove_prefix(end + 2);
    } else if (pattern.starts_with('$')) {
      take_run(pattern[1], pattern.substr(2));
      pattern.remove_prefix(2);
    } else {
      take_character(pattern.front());
      pattern.remove_prefix(1);
    }
  }
  return *this;
}

Match& Match::before(char next) {
  then({&next, 1});
  position_ -= found() ? 1 : 0;
  return *this;
}

void Match::skip_whitespace() {
  position_ = text_.size() - trim_start(text_.substr(position_)).size();
}

void Match::take_character(char wanted) {
  const bool is_space = kWhitespace.find(wanted) != std::string_view::npos;
  if (is_space || std::ispunct(static_cast<unsigned char>(wanted)) != 0) {
    skip_whitespace();
  }
  if (position_ == text_.size()) {
    status_ = Status::kPartial;
  } else if (!is_space && text_[position_++] != wanted) {
    status_ = Status::kFailed;
  }
}

void Match::take_run(char sign, std::string_view following_pattern) {
  skip_whitespace();
  const std::string_view rest = text_.substr(position_);
  size_t size = rest.find_first_of(sign == 'K' ? "\n<" : kNameEnds);
  if (!following_pattern.empty()) {
    size = std::min(size, rest.substr(0, size).find(following_pattern.front()));
  }
  (sign == 'N' || sign == 'K' ? name_ : word_) = trim(rest.substr(0, size));
  if (size == std::string_view::npos) {
    status_ = Status::kPartial;
  } else if (size == 0) {
    status_ = Status::kFailed;
  } else {
    position_ += size;
  }
}

void Match::take_optional(std::string_view pattern) {
  const Match without = *this;
  if (then(pattern).status_ == Status::kFailed) {
    *this = without;
  }
}

}  // namespace sapwood

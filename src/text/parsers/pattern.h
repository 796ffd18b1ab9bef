// Recognizes markers in a text that is still growing.
//
// A pattern is the text that a model usually writes, with these signs:
//   $N  a function's name       $K  a parameter's name      $( … $)  an optional part
//   $*  any word                $#  a number
// The text may have any whitespace, or none, before each punctuation mark and each space.
#pragma once

#include <string_view>

namespace sapwood {

inline constexpr std::string_view kWhitespace = " \t\r\n";
inline constexpr std::string_view kNameEnds = " \t\r\n\"'<>[](){},=";  // no $N holds these

std::string_view trim_start(std::string_view text);
std::string_view trim(std::string_view text);

// Where `marker` begins in `text`, whole or cut off by the end. Else the size of `text`.
size_t find_marker(std::string_view text, std::string_view marker);

// Patterns matched one after another from the start of a text. A match that is found or has failed
// stays so when the text grows, which is why no parser depends on how its input is split.
class Match {
 public:
  // A longer match fails. This bounds what is held back, and the work of trying again.
  static constexpr size_t kMaxBytes = 1024;

  explicit Match(std::string_view text) : text_(text.substr(0, kMaxBytes)) {}

  Match& then(std::string_view pattern);
  // `next` must follow, but is not taken.
  Match& before(char next);

  bool found() const { return status_ == Status::kFound; }
  bool is_partial() const { return status_ == Status::kPartial && text_.size() < kMaxBytes; }
  size_t size() const { return position_; }
  std::string_view name() const { return name_; }  // of $N or $K, as far as it has come
  std::string_view word() const { return word_; }  // of $* or $#

 private:
  enum class Status { kFound, kPartial, kFailed };

  void skip_whitespace();
  void take_character(char wanted);
  void take_run(char sign, std::string_view following_pattern);
  void take_optional(std::string_view pattern);

  std::string_view text_;
  size_t position_ = 0;
  Status status_ = Status::kFound;
  std::string_view name_;
  std::string_view word_;
};

}  // namespace sapwood

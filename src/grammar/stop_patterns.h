// Finds matches of regular expressions in text that arrives in pieces.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sapwood {

// In PCRE2's dialect. Immutable, and safe to use from many threads.
class StopPattern;

Result<std::shared_ptr<const StopPattern>> compile_stop_pattern(const std::string& source);

// The text ends as soon as it holds a match that is not empty, at the one that starts first.
class StopPatterns {
 public:
  // No match is longer, and no pattern looks further behind its match.
  static constexpr size_t kWindowBytes = 4096;

  // With `keep_match`, the match stays in the text.
  StopPatterns(std::vector<std::shared_ptr<const StopPattern>> patterns, bool keep_match);

  // Takes valid UTF-8. Returns what can no longer be part of a match, and nothing after one.
  std::string push(std::string_view text);
  std::string finish();  // releases a false start

  const std::optional<std::string>& match() const { return match_; }  // the pattern's source
  // Whether a search backtracked for too long. Matches may be missed from then on.
  bool gave_up() const { return gave_up_; }

 private:
  std::string release(size_t end);

  std::vector<std::shared_ptr<const StopPattern>> patterns_;
  bool keep_match_;
  std::string text_;  // the end of what has been released, and then what is held
  size_t held_start_ = 0;
  bool has_start_ = true;  // whether `text_` begins where the whole text does
  std::optional<std::string> match_;
  bool gave_up_ = false;
};

}  // namespace sapwood

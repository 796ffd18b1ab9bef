// Finds stop strings in text that arrives in pieces.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sapwood {

// The match that starts first wins, and of those the shortest, however the text is split. So a
// match inside the beginning of another stop string waits until that one completes or fails.
class StopStrings {
 public:
  // With `keep_match`, the stop string stays in the text. Empty strings never match.
  StopStrings(std::vector<std::string> stops, bool keep_match);

  // Returns the text that can no longer be part of a stop string, and nothing after a match.
  std::string push(std::string_view text);
  std::string finish();  // releases a false start, or settles a match that was waiting for one

  const std::optional<std::string>& match() const;

 private:
  // Knuth-Morris-Pratt, so that a byte costs the same however long the stop string is.
  struct Stop {
    explicit Stop(std::string stop);
    size_t advanced(size_t matched, char byte) const;

    std::string text;
    std::vector<size_t> borders;  // [n]: the longest proper prefix of n bytes that also ends them
    size_t matched_bytes = 0;
  };

  struct Candidate {
    size_t start;  // in `held_`
    size_t bytes;
  };

  void read_byte(char byte);
  size_t earliest_open_start() const;
  std::string settle();

  std::vector<Stop> stops_;
  bool keep_match_;
  std::string held_;
  std::optional<Candidate> candidate_;
  std::optional<std::string> match_;
};

}  // namespace sapwood

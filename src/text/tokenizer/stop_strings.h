// Finds stop strings in text that arrives in pieces.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sapwood {

class StopStrings {
 public:
  // With `keep_match`, the stop string stays in the text.
  StopStrings(std::vector<std::string> stops, bool keep_match);

  // Returns the text that can no longer be part of a stop string, and nothing after a match.
  std::string push(std::string_view text);
  std::string finish();  // releases a false start

  const std::optional<std::string>& match() const;
};

}  // namespace sapwood

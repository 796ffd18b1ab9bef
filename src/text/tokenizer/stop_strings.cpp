#include "text/tokenizer/stop_strings.h"

#include <algorithm>
#include <utility>

namespace sapwood {

StopStrings::Stop::Stop(std::string stop) : text(std::move(stop)), borders(text.size() + 1) {
  for (size_t length = 1; length < text.size(); ++length) {
    borders[length + 1] = advanced(borders[length], text[length]);
  }
}

size_t StopStrings::Stop::advanced(size_t matched, char byte) const {
  while (matched > 0 && text[matched] != byte) {
    matched = borders[matched];
  }
  return text[matched] == byte ? matched + 1 : 0;
}

StopStrings::StopStrings(std::vector<std::string> stops, bool keep_match)
    : keep_match_(keep_match) {
  for (std::string& stop : stops) {
    if (!stop.empty()) {
      stops_.emplace_back(std::move(stop));
    }
  }
}

std::string StopStrings::push(std::string_view text) {
  if (match_) {
    return {};
  }
  for (const char byte : text) {
    read_byte(byte);
    if (candidate_ && candidate_->start <= earliest_open_start()) {
      return settle();
    }
  }
  const size_t safe_bytes = earliest_open_start();
  std::string safe = held_.substr(0, safe_bytes);
  held_.erase(0, safe_bytes);
  if (candidate_) {
    candidate_->start -= safe_bytes;
  }
  return safe;
}

std::string StopStrings::finish() {
  for (Stop& stop : stops_) {
    stop.matched_bytes = 0;
  }
  return candidate_ ? settle() : std::exchange(held_, {});
}

const std::optional<std::string>& StopStrings::match() const {
  return match_;
}

void StopStrings::read_byte(char byte) {
  held_ += byte;
  for (Stop& stop : stops_) {
    stop.matched_bytes = stop.advanced(stop.matched_bytes, byte);
    if (stop.matched_bytes == stop.text.size()) {
      const size_t start = held_.size() - stop.text.size();
      if (!candidate_ || start < candidate_->start) {
        candidate_ = {.start = start, .bytes = stop.text.size()};
      }
      stop.matched_bytes = 0;  // its later matches cannot win
    }
  }
}

// Where the first stop string that may still complete begins.
size_t StopStrings::earliest_open_start() const {
  size_t longest = 0;
  for (const Stop& stop : stops_) {
    longest = std::max(longest, stop.matched_bytes);
  }
  return held_.size() - longest;
}

std::string StopStrings::settle() {
  match_ = held_.substr(candidate_->start, candidate_->bytes);
  held_.resize(candidate_->start + (keep_match_ ? candidate_->bytes : 0));
  candidate_.reset();
  return std::exchange(held_, {});
}

}  // namespace sapwood

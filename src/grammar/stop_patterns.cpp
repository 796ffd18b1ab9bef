#include "grammar/stop_patterns.h"

#include <algorithm>
#include <utility>

#include "base/pcre.h"

namespace sapwood {
namespace {

// For one piece of text, over all patterns: a few milliseconds.
constexpr int kMaxSearchSteps = 200'000;

// The first character that starts at or after `offset`.
size_t character_from(std::string_view text, size_t offset) {
  while (offset < text.size() && (text[offset] & 0xc0) == 0x80) {
    ++offset;
  }
  return offset;
}

// PCRE2's own limit starts afresh at each position, so steps are counted through callouts.
class Search {
 public:
  Search() {
    const auto take_step = [](pcre2_callout_block* /*where*/, void* steps) {
      return --*static_cast<int*>(steps) < 0 ? PCRE2_ERROR_CALLOUT : 0;
    };
    pcre2_set_callout(context_.get(), take_step, &spare_steps_);
  }

  void renew_steps() { spare_steps_ = kMaxSearchSteps; }

  int run(const pcre2_code& code, std::string_view text, size_t offset, uint32_t options) {
    return pcre2_match(&code, pcre::units_of(text), text.size(), offset,
                       options | PCRE2_PARTIAL_SOFT | PCRE2_NOTEMPTY, data_.get(), context_.get());
  }

  size_t begin() const { return pcre2_get_ovector_pointer(data_.get())[0]; }
  size_t end() const { return pcre2_get_ovector_pointer(data_.get())[1]; }

 private:
  pcre::Owned<pcre2_match_data> data_ = pcre::make_match_data();
  pcre::Owned<pcre2_match_context> context_ = pcre::make_match_context();
  int spare_steps_ = 0;
};

}  // namespace

class StopPattern {
 public:
  std::string source;
  pcre::Owned<pcre2_code> code;
};

Result<std::shared_ptr<const StopPattern>> compile_stop_pattern(const std::string& source) {
  auto code =
      pcre::compile(source, PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT);
  if (!code) {
    return code.error();
  }
  return std::make_shared<const StopPattern>(StopPattern{source, *std::move(code)});
}

StopPatterns::StopPatterns(std::vector<std::shared_ptr<const StopPattern>> patterns,
                           bool keep_match)
    : patterns_(std::move(patterns)), keep_match_(keep_match) {}

std::string StopPatterns::push(std::string_view text) {
  if (match_ || text.empty()) {
    return {};
  }
  text_ += text;
  thread_local Search search;
  search.renew_steps();
  size_t open_start = text_.size();
  std::pair<size_t, size_t> first_match(text_.size(), text_.size());
  for (const std::shared_ptr<const StopPattern>& pattern : patterns_) {
    const int found = search.run(*pattern->code, text_, held_start_, has_start_ ? 0 : PCRE2_NOTBOL);
    if (found >= 0 && (!match_ || search.begin() < first_match.first)) {
      match_ = pattern->source;
      first_match = {search.begin(), search.end()};
    } else if (found == PCRE2_ERROR_PARTIAL) {
      open_start = std::min(open_start, search.begin());
    }
    gave_up_ |= found < PCRE2_ERROR_PARTIAL;
  }
  if (match_) {
    return release(keep_match_ ? first_match.second : first_match.first);
  }
  const size_t window_start = text_.size() - std::min(text_.size(), kWindowBytes);
  return release(std::max(open_start, character_from(text_, window_start)));
}

std::string StopPatterns::finish() {
  return match_ ? std::string() : release(text_.size());
}

std::string StopPatterns::release(size_t end) {
  std::string released = text_.substr(held_start_, std::max(end, held_start_) - held_start_);
  held_start_ += released.size();
  if (held_start_ > 2 * kWindowBytes) {
    const size_t forgotten = character_from(text_, held_start_ - kWindowBytes);
    text_.erase(0, forgotten);
    held_start_ -= forgotten;
    has_start_ = false;
  }
  return released;
}

}  // namespace sapwood

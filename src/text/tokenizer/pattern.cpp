#include "text/tokenizer/pattern.h"

#include <limits>
#include <optional>

#include "base/pcre.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/regex_dialect.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/unicode_versions.h"

namespace sapwood::tokenization {
namespace {

using pcre::Owned;

// What one thread needs in order to match. Repeating a set takes no stack, but repeating a group
// takes some bytes a character; they come from a mapping that is touched only as it is needed.
struct Matcher {
  static constexpr size_t kFirstStackBytes = 32 << 10;
  static constexpr size_t kMaxStackBytes = 1 << 30;

  Matcher() {
    pcre2_set_match_limit(context.get(), std::numeric_limits<uint32_t>::max());
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }

  Owned<pcre2_match_data> data = pcre::make_match_data();
  Owned<pcre2_match_context> context = pcre::make_match_context();
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(kFirstStackBytes, kMaxStackBytes, nullptr),
                               pcre2_jit_stack_free};
};

Owned<pcre2_code> compile(const std::string& pattern) {
  auto code = pcre::compile(pattern, PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE);
  if (!code) {
    throw StartupError("{}", code.error().message);
  }
  return *std::move(code);
}

}  // namespace

class Pattern::Regex {
 public:
  explicit Regex(std::string_view source)
      : code_(compile(translate_regex(source))),
        // A host may forbid executable memory; the interpreter gives the same matches.
        match_(pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0 ? pcre2_jit_match
                                                                       : pcre2_match) {}

  void find_all(std::string_view text, std::vector<Span>& matches) const {
    thread_local const Matcher matcher;
    pcre2_match_data* const data = matcher.data.get();
    pcre2_match_context* const context = matcher.context.get();
    const size_t* const found = pcre2_get_ovector_pointer(data);
    const auto* const subject = pcre::units_of(text);
    size_t offset = 0;
    while (match_(code_.get(), subject, text.size(), offset, PCRE2_NO_UTF_CHECK, data, context) >=
           0) {
      // An empty match does not count where the previous match ended.
      if (matches.empty() || matches.back().end != found[1]) {
        matches.push_back({found[0], found[1]});
        offset = found[1];
      } else if (offset < text.size()) {
        offset += first_character(text.substr(offset)).bytes;
      } else {
        break;
      }
    }
  }

 private:
  Owned<pcre2_code> code_;
  decltype(&pcre2_match) match_;
};

Pattern Pattern::literal(std::string text) {
  if (text.empty()) {
    return regex("");
  }
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  Pattern pattern;
  try {
    pattern.regex_ = std::make_shared<Regex>(source);
  } catch (const StartupError& error) {
    throw StartupError("cannot follow the regular expression {}: {}", source, error.what());
  }
  return pattern;
}

Pattern Pattern::of_step(const Json& step) {
  const Json& pattern = step["pattern"];
  return pattern.find("Regex") != nullptr ? regex(string_field(pattern, "Regex"))
                                          : literal(string_field(pattern, "String"));
}

void Pattern::find_all(std::string_view text, std::vector<Span>& matches) const {
  matches.clear();
  if (text.empty()) {
    return;
  }
  if (regex_) {
    const std::optional<std::string> known = with_stand_ins(text);
    regex_->find_all(known ? *known : text, matches);
    return;
  }
  for (size_t start = text.find(literal_); start != std::string_view::npos;
       start = text.find(literal_, start + literal_.size())) {
    matches.push_back({start, start + literal_.size()});
  }
}

Span Pattern::replace_all(std::string& text, std::string_view replacement) const {
  std::vector<Span> matches;
  find_all(text, matches);
  if (matches.empty()) {
    return {};
  }
  std::string replaced;
  size_t copied = 0;
  for (const Span match : matches) {
    replaced.append(text, copied, match.begin - copied).append(replacement);
    copied = match.end;
  }
  replaced.append(text, copied);
  text = std::move(replaced);
  return matches.front();
}

}  // namespace sapwood::tokenization

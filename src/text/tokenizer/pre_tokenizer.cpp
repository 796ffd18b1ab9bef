#include "text/tokenizer/pre_tokenizer.h"

#include <optional>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/pattern.h"

namespace sapwood::tokenization {
namespace {

using Step = PreTokenizer::Step;

constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kPunctuation = R"([\p{P}!-/:-@\[-`{-~])";

// What becomes of the delimiters at which a word is cut.
enum class Behavior { kIsolated, kRemoved, kContiguous, kMergedWithPrevious, kMergedWithNext };
using enum Behavior;

Behavior behavior_of(const Json& step) {
  const std::string name = string_field(step, "behavior", "Isolated");
  for (const auto& [known, behavior] : {std::pair{"Isolated", kIsolated},
                                        {"Removed", kRemoved},
                                        {"Contiguous", kContiguous},
                                        {"MergedWithPrevious", kMergedWithPrevious},
                                        {"MergedWithNext", kMergedWithNext}}) {
    if (name == known) {
      return behavior;
    }
  }
  throw StartupError("the split behavior {} is not supported", name);
}

bool joins(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  return (behavior == kContiguous && left_is_delimiter == right_is_delimiter) ||
         (behavior == kMergedWithPrevious && !left_is_delimiter && right_is_delimiter) ||
         (behavior == kMergedWithNext && left_is_delimiter && !right_is_delimiter);
}

// Cuts every word at the matches of a pattern.
struct Split {
  Pattern pattern;
  Behavior behavior;
  bool invert = false;  // the delimiters are what lies between the matches

  void operator()(Words& words) const {
    std::vector<Span> pieces;
    std::vector<Span> matches;
    for (const Span word : words.spans) {
      pattern.find_all(word.of(words.text), matches);
      cut(word, matches, pieces);
    }
    std::erase_if(pieces, [](Span piece) { return piece.begin == piece.end; });
    words.spans = std::move(pieces);
  }

  void cut(Span word, const std::vector<Span>& matches, std::vector<Span>& pieces) const {
    size_t begin = word.begin;
    std::optional<bool> after_delimiter;
    const auto add_until = [&](size_t end, bool is_delimiter) {
      if (after_delimiter && joins(behavior, *after_delimiter, is_delimiter)) {
        pieces.back().end = end;
      } else if (behavior != kRemoved || !is_delimiter) {
        pieces.push_back({begin, end});
      }
      after_delimiter = is_delimiter;
      begin = end;
    };
    for (const Span match : matches) {
      if (word.begin + match.begin > begin) {
        add_until(word.begin + match.begin, invert);
      }
      add_until(word.begin + match.end, !invert);
    }
    if (word.end > begin) {
      add_until(word.end, invert);
    }
  }
};

// Writes `marker` for every space, and before each word that `prepend` picks and that lacks it.
Step mark_spaces(std::string marker, Metaspace::Prepend prepend) {
  return [marker = std::move(marker), prepend](Words& words) {
    std::string marked;
    for (Span& span : words.spans) {
      std::string_view word = span.of(words.text);
      const bool is_first = words.starts_input && span.begin == 0;
      const bool wants_marker = prepend == Metaspace::Prepend::kAlways ||
                                (prepend == Metaspace::Prepend::kFirst && is_first);
      span.begin = marked.size();
      if (wants_marker && !word.starts_with(' ') && !word.starts_with(marker)) {
        marked += marker;
      }
      for (size_t space = word.find(' '); space != std::string_view::npos; space = word.find(' ')) {
        marked.append(word.substr(0, space)).append(marker);
        word.remove_prefix(space + 1);
      }
      span.end = marked.append(word).size();
    }
    words.text = std::move(marked);
  };
}

std::vector<Step> byte_level(const Json& step) {
  std::vector<Step> steps;
  if (bool_field(step, "add_prefix_space", true)) {
    steps.push_back(mark_spaces(" ", Metaspace::Prepend::kAlways));
  }
  if (bool_field(step, "use_regex", true)) {
    steps.emplace_back(Split{Pattern::regex(kByteLevelWords), kIsolated});
  }
  steps.emplace_back(spell_bytes);
  return steps;
}

std::vector<Step> metaspace(const Json& step) {
  const Metaspace settings(step);
  std::vector<Step> steps = {mark_spaces(settings.marker, settings.prepend)};
  if (bool_field(step, "split", true)) {
    steps.emplace_back(Split{Pattern::literal(settings.marker), kMergedWithNext});
  }
  return steps;
}

std::vector<Step> make_steps(const Json& step) {
  const std::string type = string_field(step, "type");
  if (type == "ByteLevel") {
    return byte_level(step);
  }
  if (type == "Metaspace") {
    return metaspace(step);
  }
  if (type == "Split") {
    return {Split{Pattern::of_step(step), behavior_of(step), bool_field(step, "invert", false)}};
  }
  if (type == "Digits") {
    const bool individual = bool_field(step, "individual_digits", false);
    return {Split{Pattern::regex(R"(\p{N})"), individual ? kIsolated : kContiguous}};
  }
  if (type == "Punctuation") {
    return {Split{Pattern::regex(kPunctuation), behavior_of(step)}};
  }
  if (type == "Whitespace") {
    const std::string runs = sapwood::format(R"([{0}]+|[^{0}\s]+)", kWordCharacters);
    return {Split{Pattern::regex(runs), kRemoved, /*invert=*/true}};
  }
  if (type == "WhitespaceSplit") {
    return {Split{Pattern::regex(R"(\s+)"), kRemoved}};
  }
  if (type == "BertPreTokenizer") {
    return {Split{Pattern::regex(R"(\s+)"), kRemoved},
            Split{Pattern::regex(kPunctuation), kIsolated}};
  }
  if (type == "CharDelimiterSplit") {
    return {Split{Pattern::literal(string_field(step, "delimiter")), kRemoved}};
  }
  throw StartupError("the pre-tokenizer {} is not supported", type);
}

Metaspace::Prepend prepend_scheme_of(const Json& step) {
  // Older files say only whether there is a prefix.
  const bool has_prefix = bool_field(step, "add_prefix_space", true);
  const std::string scheme = string_field(step, "prepend_scheme", "always");
  if (scheme == "never" || !has_prefix) {
    return Metaspace::Prepend::kNever;
  }
  if (scheme != "first" && scheme != "always") {
    throw StartupError("the prepend scheme {} is not supported", scheme);
  }
  return scheme == "first" ? Metaspace::Prepend::kFirst : Metaspace::Prepend::kAlways;
}

}  // namespace

Metaspace::Metaspace(const Json& step)
    : marker(string_field(step, "replacement")), prepend(prepend_scheme_of(step)) {
  if (marker.empty()) {
    throw StartupError("\"replacement\" of Metaspace is empty");
  }
}

PreTokenizer::PreTokenizer(const Json& component) {
  for (const Json* step : steps_of(component, "pretokenizers")) {
    for (Step& made : make_steps(*step)) {
      steps_.push_back(std::move(made));
    }
  }
}

Words PreTokenizer::split(Passage passage) const {
  Words words{std::move(passage)};
  if (!words.text.empty()) {
    words.spans = {{0, words.text.size()}};
  }
  for (const Step& step : steps_) {
    step(words);
    words.starts_input &= !words.spans.empty() && words.spans.front().begin == 0;
  }
  return words;
}

}  // namespace sapwood::tokenization

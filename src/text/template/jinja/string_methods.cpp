// The methods of Python's str.
#include <algorithm>

#include "base/utf8.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/formatting.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

using enum Kind;

constexpr size_t kNowhere = std::string_view::npos;

enum class Side { kLeft, kRight, kBoth };

template <Case kTarget>
Value with_case(const Value& self) {
  return change_case(self.text(), kTarget);
}

template <auto kPredicate, bool kIfEmpty = false>
bool consists_of(const Value& self) {
  return self.text().empty() ? kIfEmpty : std::ranges::all_of(decode(self.text()), kPredicate);
}

bool is_ascii(char32_t code) {
  return code < 0x80;
}

// Whether there are cased characters, and all of them satisfy the predicate.
template <auto kPredicate>
bool cased_only_as(const Value& self) {
  std::u32string codes = decode(self.text());
  std::erase_if(codes, [](char32_t code) { return !is_cased(code); });
  return !codes.empty() && std::ranges::all_of(codes, kPredicate);
}

bool is_title(const Value& self) {
  const std::u32string codes = decode(self.text());
  for (size_t index = 0; index < codes.size(); ++index) {
    const bool inside_word = index > 0 && is_cased(codes[index - 1]);
    if (is_cased(codes[index]) && is_lower(codes[index]) != inside_word) {
      return false;
    }
  }
  return std::ranges::any_of(codes, is_cased);
}

template <auto kStrip>
Value stripped(const Value& self, const Arguments& arguments) {
  const auto [set] = arguments.bind({{"chars", Value()}});
  const std::string_view kept = kStrip(self.text(), set.is(kNone) ? nullptr : &set.text());
  return kept.size() == self.text().size() ? self : Value(kept);
}

// The part of a string that the optional `start` and `end` of a search select.
struct Window {
  Window(const Value& self, const Value& first, const Value& last) : text(self.text()) {
    if (first.is(kNone) && last.is(kNone)) {
      return;
    }
    const int64_t size = length(self);
    const auto resolve = [&](int64_t index) {
      return index < 0 ? std::max<int64_t>(index + size, 0) : index;
    };
    start = first.is(kNone) ? 0 : resolve(first.integer());
    const int64_t stop = last.is(kNone) ? size : std::min(resolve(last.integer()), size);
    exists = start <= stop;
    text = substring(text, start, std::max(start, stop));
  }

  std::string_view text;
  int64_t start = 0;
  bool exists = true;
};

template <Side kSide>
bool has_affix(std::string_view text, std::string_view affix) {
  spend_bytes(affix.size());
  return kSide == Side::kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side kSide>
Value matches_affix(const Value& self, const Arguments& arguments) {
  const auto [affix, start, end] =
      arguments.bind({{"affix"}, {"start", Value()}, {"end", Value()}});
  const Window window(self, start, end);
  const auto matches = [&](const Value& choice) {
    return has_affix<kSide>(window.text, choice.text()) && window.exists;
  };
  return affix.is(kTuple) ? std::ranges::any_of(affix, matches) : matches(affix);
}

template <Side kSide>
Value without_affix(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.bind({{"affix"}});
  const std::string& text = self.text();
  const size_t cut = has_affix<kSide>(text, affix.text()) ? affix.text().size() : 0;
  return text.substr(kSide == Side::kLeft ? cut : 0, text.size() - cut);
}

template <Side kSide>
size_t search_from(std::string_view text, std::string_view needle) {
  if (kSide == Side::kLeft) {
    return search(text, needle);
  }
  const size_t from_end = search(reverse_characters(text), reverse_characters(needle));
  return from_end == kNowhere ? kNowhere : text.size() - from_end - needle.size();
}

template <Side kSide, bool kRequired>
Value position_of(const Value& self, const Arguments& arguments) {
  const auto [needle, start, end] = arguments.bind({{"sub"}, {"start", Value()}, {"end", Value()}});
  const Window window(self, start, end);
  const size_t offset = search_from<kSide>(window.text, needle.text());
  if (offset != kNowhere && window.exists) {
    return window.start + count_characters(window.text.substr(0, offset));
  }
  if (kRequired) {
    fail("substring not found");
  }
  return -1;
}

Value count(const Value& self, const Arguments& arguments) {
  const auto [sub, start, end] = arguments.bind({{"sub"}, {"start", Value()}, {"end", Value()}});
  const Window window(self, start, end);
  const std::string& needle = sub.text();
  if (needle.empty()) {
    return window.exists ? count_characters(window.text) + 1 : 0;
  }
  int64_t found = 0;
  for (size_t at = 0; (at = search(window.text, needle, at)) != kNowhere; at += needle.size()) {
    ++found;
  }
  return found;
}

const std::string& nonempty_separator(const Value& separator) {
  if (separator.text().empty()) {
    fail("the separator is empty");
  }
  return separator.text();
}

// In both, a negative number of cuts means no limit.
Items split_at(std::string_view text, std::string_view separator, int64_t cuts) {
  Items pieces;
  for (size_t at = 0; cuts != 0 && (at = search(text, separator)) != kNowhere; cuts -= cuts > 0) {
    pieces.emplace_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  pieces.emplace_back(text);
  return pieces;
}

Items split_at_spaces(std::string_view text, int64_t cuts) {
  spend_steps(text.size() / 4);
  Items pieces;
  for (text = strip_left(text); !text.empty(); cuts -= cuts > 0) {
    std::string_view rest = cuts == 0 ? std::string_view() : text;
    while (!rest.empty() && !is_space(decode_utf8(rest).code)) {
      take_character(rest);
    }
    pieces.emplace_back(text.substr(0, text.size() - rest.size()));
    text = strip_left(rest);
  }
  return pieces;
}

// Splitting from the right is splitting the mirror image.
template <Side kSide>
Value split(const Value& self, const Arguments& arguments) {
  const auto [separator, cuts] = arguments.bind({{"sep", Value()}, {"maxsplit", -1}});
  const auto mirrored = [](const Value& value) {
    return kSide == Side::kLeft ? value : Value(reverse_characters(value.text()));
  };
  const Value source = mirrored(self);
  Items pieces =
      separator.is(kNone)
          ? split_at_spaces(source.text(), cuts.integer())
          : split_at(source.text(), nonempty_separator(mirrored(separator)), cuts.integer());
  if (kSide == Side::kRight) {
    std::ranges::transform(pieces, pieces.begin(), mirrored);
    std::ranges::reverse(pieces);
  }
  return pieces;
}

Value split_lines(const Value& self, const Arguments& arguments) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  const auto [keep_ends] = arguments.bind({{"keepends", false}});
  const std::u32string codes = decode(self.text());
  Items lines;
  for (std::u32string_view rest = codes; !rest.empty();) {
    const size_t end = std::min(rest.find_first_of(kBreaks), rest.size());
    const size_t next =
        std::min(end + (rest.substr(end).starts_with(U"\r\n") ? 2 : 1), rest.size());
    lines.emplace_back(encode(rest.substr(0, keep_ends.is_true() ? next : end)));
    rest.remove_prefix(next);
  }
  return lines;
}

template <Side kSide>
Value partition(const Value& self, const Arguments& arguments) {
  const auto [separator] = arguments.bind({{"sep"}});
  const std::string& text = self.text();
  const size_t at = search_from<kSide>(text, nonempty_separator(separator));
  if (at == kNowhere) {
    return Value::tuple(kSide == Side::kLeft ? Items{self, "", ""} : Items{"", "", self});
  }
  return Value::tuple({text.substr(0, at), separator, text.substr(at + separator.text().size())});
}

// Markup escapes what is put into it.
Value fit_for(const Value& self, const Value& inserted) {
  return self.is_markup() ? escape_html(inserted) : inserted;
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [old_value, new_value, limit] = arguments.bind({{"old"}, {"new"}, {"count", -1}});
  const Value inserted = fit_for(self, new_value);
  const std::string& replacement = inserted.text();
  const std::string& needle = old_value.text();
  std::string_view rest = self.text();
  std::string out;
  size_t at = 0;
  for (int64_t done = 0; done != limit.integer() && (at = search(rest, needle)) != kNowhere;
       ++done) {
    append_text(out, rest.substr(0, at));
    append_text(out, replacement);
    rest.remove_prefix(at + needle.size());
    if (rest.empty()) {
      break;
    }
    if (needle.empty()) {
      out += take_character(rest);
    }
  }
  append_text(out, rest);
  return out;
}

Value join(const Value& self, const Arguments& arguments) {
  const auto [pieces] = arguments.bind({{"iterable"}});
  std::string out;
  std::string_view separator;
  for (const Value& piece : iterate(pieces)) {
    append_text(out, separator);
    append_text(out, fit_for(self, piece).text());
    separator = self.text();
  }
  return out;
}

int64_t gap_to(const Value& width, const Value& self) {
  const int64_t size = length(self);
  return std::max(width.integer(), size) - size;
}

template <Side kSide>
Value justify(const Value& self, const Arguments& arguments) {
  const auto [width, fill] = arguments.bind({{"width"}, {"fillchar", " "}});
  if (count_characters(fill.text()) != 1) {
    fail("the fill must be one character");
  }
  const int64_t gap = gap_to(width, self);
  const int64_t centered = gap / 2 + (gap & width.integer() & 1);
  const int64_t before = kSide == Side::kLeft ? 0 : kSide == Side::kRight ? gap : centered;
  return repeat_text(fill.text(), before) + self.text() + repeat_text(fill.text(), gap - before);
}

Value fill_with_zeros(const Value& self, const Arguments& arguments) {
  const auto [width] = arguments.bind({{"width"}});
  std::string text = self.text();
  const size_t sign = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  return text.insert(sign, repeat_text("0", gap_to(width, self)));
}

Value expand_tabs(const Value& self, const Arguments& arguments) {
  const auto [tab_size] = arguments.bind({{"tabsize", 8}});
  const int64_t stop = tab_size.integer();
  std::string out;
  int64_t column = 0;
  for (const char32_t code : decode(self.text())) {
    if (code == '\t') {
      append_text(out, repeat_text(" ", stop > 0 ? stop - column % stop : 0));
    } else {
      append_utf8(out, code);
    }
    column = code == '\t' || code == '\n' || code == '\r' ? 0 : column + 1;
  }
  return out;
}

Value format_map(const Value& self, const Arguments& arguments) {
  const auto [mapping] = arguments.bind({{"mapping"}});
  spend_steps(mapping.members().keys.size());
  return format_braces(self, {.keywords = mapping.members()});
}

constexpr Builtin kMethods[] = {
    {"strip", stripped<strip>},
    {"lstrip", stripped<strip_left>},
    {"rstrip", stripped<strip_right>},
    {"split", split<Side::kLeft>},
    {"rsplit", split<Side::kRight>},
    {"splitlines", split_lines},
    {"partition", partition<Side::kLeft>},
    {"rpartition", partition<Side::kRight>},
    {"startswith", matches_affix<Side::kLeft>},
    {"endswith", matches_affix<Side::kRight>},
    {"removeprefix", without_affix<Side::kLeft>},
    {"removesuffix", without_affix<Side::kRight>},
    {"find", position_of<Side::kLeft, false>},
    {"rfind", position_of<Side::kRight, false>},
    {"index", position_of<Side::kLeft, true>},
    {"rindex", position_of<Side::kRight, true>},
    {"count", count},
    {"replace", replace},
    {"join", join},
    {"format", format_braces},
    {"format_map", format_map},
    {"ljust", justify<Side::kLeft>},
    {"rjust", justify<Side::kRight>},
    {"center", justify<Side::kBoth>},
    {"zfill", fill_with_zeros},
    {"expandtabs", expand_tabs},
    {"lower", without_arguments<with_case<Case::kLower>>},
    {"upper", without_arguments<with_case<Case::kUpper>>},
    {"capitalize", without_arguments<with_case<Case::kCapitalized>>},
    {"title", without_arguments<with_case<Case::kTitle>>},
    {"swapcase", without_arguments<with_case<Case::kSwapped>>},
    {"casefold", without_arguments<with_case<Case::kFolded>>},
    {"isalnum", without_arguments<consists_of<is_alphanumeric>>},
    {"isalpha", without_arguments<consists_of<is_letter>>},
    {"isascii", without_arguments<consists_of<is_ascii, true>>},
    {"isdecimal", without_arguments<consists_of<is_decimal>>},
    {"isdigit", without_arguments<consists_of<is_digit>>},
    {"isnumeric", without_arguments<consists_of<is_numeric>>},
    {"isprintable", without_arguments<consists_of<is_printable, true>>},
    {"isspace", without_arguments<consists_of<is_space>>},
    {"islower", without_arguments<cased_only_as<is_lower>>},
    {"isupper", without_arguments<cased_only_as<is_upper>>},
    {"istitle", without_arguments<is_title>},
};

}  // namespace

std::span<const Builtin> string_methods() {
  return kMethods;
}

}  // namespace sapwood::jinja

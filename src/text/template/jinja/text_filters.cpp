// The filters that make or change text, transformers' own `tojson` among them.
#include <algorithm>
#include <cctype>

#include "text/template/jinja/access.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/formatting.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

using enum Kind;

template <Case kTarget>
Value with_case(const Value& self) {
  return Value(change_case(to_text(self).text(), kTarget)).with_markup(self.is_markup());
}

// Unlike the method of the same name, it starts a word only after a space, dash or bracket.
Value title(const Value& self) {
  const auto separates = [](char32_t code) {
    return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
  };
  const std::u32string codes = decode(to_text(self).text());
  std::string out;
  for (auto first = codes.begin(); first != codes.end();) {
    const auto last =
        separates(*first) ? first + 1 : std::find_if(first + 1, codes.end(), separates);
    out += change_case(encode({first, first + 1}), Case::kUpper);
    out += change_case(encode({first + 1, last}), Case::kLower);
    first = last;
  }
  return out;
}

Value trim(const Value& self, const Arguments& arguments) {
  const auto [set] = arguments.bind({{"chars", Value()}});
  return call_method("strip", to_text(self), {set});
}

Value center(const Value& self, const Arguments& arguments) {
  const auto [width] = arguments.bind({{"width", 80}});
  return call_method("center", to_text(self), {width});
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [old_value, new_value, count] = arguments.bind({{"old"}, {"new"}, {"count", Value()}});
  return call_method("replace", to_text(self).with_markup(false),
                     {to_text(old_value), to_text(new_value), count.is(kNone) ? -1 : count});
}

// An indentation is given as itself or as a number of spaces.
std::string indentation(const Value& width) {
  return width.is(kString) ? width.text() : repeat_text(" ", width.integer());
}

Value indent(const Value& self, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.bind({{"width", 4}, {"first", false}, {"blank", false}});
  const std::string margin = indentation(width);
  const Value lines = call_method("splitlines", self.text() + '\n');
  std::string out;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.items().data();
    out += is_first ? "" : "\n";
    if (is_first ? first.is_true() : blank.is_true() || line.is_true()) {
      append_text(out, margin);
    }
    append_text(out, line.text());
  }
  return Value(std::move(out)).with_markup(self.is_markup());
}

Value truncate(const Value& self, const Arguments& arguments) {
  const auto [size, kill_words, end, leeway] =
      arguments.bind({{"length", 255}, {"killwords", false}, {"end", "..."}, {"leeway", Value()}});
  const Value slack = leeway.is(kNone) ? 5 : leeway;
  if (less(size, length(end)) || less(slack, 0)) {
    fail("truncate() needs room for its ending, and a leeway of at least 0");
  }
  if (less_or_equal(length(self), add(size, slack))) {
    return self;
  }
  const Value kept = get_slice(self, Value(), subtract(size, length(end)), Value());
  return add(kill_words.is_true() ? kept : call_method("rsplit", kept, {" ", 1}).items()[0], end);
}

int64_t count_words(const Value& self) {
  int64_t words = 0;
  bool inside = false;
  for (const char32_t code : decode(to_text(self).text())) {
    const bool in_word = code == '_' || is_alphanumeric(code);
    words += in_word && !inside ? 1 : 0;
    inside = in_word;
  }
  return words;
}

Value fill_pattern(const Value& self, const Arguments& arguments) {
  if (arguments.keywords.keys.empty()) {
    return format_percent(to_text(self), Value::tuple(arguments.positional));
  }
  if (!arguments.positional.empty()) {
    fail("format() takes positional or named arguments, not both");
  }
  return format_percent(to_text(self), arguments.keywords);
}

Value mark_safe(const Value& self) {
  return to_text(self).with_markup(true);
}

Value force_escape(const Value& self) {
  return escape_html(self.with_markup(false));
}

std::string percent_encode(const Value& value, bool in_query) {
  const std::string_view safe = in_query ? "_.-~" : "_.-~/";
  const Value plain = to_text(value);
  std::string out;
  for (const unsigned char byte : plain.text()) {
    if (std::isalnum(byte) != 0 || safe.find(byte) != std::string_view::npos) {
      append_text(out, std::string(1, byte));
    } else {
      append_text(out, in_query && byte == ' ' ? "+" : format("%{:02X}", byte));
    }
  }
  return out;
}

Value url_encode(const Value& self) {
  if (!self.is_collection()) {
    return percent_encode(self, false);
  }
  std::string out;
  for (const Value& item : self.is(kDict) ? Value(pairs_of(self)) : iterate(self)) {
    const Value pair = iterate(item);
    if (length(pair) != 2) {
      fail("urlencode() needs pairs of a key and a value");
    }
    out += out.empty() ? "" : "&";
    append_text(out, percent_encode(pair.items()[0], true) + '=');
    append_text(out, percent_encode(pair.items()[1], true));
  }
  return out;
}

Value dump_json(const Value& self, const Arguments& arguments) {
  const auto [ascii_only, width, separators, sort_keys] = arguments.bind({{"ensure_ascii", false},
                                                                          {"indent", Value()},
                                                                          {"separators", Value()},
                                                                          {"sort_keys", false}});
  JsonStyle style{.ascii_only = ascii_only.is_true(), .sort_keys = sort_keys.is_true()};
  if (!width.is(kNone)) {
    style.indent = indentation(width);
    style.item_separator = ",";
  }
  if (!separators.is(kNone)) {
    const Value pair = iterate(separators);
    if (length(pair) != 2) {
      fail("tojson() needs two separators");
    }
    style.item_separator = pair.items()[0].text();
    style.key_separator = pair.items()[1].text();
  }
  return to_json(self, style);
}

constexpr Builtin kFilters[] = {
    {"capitalize", without_arguments<with_case<Case::kCapitalized>>},
    {"center", center},
    {"e", without_arguments<escape_html>},
    {"escape", without_arguments<escape_html>},
    {"forceescape", without_arguments<force_escape>},
    {"format", fill_pattern},
    {"indent", indent},
    {"lower", without_arguments<with_case<Case::kLower>>},
    {"replace", replace},
    {"safe", without_arguments<mark_safe>},
    {"string", without_arguments<to_text>},
    {"title", without_arguments<title>},
    {"tojson", dump_json},
    {"trim", trim},
    {"truncate", truncate},
    {"upper", without_arguments<with_case<Case::kUpper>>},
    {"urlencode", without_arguments<url_encode>},
    {"wordcount", without_arguments<count_words>},
};

}  // namespace

std::span<const Builtin> text_filters() {
  return kFilters;
}

}  // namespace sapwood::jinja

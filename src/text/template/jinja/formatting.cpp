#include "text/template/jinja/formatting.h"

#include <algorithm>

#include "text/template/jinja/access.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/format_spec.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {

using enum Kind;

namespace {

// Removes and returns what comes before the first character of `set`, or else everything.
std::string_view take_until(std::string_view& text, std::string_view set) {
  const std::string_view taken = text.substr(0, text.find_first_of(set));
  text.remove_prefix(taken.size());
  return taken;
}

// `conversion` is s, r or a.
Value convert(char conversion, const Value& value) {
  if (conversion == 's') {
    return to_text(value);
  }
  return conversion == 'r' ? repr(value) : escape_non_ascii(repr(value));
}

class PercentFormatter {
 public:
  PercentFormatter(const Value& pattern, const Value& values)
      : rest_(pattern.text()),
        escapes_(pattern.is_markup()),
        values_(values),
        queue_(values.is(kTuple) ? values.items() : Items{values}) {}

  std::string run() {
    std::string out;
    while (!rest_.empty()) {
      append_text(out, take_until(rest_, "%"));
      if (take_one_of(rest_, "%") != '\0') {
        append_text(out, take_one_of(rest_, "%") != '\0' ? "%" : field());
      }
    }
    // Python excuses a single value that could have been meant for lookups by name.
    const bool subscriptable =
        values_.is(kDict) || values_.is(kList) || values_.is(kRange) || values_.is(kUndefined);
    if (used_ < queue_.size() && !subscriptable) {
      fail("the pattern has fewer fields than values");
    }
    return out;
  }

 private:
  const Value& next_value() {
    if (used_ == queue_.size()) {
      fail("the pattern has more fields than values");
    }
    return queue_[used_++];
  }

  std::optional<int64_t> count() {
    if (take_one_of(rest_, "*") != '\0') {
      return std::clamp<int64_t>(next_value().integer(), INT32_MIN, INT32_MAX);
    }
    return take_count(rest_);
  }

  const Value* named_value() {
    if (take_one_of(rest_, "(") == '\0') {
      return nullptr;
    }
    const std::string_view key = take_until(rest_, ")");
    take_one_of(rest_, ")");
    const Value* found = values_.members().find(key);
    if (found == nullptr) {
      fail("the pattern names '{}', which is not given", key);
    }
    return found;
  }

  FormatSpec specification() {
    std::string flags;
    while (const char flag = take_one_of(rest_, "-+ #0")) {
      flags += flag;
    }
    const auto has = [&](char flag) { return flags.find(flag) != std::string::npos; };
    const int64_t width = count().value_or(0);
    FormatSpec spec{.align = has('-') || width < 0 ? '<' : '>',
                    .sign = has('+') ? '+' : (has(' ') ? ' ' : '-'),
                    .alternate = has('#'),
                    .width = std::abs(width)};
    if (take_one_of(rest_, ".") != '\0') {
      spec.precision = std::max<int64_t>(count().value_or(0), 0);
    }
    spec.type = take_one_of(rest_, "diuoxXeEfFgG");
    if (spec.type != '\0' && spec.align == '>' && has('0')) {
      spec.fill = "0";
      spec.align = '=';
    }
    return spec;
  }

  std::string field() {
    const Value* named = named_value();
    FormatSpec spec = specification();
    const Value& value = named != nullptr ? *named : next_value();
    if (spec.type == 'd' || spec.type == 'i' || spec.type == 'u') {
      spec.type = 'd';
      return apply_format(spec, truncate_to_integer(value));
    }
    if (spec.type != '\0') {
      return apply_format(spec, value);
    }
    const char conversion = take_one_of(rest_, "srac");
    if (conversion == '\0') {
      fail("the pattern has a % without a known conversion");
    }
    if (conversion == 'c') {
      spec.type = value.is(kString) && length(value) == 1 ? 's' : 'c';
      return apply_format(spec, value);
    }
    const Value text = convert(conversion, value);
    return apply_format(spec, escapes_ ? escape_html(text) : text);
  }

  std::string_view rest_;
  bool escapes_;
  const Value& values_;
  Items queue_;
  size_t used_ = 0;
};

class BraceFormatter {
 public:
  BraceFormatter(const Arguments& arguments, bool escapes)
      : arguments_(arguments), escapes_(escapes) {}

  std::string run(std::string_view rest) {
    const Nesting nesting;
    std::string out;
    while (!rest.empty()) {
      append_text(out, take_until(rest, "{}"));
      if (rest.starts_with("{{") || rest.starts_with("}}")) {
        out += rest[0];
        rest.remove_prefix(2);
      } else if (!rest.empty()) {
        append_text(out, field(take_field(rest)));
      }
    }
    return out;
  }

 private:
  // Returns what lies between the opening brace and its partner.
  static std::string_view take_field(std::string_view& rest) {
    int depth = 0;
    for (size_t index = 0; index < rest.size() && rest[0] == '{'; ++index) {
      depth += rest[index] == '{' ? 1 : rest[index] == '}' ? -1 : 0;
      if (depth == 0) {
        spend_steps(index / 8);
        const std::string_view inside = rest.substr(1, index - 1);
        rest.remove_prefix(index + 1);
        return inside;
      }
    }
    fail("the pattern has a single '{}'", rest[0]);
  }

  static Value index_or_name(std::string_view text) {
    std::string_view rest = text;
    const std::optional<int64_t> index = take_count(rest);
    return index && rest.empty() ? Value(*index) : Value(text);
  }

  const Value& argument(std::string_view name) {
    const Value key = name.empty() ? Value(next_position_++) : index_or_name(name);
    if (key.is_integral() && key.integer() < std::ssize(arguments_.positional)) {
      return arguments_.positional[key.integer()];
    }
    const Value* found = arguments_.keywords.find(key);
    if (found == nullptr) {
      fail("the pattern names {}, which is not given", repr(key));
    }
    return *found;
  }

  std::string field(std::string_view rest) {
    Value value = argument(take_until(rest, ".[!:"));
    while (const char opener = take_one_of(rest, ".[")) {
      value = opener == '.' ? get_attribute(value, take_until(rest, ".[!:"))
                            : get_item(value, index_or_name(take_until(rest, "]")));
      take_one_of(rest, "]");
    }
    if (rest.starts_with("!s") || rest.starts_with("!r") || rest.starts_with("!a")) {
      value = convert(rest[1], value);
      rest.remove_prefix(2);
    }
    if (take_one_of(rest, ":") == '\0' && !rest.empty()) {
      fail("the pattern has a field with a stray '{}'", rest);
    }
    const Value text =
        rest.empty() ? to_text(value) : apply_format(FormatSpec::parse(run(rest)), value);
    return (escapes_ ? escape_html(text) : text).text();
  }

  const Arguments& arguments_;
  bool escapes_;
  int64_t next_position_ = 0;
};

}  // namespace

Value format_percent(const Value& pattern, const Value& values) {
  spend_steps(pattern.text().size() / 8);
  return Value(PercentFormatter(pattern, values).run()).with_markup(pattern.is_markup());
}

Value format_braces(const Value& pattern, const Arguments& arguments) {
  spend_steps(pattern.text().size() / 8);
  return Value(BraceFormatter(arguments, pattern.is_markup()).run(pattern.text()))
      .with_markup(pattern.is_markup());
}

}  // namespace sapwood::jinja

#include "text/template/jinja/printing.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/utf8.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/object.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {

using enum Kind;

namespace {

std::string numeric_escape(uint32_t code) {
  if (code < 0x100) {
    return format("\\x{:02x}", code);
  }
  return code < 0x10000 ? format("\\u{:04x}", code) : format("\\U{:08x}", code);
}

std::string string_literal(std::string_view text) {
  const auto has = [&](char byte) { return text.find(byte) != std::string_view::npos; };
  const char32_t quote = has('\'') && !has('"') ? '"' : '\'';
  std::string out(1, static_cast<char>(quote));
  for (const char32_t code : decode(text)) {
    if (code == quote || code == '\\') {
      out += {'\\', static_cast<char>(code)};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (is_printable(code)) {
      append_utf8(out, code);
    } else {
      out += numeric_escape(code);
    }
  }
  return out + out.front();
}

void append_repr(std::string& out, const Value& value);

// `values` is empty, or holds what follows each item after a colon.
void append_reprs(std::string& out, std::string_view open, const Items& items, const Items& values,
                  std::string_view close) {
  out += open;
  for (size_t index = 0; index < items.size(); ++index) {
    out += index > 0 ? ", " : "";
    append_repr(out, items[index]);
    if (!values.empty()) {
      out += ": ";
      append_repr(out, values[index]);
    }
  }
  out += close;
}

void append_repr(std::string& out, const Value& value) {
  const Nesting nesting;
  switch (value.kind()) {
    case kUndefined:
      return append_text(out, "Undefined");
    case kNone:
      return append_text(out, "None");
    case kBool:
      return append_text(out, value.is_true() ? "True" : "False");
    case kInteger:
      return append_text(out, std::to_string(value.integer()));
    case kFloat:
      return append_text(out, float_repr(value.number()));
    case kString:
      return append_text(out, value.is_markup() ? format("Markup({})", string_literal(value.text()))
                                                : string_literal(value.text()));
    case kList:
      return append_reprs(out, "[", value.items(), {}, "]");
    case kTuple:
      return append_reprs(out, "(", value.items(), {}, value.items().size() == 1 ? ",)" : ")");
    case kRange:
      return append_text(out, value.label());
    case kView:
      return append_reprs(out, value.label() + "([", value.items(), {}, "])");
    case kDict:
      return append_reprs(out, "{", value.items(), value.members().values, "}");
    case kIterator:
    case kObject:
      if (const Namespace* space = as_namespace(value)) {
        const auto& [keys, values] = space->members();
        return append_reprs(out, "<Namespace {", keys, values, "}>");
      }
      // Python adds an address, which no template can rely on.
      return append_text(out, format("<{} object>", value.type_name()));
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, int depth) {
    if (value.is(kString)) {
      write_string(value.text());
    } else if (value.is(kList) || value.is(kTuple)) {
      write_items("[]", value.items(), depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is(kDict)) {
      write_dict(value, depth);
    } else {
      append_text(out, scalar(value));
    }
  }

  std::string out;

 private:
  static std::string scalar(const Value& value) {
    if (value.is(kNone) || value.is(kBool)) {
      return value.is(kNone) ? "null" : value.is_true() ? "true" : "false";
    }
    if (!value.is_number()) {
      value.require_defined();
      fail("an object of type '{}' cannot be written as JSON", value.type_name());
    }
    const double number = value.number();
    if (std::isinf(number)) {
      return number > 0 ? "Infinity" : "-Infinity";
    }
    return std::isnan(number) ? "NaN" : repr(value);
  }

  void write_string(std::string_view text) {
    spend_steps(text.size() / 8);
    std::string escaped;
    append_json_string(escaped, text);
    if (!style_.ascii_only) {
      return append_text(out, escaped);
    }
    for (const uint32_t code : decode(escaped)) {
      if (code < 0x7f) {
        out += static_cast<char>(code);
      } else if (code < 0x10000) {
        append_text(out, format("\\u{:04x}", code));
      } else {
        append_text(out, format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + code % 1024));
      }
    }
  }

  void write_dict(const Value& dict, int depth) {
    Items pairs = pairs_of(dict);
    if (style_.sort_keys) {
      std::ranges::stable_sort(pairs, less);
    }
    write_items("{}", pairs, depth, [&](const Value& pair) {
      const Value& key = pair.items()[0];
      write_string(key.is(kString) ? key.text() : scalar(key));
      append_text(out, style_.key_separator);
      write(pair.items()[1], depth + 1);
    });
  }

  void write_items(std::string_view brackets, const Items& items, int depth, auto write_item) {
    out += brackets[0];
    for (const Value& item : items) {
      if (&item != items.data()) {
        append_text(out, style_.item_separator);
      }
      break_line(depth + 1);
      write_item(item);
    }
    if (!items.empty()) {
      break_line(depth);
    }
    out += brackets[1];
  }

  void break_line(int depth) {
    if (style_.indent) {
      out += '\n';
      append_text(out, repeat_text(*style_.indent, depth));
    }
  }

  const JsonStyle& style_;
};

}  // namespace

void append_text(std::string& out, std::string_view text) {
  check_text_size(out.size() + text.size());
  spend_bytes(text.size());
  out += text;
}

std::string repeat_text(std::string_view text, int64_t count) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(text.size(), std::max<int64_t>(count, 0), &bytes)) {
    bytes = SIZE_MAX;
  }
  check_text_size(bytes);
  std::string out(text.substr(0, bytes));
  out.reserve(bytes);
  while (out.size() < bytes) {
    out.append(out, 0, bytes - out.size());
  }
  return out;
}

Value to_text(const Value& value) {
  if (value.is(kString)) {
    return value;
  }
  return value.is(kUndefined) ? std::string() : repr(value);
}

std::string repr(const Value& value) {
  std::string out;
  append_repr(out, value);
  return out;
}

std::string escape_non_ascii(std::string_view text) {
  std::string out;
  for (const char32_t code : decode(text)) {
    out += code < 0x80 ? std::string(1, static_cast<char>(code)) : numeric_escape(code);
  }
  return out;
}

std::string float_repr(double number) {
  if (std::isnan(number)) {
    return "nan";
  }
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto notation = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> digits{};
  const std::string text(digits.begin(),
                         std::to_chars(digits.begin(), digits.end(), number, notation).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

Value escape_html(const Value& value) {
  if (value.is_markup()) {
    return value;
  }
  constexpr std::string_view kSpecial = "&<>'\"";
  static constexpr std::array kEntities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  const Value plain = to_text(value);
  spend_steps(plain.text().size() / 4);
  std::string out;
  for (const char byte : plain.text()) {
    if (const size_t index = kSpecial.find(byte); index != std::string_view::npos) {
      append_text(out, kEntities[index]);
    } else {
      out += byte;
    }
  }
  return Value(std::move(out)).with_markup(true);
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace sapwood::jinja

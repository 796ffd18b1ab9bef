#include "text/template/jinja/format_spec.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "text/template/jinja/budget.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

constexpr int64_t kMaxFloatPrecision = 1100;  // enough for every digit of any double

bool is_one_of(char character, std::string_view set) {
  return set.find(character) != std::string_view::npos;
}

// With '=' alignment, the padding goes between `prefix` and `body`.
std::string pad(const FormatSpec& spec, char default_align, const std::string& prefix,
                const std::string& body) {
  const int64_t gap = std::max<int64_t>(spec.width - count_characters(prefix + body), 0);
  const char align = spec.align != '\0' ? spec.align : default_align;
  if (align == '=') {
    return prefix + repeat_text(spec.fill, gap) + body;
  }
  const int64_t before = align == '>' ? gap : align == '^' ? gap / 2 : 0;
  return repeat_text(spec.fill, before) + prefix + body + repeat_text(spec.fill, gap - before);
}

// Separates the first `whole` digits of `body` into groups, and adds zeros up to `width`.
std::string group_digits(const std::string& body, int64_t whole, char separator, int group_size,
                         int64_t width) {
  spend_steps(std::max(whole, width));
  std::string reversed(body.rbegin(), body.rend() - whole);
  for (int64_t count = 0; count < whole || std::ssize(reversed) < width; ++count) {
    if (count > 0 && count % group_size == 0) {
      reversed += separator;
    }
    reversed += count < whole ? body[whole - 1 - count] : '0';
  }
  return {reversed.rbegin(), reversed.rend()};
}

std::string lay_out_number(const FormatSpec& spec, bool negative, std::string body) {
  std::string prefix = negative ? "-" : spec.sign == '-' ? "" : std::string(1, spec.sign);
  const bool decimal = !is_one_of(spec.type, "boxX");
  if (spec.alternate && !decimal) {
    prefix += {'0', spec.type};
  }
  const size_t whole =
      std::min(decimal ? body.find_first_not_of("0123456789") : body.size(), body.size());
  if (spec.grouping != '\0' && whole > 0) {
    const bool zeros = spec.fill == "0" && (spec.align == '=' || spec.align == '\0');
    const int64_t width = zeros ? spec.width - std::ssize(prefix) : 0;
    body = group_digits(body, whole, spec.grouping, decimal ? 3 : 4, width);
  }
  if (is_one_of(spec.type, "XEFG")) {
    body = change_case(body, Case::kUpper);
  }
  return pad(spec, spec.fill == "0" ? '=' : '>', prefix, body);
}

std::string format_integer(const FormatSpec& spec, int64_t number) {
  if (spec.type == 'c') {
    if (number < 0 || number > 0x10ffff || number >> 11 == 0x1b) {
      fail("{} is not the code of a character", number);
    }
    return pad(spec, '>', "", encode(std::u32string(1, number)));
  }
  const int base = spec.type == 'b'             ? 2
                   : spec.type == 'o'           ? 8
                   : is_one_of(spec.type, "xX") ? 16
                                                : 10;
  const uint64_t size = number < 0 ? -static_cast<uint64_t>(number) : number;
  std::array<char, 64> buffer{};
  const std::string digits(buffer.begin(),
                           std::to_chars(buffer.begin(), buffer.end(), size, base).ptr);
  const std::string zeros = repeat_text("0", spec.precision.value_or(0) - std::ssize(digits));
  return lay_out_number(spec, number < 0, zeros + digits);
}

// `type` is e, f or g.
std::string print_float(double size, char type, int64_t precision, bool alternate) {
  if (precision > kMaxFloatPrecision) {
    fail("a precision above {} is not supported", kMaxFloatPrecision);
  }
  const std::string pattern = format("%{}.{}{}", alternate ? "#" : "", precision, type);
  std::array<char, kMaxFloatPrecision + 320> buffer{};
  spend_steps(std::snprintf(buffer.data(), buffer.size(), pattern.c_str(), size));
  return buffer.data();
}

// Like 'g', except that fixed notation keeps a digit after the point, and gives way sooner.
std::string print_without_type(double size, int64_t precision) {
  std::string scientific = print_float(size, 'e', precision - 1, true);
  const size_t mark = scientific.find('e');
  if (std::stoi(scientific.substr(mark + 1)) < precision - 1) {
    const std::string text = print_float(size, 'g', precision, false);
    return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
  }
  const size_t last = scientific.find_last_not_of('0', mark - 1);
  const size_t kept = scientific[last] == '.' ? last : last + 1;
  return scientific.erase(kept, mark - kept);
}

std::string format_float(const FormatSpec& spec, double number) {
  const double size = std::abs(number);
  const int64_t precision = spec.precision.value_or(6);
  std::string body;
  if (spec.type == '%') {
    body = print_float(size * 100, 'f', precision, spec.alternate) + '%';
  } else if (is_one_of(spec.type, "eEfFgGn")) {
    const char type = spec.type == 'n' ? 'g' : static_cast<char>(spec.type | 0x20);
    body = print_float(size, type, precision, spec.alternate);
  } else if (spec.type != '\0') {
    fail("the format '{}' does not apply to this number", spec.type);
  } else if (spec.precision && std::isfinite(size)) {
    body = print_without_type(size, std::max<int64_t>(precision, 1));
  } else {
    body = float_repr(size);
  }
  return lay_out_number(spec, std::signbit(number) && !std::isnan(number), std::move(body));
}

}  // namespace

FormatSpec FormatSpec::parse(std::string_view text) {
  constexpr std::string_view kAligns = "<>^=";
  FormatSpec spec;
  std::string_view rest = text;
  const std::string_view first = rest.empty() ? rest : take_character(rest);
  const bool has_fill = !rest.empty() && is_one_of(rest[0], kAligns);
  if (has_fill) {
    spec.fill = first;
  } else {
    rest = text;
  }
  spec.align = take_one_of(rest, kAligns);
  if (const char sign = take_one_of(rest, "+- ")) {
    spec.sign = sign;
  }
  spec.alternate = take_one_of(rest, "#") != '\0';
  if (take_one_of(rest, "0") != '\0' && !has_fill) {
    spec.fill = "0";
  }
  spec.width = take_count(rest).value_or(0);
  spec.grouping = take_one_of(rest, ",_");
  if (take_one_of(rest, ".") != '\0') {
    spec.precision = take_count(rest);
  }
  spec.type = take_one_of(rest, "bcdeEfFgGnosxX%");
  if (!rest.empty()) {
    fail("'{}' is not a format specification", text);
  }
  return spec;
}

std::string apply_format(const FormatSpec& spec, const Value& value) {
  if (value.is(Kind::kString) && (spec.type == 's' || spec.type == '\0')) {
    const std::string_view kept = substring(value.text(), 0, spec.precision.value_or(INT64_MAX));
    return pad(spec, '<', "", std::string(kept));
  }
  if (value.is_integral() && (spec.type == '\0' || is_one_of(spec.type, "bcdnoxX"))) {
    return format_integer(spec, value.integer());
  }
  return format_float(spec, value.number());
}

char take_one_of(std::string_view& text, std::string_view set) {
  if (text.empty() || !is_one_of(text[0], set)) {
    return '\0';
  }
  const char taken = text[0];
  text.remove_prefix(1);
  return taken;
}

std::optional<int64_t> take_count(std::string_view& text) {
  uint32_t count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc()) {
    return std::nullopt;
  }
  text.remove_prefix(end - text.begin());
  return count;
}

}  // namespace sapwood::jinja

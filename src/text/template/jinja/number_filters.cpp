// The filters that read and round numbers.
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/format_spec.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

using enum Kind;

// In lower case, without the outer spaces and the underscores that Python allows between digits.
std::string bare_number(std::string_view text) {
  const std::string lower = change_case(strip(text), Case::kLower);
  const auto is_digit_at = [&](size_t index) {
    return index < lower.size() && std::isxdigit(static_cast<unsigned char>(lower[index])) != 0;
  };
  std::string bare;
  for (size_t index = 0; index < lower.size(); ++index) {
    if (lower[index] != '_' || !is_digit_at(index - 1) || !is_digit_at(index + 1)) {
      bare += lower[index];
    }
  }
  return bare;
}

std::optional<double> read_float(const Value& value) {
  value.require_defined();
  if (!value.is(kString)) {
    return value.is_number() ? std::optional(value.number()) : std::nullopt;
  }
  const std::string bare = bare_number(value.text());
  char* end = nullptr;
  const double number = std::strtod(bare.c_str(), &end);
  const bool is_c_only = bare.find_first_of("x(") != std::string::npos;  // 0x1p3, nan(1)
  const bool is_whole = !bare.empty() && end == bare.data() + bare.size();
  return is_whole && !is_c_only ? std::optional(number) : std::nullopt;
}

// A base of 0 is taken from the prefix.
std::optional<int64_t> read_integer(std::string_view text, int64_t base) {
  const std::string bare = bare_number(text);
  std::string_view digits = bare;
  const bool negative = take_one_of(digits, "+-") == '-';
  for (const auto& [prefix, meaning] : {std::pair{"0b", 2}, {"0o", 8}, {"0x", 16}}) {
    if ((base == meaning || base == 0) && digits.starts_with(prefix)) {
      digits.remove_prefix(2);
      base = meaning;
    }
  }
  base = base == 0 ? 10 : base;
  if (base < 2 || base > 36 || digits.starts_with('-')) {
    return std::nullopt;
  }
  int64_t number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, base);
  if (error != std::errc() || end != digits.end()) {
    return std::nullopt;
  }
  return negative ? -number : number;
}

Value to_float(const Value& self, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({{"default", 0.0}});
  const std::optional<double> number = read_float(self);
  return number ? *number : fallback;
}

Value to_integer(const Value& self, const Arguments& arguments) {
  const auto [fallback, base] = arguments.bind({{"default", 0}, {"base", 10}});
  if (self.is_integral()) {
    return self.integer();
  }
  if (self.is(kString)) {
    if (const std::optional<int64_t> exact = read_integer(self.text(), base.integer())) {
      return *exact;
    }
  }
  const std::optional<double> number = read_float(self);
  return number && std::isfinite(*number) ? truncate_to_integer(*number) : fallback;
}

Value absolute(const Value& self) {
  return std::signbit(self.number()) ? negate(self) : unary_plus(self);
}

// Ties go to the even neighbour, judged on the exact value of the double.
Value round_to_nearest(const Value& number, int64_t digits) {
  if (digits >= 0) {
    const FormatSpec spec{.precision = std::min<int64_t>(digits, 340), .type = 'f'};
    return number.is_integral() ? Value(number.integer())
                                : Value(std::strtod(apply_format(spec, number).c_str(), nullptr));
  }
  const double unit = std::pow(10.0, -std::max<int64_t>(digits, -308));
  const double rounded = std::nearbyint(number.number() / unit) * unit;
  return number.is_integral() ? Value(truncate_to_integer(rounded)) : Value(rounded);
}

Value round(const Value& self, const Arguments& arguments) {
  const auto [digits, method] = arguments.bind({{"precision", 0}, {"method", "common"}});
  if (method.text() == "common") {
    return round_to_nearest(self, digits.integer());
  }
  if (method.text() != "ceil" && method.text() != "floor") {
    fail("round() needs the method 'common', 'ceil' or 'floor'");
  }
  const Value scale = power(10, digits);
  const double scaled = self.number() * scale.number();
  const double whole = method.text() == "ceil" ? std::ceil(scaled) : std::floor(scaled);
  return divide(whole + 0.0, scale);  // Python goes through an integer, which has no -0
}

constexpr Builtin kFilters[] = {
    {"abs", without_arguments<absolute>},
    {"float", to_float},
    {"int", to_integer},
    {"round", round},
};

}  // namespace

std::span<const Builtin> number_filters() {
  return kFilters;
}

}  // namespace sapwood::jinja

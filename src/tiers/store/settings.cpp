#include "tiers/store/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace sapwood::store {
namespace {

std::optional<double> parse_size(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc()) {
    return std::nullopt;
  }
  std::string_view unit(rest, end);
  unit.remove_prefix(unit.starts_with(' '));
  unit.remove_suffix(unit.ends_with('b'));
  if (unit.empty()) {
    return number;
  }
  const size_t step = std::string_view("kmgt").find(unit.front());
  unit.remove_prefix(1);
  if (step == std::string_view::npos || !(unit.empty() || unit == "i")) {
    return std::nullopt;
  }
  return number * std::pow(unit.empty() ? 1000 : 1024, step + 1);
}

}  // namespace

Settings::Settings(Json object) : object_(std::move(object)) {
  if (object_.is_null()) {
    object_ = Json::object();
  }
  if (!object_.is_object()) {
    throw StartupError("the settings must be an object, not {}", object_.kind());
  }
}

const Json& Settings::take(std::string_view name) {
  known_.emplace_back(name);
  return object_[name];
}

std::string Settings::text(std::string_view name, std::string_view fallback) {
  const Json& value = take(name);
  if (value.is_null()) {
    return std::string(fallback);
  }
  if (!value.is_string() || value.as_string().find('\0') != std::string::npos) {
    throw StartupError("{} must be a string with no NUL in it", name);
  }
  return value.as_string();
}

std::string Settings::required_text(std::string_view name) {
  std::string value = text(name, "");
  if (value.empty()) {
    throw StartupError("the setting {} is required", name);
  }
  return value;
}

int Settings::integer(std::string_view name, int fallback, int least, int most) {
  const Json& value = take(name);
  if (value.is_null()) {
    return fallback;
  }
  if (!value.is_integer() || value.as_integer() < least || value.as_integer() > most) {
    throw StartupError("{} must be an integer from {} to {}", name, least, most);
  }
  return static_cast<int>(value.as_integer());
}

std::chrono::milliseconds Settings::seconds(std::string_view name, double fallback) {
  const Json& value = take(name);
  const double count = value.is_number() ? value.as_number() : value.is_null() ? fallback : 0;
  if (count < 0.001 || count > 3600) {
    throw StartupError("{} must be a number of seconds from 0.001 to 3600", name);
  }
  return std::chrono::milliseconds(std::llround(count * 1000));
}

std::optional<int64_t> Settings::size(std::string_view name) {
  const Json& value = take(name);
  if (value.is_null()) {
    return std::nullopt;
  }
  std::optional<double> bytes;
  if (value.is_number()) {
    bytes = value.as_number();
  } else if (value.is_string()) {
    bytes = parse_size(value.as_string());
  }
  if (!bytes || !(*bytes >= 0 && *bytes <= 0x1p60)) {
    throw StartupError("{} must be a size, such as 1000000, \"500M\" or \"2GiB\"", name);
  }
  return static_cast<int64_t>(*bytes);
}

Json Settings::object(std::string_view name) {
  const Json& value = take(name);
  if (!value.is_null() && !value.is_object()) {
    throw StartupError("{} must be an object, not {}", name, value.kind());
  }
  return value.is_null() ? Json::object() : value;
}

void Settings::finish() const {
  for (const auto& [name, value] : object_.as_object()) {
    if (std::ranges::find(known_, name) == known_.end()) {
      throw StartupError("there is no setting {}; there are {}", name, join(known_, ", "));
    }
  }
}

}  // namespace sapwood::store

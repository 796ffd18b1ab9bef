// Formatting and small string operations.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace sapwood {

// Compiled once, so that callers need only fmt's small header.
std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

struct Formatter {
  template <class... Arguments>
  std::string operator()(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) const {
    return format_arguments(pattern, fmt::make_format_args(arguments...));
  }
};

// An object, so that a call with a std::string never also finds std::format.
inline constexpr Formatter format;

// "1.50 GiB"
std::string format_bytes(int64_t bytes);

std::string join(std::span<const std::string> parts, std::string_view separator);

}  // namespace sapwood

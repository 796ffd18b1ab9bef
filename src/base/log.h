// Log lines on standard error. Control characters are escaped, so users' text stays on one line.
#pragma once

#include <string_view>

#include "base/strings.h"

namespace sapwood {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

void set_log_level(LogLevel lowest);
bool log_enabled(LogLevel level);
void write_log(LogLevel level, std::string_view message);

template <LogLevel kLevel>
struct Logger {
  template <class... Arguments>
  void operator()(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) const {
    if (log_enabled(kLevel)) {
      write_log(kLevel, format_arguments(pattern, fmt::make_format_args(arguments...)));
    }
  }
};

inline constexpr Logger<LogLevel::kDebug> log_debug;
inline constexpr Logger<LogLevel::kInfo> log_info;
inline constexpr Logger<LogLevel::kWarning> log_warning;
inline constexpr Logger<LogLevel::kError> log_error;

}  // namespace sapwood

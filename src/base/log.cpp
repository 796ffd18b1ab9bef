#include "base/log.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>

namespace sapwood {
namespace {

std::atomic<LogLevel> lowest_level = LogLevel::kInfo;

}  // namespace

void set_log_level(LogLevel lowest) {
  lowest_level = lowest;
}

bool log_enabled(LogLevel level) {
  return level >= lowest_level;
}

void write_log(LogLevel level, std::string_view message) {
  constexpr std::array kLabels{"debug: ", "", "warning: ", "error: "};
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm local{};
  localtime_r(&now.tv_sec, &local);
  std::string line =
      format("[{:02}:{:02}:{:02}.{:03}] {}", local.tm_hour, local.tm_min, local.tm_sec,
             now.tv_nsec / 1'000'000, kLabels[static_cast<int>(level)]);
  for (const unsigned char byte : message) {
    if (byte < 0x20 || byte == 0x7f) {
      line += format("\\x{:02x}", byte);
    } else {
      line += static_cast<char>(byte);
    }
  }
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace sapwood

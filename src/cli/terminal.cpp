#include "cli/terminal.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/error.h"

namespace sapwood::cli {

void print(std::string_view result) {
  if (std::fwrite(result.data(), 1, result.size(), stdout) != result.size() ||
      std::fflush(stdout) != 0) {
    throw StartupError("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_aside(std::string_view remark) {
  std::fwrite(remark.data(), 1, remark.size(), stderr);
}

std::string read_all_input() {
  std::string text;
  std::array<char, 1 << 16> block;
  while (const size_t bytes = std::fread(block.data(), 1, block.size(), stdin)) {
    text.append(block.data(), bytes);
  }
  return text;
}

std::optional<std::string> read_input_line() {
  std::string line;
  for (int byte = std::getchar(); byte != '\n'; byte = std::getchar()) {
    if (byte == EOF) {
      return line.empty() ? std::nullopt : std::optional(line);
    }
    line += static_cast<char>(byte);
  }
  if (line.ends_with('\r')) {
    line.pop_back();
  }
  return line;
}

}  // namespace sapwood::cli

// The standard streams. Results go to standard output, and all else to standard error.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sapwood::cli {

// Both write at once. A result that cannot be written throws a StartupError.
void print(std::string_view result);
void print_aside(std::string_view remark);

std::string read_all_input();
std::optional<std::string> read_input_line();  // without its ending; nothing when the input ends

}  // namespace sapwood::cli

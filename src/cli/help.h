// Describes the commands and their flags, for a terminal and for docs/flags.md.
#pragma once

#include <string>

#include "cli/commands.h"

namespace sapwood::cli {

std::string program_help();
std::string command_help(const Command& command);
std::string flag_reference();  // in Markdown

}  // namespace sapwood::cli

// Reads a command line as Python's argparse does: `--flag value` or `--flag=value`, any unique
// prefix of a name, `-f` for a name of one letter, and the last of repeated flags.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "cli/flag.h"

namespace sapwood::cli {

struct ParsedArguments {
  std::vector<std::string> positionals;
  std::vector<std::string> notices;  // one for each flag that has no effect
};

// Assigns the flags' variables. Errors never repeat the value of a flag that they do not know,
// which may be a key.
Result<ParsedArguments> parse_arguments(std::span<const std::string_view> words,
                                        std::span<const FlagGroup> groups);

// The same for the entries of a YAML file. Returns the notices.
Result<std::vector<std::string>> apply_config_file(const std::string& path,
                                                   std::span<const FlagGroup> groups);

// The one of `names` that the fewest edits turn `word` into.
std::string_view nearest_name(std::string_view word, std::span<const std::string_view> names);

}  // namespace sapwood::cli

// `--config FILE`: flags from a YAML file, as SGLang reads it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace sapwood::cli {

struct ConfigEntry {
  std::string name;                  // with dashes for underscores
  std::vector<std::string> values;   // one for each item of a list; a mapping becomes JSON
  std::optional<bool> switch_value;  // if the value is a boolean
  int line = 0;
};

// Leaves out the keys whose value is null. Errors never repeat a value, which may be a key.
Result<std::vector<ConfigEntry>> read_config_file(const std::string& path);

}  // namespace sapwood::cli

#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "base/json.h"
#include "base/text_file.h"

namespace sapwood::cli {
namespace {

// Aliases can make a small file stand for a huge or endless tree.
constexpr int kMaxNodes = 1000;

bool is_plain_scalar(const YAML::Node& node) {
  return node.IsScalar() && node.Tag() == "?";
}

// The library also takes y and n, which PyYAML and YAML 1.2 do not.
std::optional<bool> as_boolean(const YAML::Node& node) {
  bool value = false;
  const bool is_boolean =
      is_plain_scalar(node) && node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, value);
  return is_boolean ? std::optional(value) : std::nullopt;
}

Json scalar_to_json(const YAML::Node& node) {
  if (const std::optional<bool> value = as_boolean(node)) {
    return *value;
  }
  const Result<Json> number = Json::parse(node.Scalar());
  return is_plain_scalar(node) && number && number->is_number() ? *number : Json(node.Scalar());
}

Json to_json(const YAML::Node& node, int& nodes_left) {
  if (--nodes_left < 0) {
    throw YAML::Exception(node.Mark(), format("a value has more than {} parts", kMaxNodes));
  }
  if (!node.IsMap() && !node.IsSequence()) {
    return node.IsNull() ? Json() : scalar_to_json(node);
  }
  Json json = node.IsMap() ? Json::object() : Json::array();
  for (const auto& item : node) {
    if (node.IsMap()) {
      json.set(item.first.Scalar(), to_json(item.second, nodes_left));
    } else {
      json.push_back(to_json(item, nodes_left));
    }
  }
  return json;
}

std::string to_word(const YAML::Node& node) {
  int nodes_left = kMaxNodes;
  return node.IsScalar() ? node.Scalar() : to_json(node, nodes_left).dump();
}

ConfigEntry to_entry(const YAML::Node& key, const YAML::Node& value) {
  ConfigEntry entry{
      .name = key.Scalar(), .switch_value = as_boolean(value), .line = key.Mark().line + 1};
  std::ranges::replace(entry.name, '_', '-');
  entry.name.erase(0, entry.name.find_first_not_of('-'));
  if (!value.IsSequence()) {
    entry.values.push_back(to_word(value));
    return entry;
  }
  for (const auto& item : value) {
    entry.values.push_back(to_word(item));
  }
  return entry;
}

}  // namespace

Result<std::vector<ConfigEntry>> read_config_file(const std::string& path) {
  try {
    const std::vector<YAML::Node> documents = YAML::LoadAll(read_text_file(path));
    std::vector<ConfigEntry> entries;
    for (const YAML::Node& document : documents) {
      if (!document.IsMap() && !document.IsNull()) {
        return invalid("{} must hold lines of the form `flag-name: value`", path);
      }
      for (const auto& item : document) {
        if (!item.second.IsNull()) {
          entries.push_back(to_entry(item.first, item.second));
        }
      }
    }
    return entries;
  } catch (const YAML::Exception& error) {
    return invalid("{}, line {}: {}", path, error.mark.line + 1, error.msg);
  } catch (const StartupError& error) {
    return invalid("{}", error.what());
  }
}

}  // namespace sapwood::cli

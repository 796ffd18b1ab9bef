#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text_file.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/quantization.h"

namespace sapwood {
namespace {

// Configs that have passed through other tools often spell 4096 as 4096.0.
bool is_int(const Json& value) {
  return value.is_number() && value.as_number() == std::trunc(value.as_number()) &&
         std::abs(value.as_number()) <= std::numeric_limits<int>::max();
}

bool is_size(const Json& value) {
  return is_int(value) && value.as_number() > 0;
}

bool is_number(const Json& value) {
  return value.is_number();
}

bool is_text(const Json& value) {
  return value.is_string();
}

Json lift_text_config(Json values) {
  const Json nested = values["text_config"];
  // Idefics3 holds a model of another family, whose names must not replace its own.
  const bool keeps_names = values["model_type"] == Json("idefics3");
  if (nested.is_object()) {
    for (const auto& [key, value] : nested.as_object()) {
      if (!value.is_null() && !(keeps_names && (key == "model_type" || key == "architectures"))) {
        values.set(key, value);
      }
    }
  }
  return values;
}

Json read_folder(const std::filesystem::path& folder) {
  const Config file(lift_text_config(read_json_file(folder / "config.json")), "config.json");
  Json values = file.json();
  const char* key = file.has("quantization_config") ? "quantization_config" : "compression_config";
  if (Json settings = gather_quantization_settings(folder, values[key]); !settings.is_null()) {
    values.set("quantization_config", std::move(settings));
  }
  return values;
}

}  // namespace

Config Config::read(const std::filesystem::path& folder, const Json& overrides) {
  const Config changes(lift_text_config(overrides), "--json-model-override-args");
  Json values = gguf::is_model_file(folder) ? gguf::read_config(folder) : read_folder(folder);
  for (const auto& [key, value] : changes.json().as_object()) {
    values.set(key, value);
  }
  return {std::move(values), "config.json"};
}

Config::Config(Json values, std::string origin)
    : values_(values.is_null() ? Json::object() : std::move(values)), origin_(std::move(origin)) {
  if (!values_.is_object()) {
    throw StartupError("{} must be an object, not {}", origin_, values_.kind());
  }
}

bool Config::has(std::string_view key) const {
  return !values_[key].is_null();
}

int Config::size(std::string_view key) const {
  return static_cast<int>(checked(key, is_size, "a positive 32-bit integer").as_number());
}

int Config::size(std::string_view key, int fallback) const {
  return has(key) ? size(key) : fallback;
}

int Config::integer(std::string_view key, int fallback) const {
  return has(key) ? static_cast<int>(checked(key, is_int, "a 32-bit integer").as_number())
                  : fallback;
}

double Config::number(std::string_view key) const {
  return checked(key, is_number, "a number").as_number();
}

double Config::number(std::string_view key, double fallback) const {
  return has(key) ? number(key) : fallback;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const auto is_flag = [](const Json& value) { return value.is_bool(); };
  return has(key) ? checked(key, is_flag, "true or false").as_bool() : fallback;
}

std::string Config::text(std::string_view key) const {
  return checked(key, is_text, "a string").as_string();
}

std::string Config::text(std::string_view key, std::string_view fallback) const {
  return has(key) ? text(key) : std::string(fallback);
}

std::vector<double> Config::numbers(std::string_view key) const {
  std::vector<double> numbers;
  for (const Json& item : checked_items(key, is_number, "a list of numbers")) {
    numbers.push_back(item.as_number());
  }
  return numbers;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const Json& item : checked_items(key, is_text, "a list of strings")) {
    texts.push_back(item.as_string());
  }
  return texts;
}

std::vector<TokenId> Config::token_ids(std::string_view key) const {
  const Json::Array items = is_int(values_[key])
                                ? Json::Array(1, values_[key])
                                : checked_items(key, is_int, "a token id or a list of them");
  std::vector<TokenId> ids;
  for (const Json& item : items) {
    if (item.as_number() >= 0) {  // some configs write -1 for none
      ids.push_back(static_cast<TokenId>(item.as_number()));
    }
  }
  return ids;
}

Config Config::section(std::string_view key) const {
  return {values_[key], format("{}: {}", origin_, key)};
}

const Json& Config::checked(std::string_view key, Test accepts, std::string_view expected) const {
  if (!has(key)) {
    throw StartupError("{}: {} is missing", origin_, key);
  }
  const Json& value = values_[key];
  if (!accepts(value)) {
    throw StartupError("{}: {} must be {}, not {:.80}", origin_, key, expected, value.dump());
  }
  return value;
}

Json::Array Config::checked_items(std::string_view key, Test accepts,
                                  std::string_view expected) const {
  if (!has(key)) {
    return {};
  }
  const auto is_list = [](const Json& value) { return value.is_array(); };
  const Json::Array& items = checked(key, is_list, expected).as_array();
  if (const auto bad = std::ranges::find_if_not(items, accepts); bad != items.end()) {
    throw StartupError("{}: {} must be {}, but holds {:.80}", origin_, key, expected, bad->dump());
  }
  return items;
}

}  // namespace sapwood

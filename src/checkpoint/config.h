// A model's config.json, read key by key.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/id.h"
#include "base/json.h"

namespace sapwood {

// A null value counts as absent. A missing or mistyped one throws a StartupError that names the
// key.
class Config {
 public:
  // Keys of `overrides` replace the file's. Those of a nested `text_config` are lifted to the top.
  // A GGUF file may take the place of the folder.
  static Config read(const std::filesystem::path& folder, const Json& overrides = {});

  Config(Json values, std::string origin);

  bool has(std::string_view key) const;
  int size(std::string_view key) const;  // a positive integer
  int size(std::string_view key, int fallback) const;
  int integer(std::string_view key, int fallback) const;
  double number(std::string_view key) const;
  double number(std::string_view key, double fallback) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key) const;
  std::string text(std::string_view key, std::string_view fallback) const;

  // Each is empty if the key is absent.
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<TokenId> token_ids(std::string_view key) const;  // one id, or a list
  Config section(std::string_view key) const;

  const Json& json() const { return values_; }

 private:
  // The value at `key`, or each item of it, once `accepts` agrees that it is what is `expected`.
  using Test = bool (*)(const Json&);
  const Json& checked(std::string_view key, Test accepts, std::string_view expected) const;
  Json::Array checked_items(std::string_view key, Test accepts, std::string_view expected) const;

  Json values_;
  std::string origin_;  // for messages: "config.json", "config.json: rope_scaling"
};

}  // namespace sapwood

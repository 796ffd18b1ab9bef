// Lists of modules in a quantization config, such as those that stay plain.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/config.h"

namespace sapwood {

// An entry is one of these, and also stands for all modules below those it matches:
//
//   a name     any run of whole components, as in "lm_head", "mlp.gate" or "model.layers.0"
//   a glob     "model.layers.*.self_attn"
//   re:REGEX   matched from the start of the module's name
class ModuleList {
 public:
  ModuleList() = default;
  // The entries under all these keys.
  ModuleList(const Config& settings, std::initializer_list<std::string_view> keys);

  void add(const std::string& entry);

  // `weight` is a module's name, with or without ".weight".
  bool contains(std::string_view weight) const;

 private:
  std::unordered_set<std::string> names_;
  std::vector<std::function<bool(const std::string&)>> patterns_;
};

// What all the usual keys of a skip list name.
ModuleList skipped_modules(const Config& settings);

}  // namespace sapwood

// What a user may choose about LoRA adapters.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sapwood {

struct AdapterSource {
  std::string name;
  std::string path;  // a folder or a hub id
  bool pinned = false;
};

struct AdapterOptions {
  bool enabled = false;
  std::vector<AdapterSource> sources;
  std::optional<int> max_rank;
  std::vector<std::string> targets;
  int max_on_device = 8;
  std::optional<int> max_on_host;

  bool any() const { return enabled || !sources.empty(); }
};

}  // namespace sapwood

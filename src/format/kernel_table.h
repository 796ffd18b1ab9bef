// The fastest kernel for each token count, as `sapwood tune` measured it for one op on one device.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace sapwood {

struct KernelTable {
  static constexpr int kVersion = 1;

  struct Row {
    int from_tokens = 1;  // until the next row's
    std::string kernel;

    bool operator==(const Row&) const = default;
  };

  // Null if the folder has none. A file that cannot be used is passed over with a warning, since
  // only speed depends on it.
  static std::optional<KernelTable> find(const std::filesystem::path& folder,
                                         const std::string& device, const std::string& key);

  // Replaces any earlier table in one step, and returns its path. Throws a StartupError.
  std::filesystem::path save(const std::filesystem::path& folder) const;

  const std::string& kernel_for(int tokens) const;

  std::string device;
  std::string key;        // Tunable::key
  std::vector<Row> rows;  // rising, from 1 token on
};

}  // namespace sapwood

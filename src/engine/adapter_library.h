// The adapters that requests can name. Safe to use from many threads. A request holds on to its
// adapter, so unloading one ends no request.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "engine/setup/adapter_options.h"
#include "exec/adapters/adapter.h"

namespace sapwood {

// Nothing if LoRA is off. What the flags leave open follows from the adapters that they name.
// Throws a StartupError.
std::optional<AdaptationOptions> choose_adaptation(const AdapterOptions& options);

class AdapterLibrary {
 public:
  // Loads the adapters of the options. Throws a StartupError.
  AdapterLibrary(const AdapterOptions& options, AdapterShape shape);

  const AdapterShape& shape() const { return shape_; }

  Status load(const AdapterSource& source);
  Status unload(std::string_view name);
  std::vector<AdapterSource> list() const;
  bool has(std::string_view name) const;

  // Reads it again if it has had to leave host memory.
  Result<std::shared_ptr<const Adapter>> find(std::string_view name);

 private:
  struct Entry {
    AdapterSource source;
    std::string identity;
    std::shared_ptr<const Adapter> adapter;  // null while it is only on disk
    int64_t last_use = 0;
  };

  Result<std::shared_ptr<const Adapter>> read(const AdapterSource& source) const;
  // These need the mutex.
  Entry* entry_of(std::string_view name);
  Status check_room(const AdapterSource& source);
  void keep(Entry& entry, std::shared_ptr<const Adapter> adapter);

  const AdapterShape shape_;
  const int max_on_device_;
  const std::optional<int> max_on_host_;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  int64_t uses_ = 0;
};

}  // namespace sapwood

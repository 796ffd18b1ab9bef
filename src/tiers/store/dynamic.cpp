// The back end that is a user's shared library, behind the C interface of plugin.h.
#include <dlfcn.h>

#include "tiers/store/medium.h"
#include "tiers/store/page_format.h"
#include "tiers/store/plugin.h"

namespace sapwood::store {
namespace {

static_assert(static_cast<int>(Outcome::kMissed) == SAPWOOD_STORE_MISSED &&
              static_cast<int>(Outcome::kDone) == SAPWOOD_STORE_DONE &&
              static_cast<int>(Outcome::kDamaged) == SAPWOOD_STORE_DAMAGED);

uint8_t* codes(std::span<Outcome> outcomes) {
  return reinterpret_cast<uint8_t*>(outcomes.data());
}

std::string plugin_key(const StoreKey& key) {
  return format_name() + '-' + name_of(key);
}

// These two own what their C arrays point to.
struct PluginKeys {
  explicit PluginKeys(std::span<const StoreKey> keys) : names(keys.size()), array(keys.size()) {
    for (size_t index = 0; index < keys.size(); ++index) {
      names[index] = plugin_key(keys[index]);
      array[index] = names[index].c_str();
    }
  }

  std::vector<std::string> names;
  std::vector<const char*> array;
};

struct PluginPages {
  explicit PluginPages(std::span<const StorePage> pages)
      : names(pages.size()), ranges(pages.size()), array(pages.size()) {
    for (size_t index = 0; index < pages.size(); ++index) {
      names[index] = plugin_key(pages[index].key);
      for (const std::span<std::byte> range : pages[index].ranges) {
        ranges[index].push_back({range.data(), range.size()});
      }
      array[index] = {names[index].c_str(), ranges[index].data(), ranges[index].size(),
                      static_cast<size_t>(pages[index].bytes())};
    }
  }

  std::vector<std::string> names;
  std::vector<std::vector<sapwood_store_range>> ranges;
  std::vector<sapwood_store_page> array;
};

// The library is never unloaded, since threads of its own may outlive `close`.
const sapwood_store_interface& load(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw StartupError("cannot load {}: {}", path, dlerror());
  }
  const auto entry = reinterpret_cast<decltype(&sapwood_store)>(dlsym(library, "sapwood_store"));
  const sapwood_store_interface* const plugin = entry != nullptr ? entry() : nullptr;
  if (plugin == nullptr) {
    throw StartupError("{} gives no interface through the symbol sapwood_store", path);
  }
  if (plugin->version != SAPWOOD_STORE_VERSION) {
    throw StartupError("{} has version {} of the interface, and this server has version {}", path,
                       plugin->version, SAPWOOD_STORE_VERSION);
  }
  if (!(plugin->open && plugin->close && plugin->find && plugin->read && plugin->write &&
        plugin->erase && plugin->clear)) {
    throw StartupError("{} leaves a function of the interface null", path);
  }
  return *plugin;
}

class DynamicMedium final : public Medium {
 public:
  DynamicMedium(const std::string& path, const Json& options)
      : plugin_(load(path)), store_(nullptr, plugin_.close) {
    std::array<char, 1024> error{};
    store_.reset(plugin_.open(options.dump().c_str(), error.data(), error.size() - 1));
    if (!store_) {
      throw StartupError("{} did not open: {}", path, error.data());
    }
  }

  void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) override {
    plugin_.find(store_.get(), PluginKeys(keys).array.data(), keys.size(), codes(outcomes));
  }

  void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    plugin_.read(store_.get(), PluginPages(pages).array.data(), pages.size(), codes(outcomes));
  }

  void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    plugin_.write(store_.get(), PluginPages(pages).array.data(), pages.size(), codes(outcomes));
  }

  void erase(std::span<const StoreKey> keys) override {
    plugin_.erase(store_.get(), PluginKeys(keys).array.data(), keys.size());
  }

  Status clear() override {
    if (const int code = plugin_.clear(store_.get()); code != 0) {
      return Error{.message = sapwood::format("the store's library failed to clear it: {}", code),
                   .kind = ErrorKind::kUnavailable};
    }
    return Ok{};
  }

 private:
  const sapwood_store_interface& plugin_;
  std::unique_ptr<void, void (*)(void*)> store_;
};

}  // namespace

std::unique_ptr<Medium> open_dynamic(Settings& settings, const SharedMemory&) {
  const std::string path = settings.required_text("library");
  const Json options = settings.object("options");
  settings.finish();
  return std::make_unique<DynamicMedium>(path, options);
}

}  // namespace sapwood::store

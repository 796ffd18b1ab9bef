#include "tiers/store/store.h"

#include <algorithm>

#include "tiers/store/medium.h"

namespace sapwood {
namespace {

struct StoreBackend {
  std::string_view name;
  std::unique_ptr<store::Medium> (*open)(store::Settings&, const SharedMemory&);
  bool shares_host_pool = false;
};

constexpr std::array kBackends{
    StoreBackend{"file", store::open_file},   StoreBackend{"hf3fs", store::open_hf3fs},
    StoreBackend{"redis", store::open_redis}, StoreBackend{"mooncake", store::open_mooncake, true},
    StoreBackend{"nixl", store::open_nixl},   StoreBackend{"dynamic", store::open_dynamic},
};

}  // namespace

std::vector<std::string> store_backends() {
  std::vector<std::string> names(kBackends.size());
  std::ranges::transform(kBackends, names.begin(), &StoreBackend::name);
  return names;
}

bool store_shares_host_pool(std::string_view backend) {
  const auto* found = std::ranges::find(kBackends, backend, &StoreBackend::name);
  return found != kBackends.end() && found->shares_host_pool;
}

Result<std::unique_ptr<store::Medium>> store::open_medium(std::string_view backend,
                                                          const Json& settings,
                                                          const SharedMemory& host_pool) {
  const auto* found = std::ranges::find(kBackends, backend, &StoreBackend::name);
  if (found == kBackends.end()) {
    return invalid("there is no storage back end named '{}'; there are {}", backend,
                   join(store_backends(), ", "));
  }
  // A store may be attached to a running server, so its failure must not end the process.
  try {
    Settings reader(settings);
    return found->open(reader, host_pool);
  } catch (const StartupError& error) {
    return invalid("the {} store: {}", backend, error.what());
  }
}

Result<std::unique_ptr<Store>> open_store(std::string_view backend, const Json& settings,
                                          const SharedMemory& host_pool) {
  Result<std::unique_ptr<store::Medium>> medium = store::open_medium(backend, settings, host_pool);
  if (!medium) {
    return medium.error();
  }
  return store::make_checked_store(*std::move(medium));
}

}  // namespace sapwood

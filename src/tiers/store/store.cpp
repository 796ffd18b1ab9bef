#include "tiers/store/store.h"

namespace sapwood {

std::vector<std::string> store_backends() {
  return {};
}

Result<std::unique_ptr<Store>> open_store(std::string_view backend, const Json&,
                                          const SharedMemory&) {
  return invalid("there is no storage back end named '{}'", backend);
}

}  // namespace sapwood

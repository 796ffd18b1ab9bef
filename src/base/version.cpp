#include "base/version.h"

namespace sapwood {

std::string_view version() {
  return SAPWOOD_VERSION;
}

}  // namespace sapwood

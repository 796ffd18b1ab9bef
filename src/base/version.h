// The release that this binary was built from.
#pragma once

#include <string_view>

namespace sapwood {

std::string_view version();

}  // namespace sapwood

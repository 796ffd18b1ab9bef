// What `sapwood tune` measured for the experts of well-known models.
#pragma once

#include <optional>
#include <string>

#include "format/kernel_table.h"

namespace sapwood::cuda {

std::optional<KernelTable> find_shipped_table(const std::string& device, const std::string& key);

}  // namespace sapwood::cuda

// The tensors of a GGUF file, whose blocks are taken apart into the fields of a weight.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/gguf/container.h"

namespace sapwood::gguf {

// One of `named_formats`, or empty if the type is plain or unknown.
std::string_view format_name(uint32_t type);

// Throws a StartupError if the tensor is missing, cut short or of an unsupported type.
WeightSource read_tensor(const std::shared_ptr<const Container>& container,
                         const std::string& name);

}  // namespace sapwood::gguf

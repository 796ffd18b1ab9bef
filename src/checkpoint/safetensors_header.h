// The table of contents of one safetensors file, which is laid out as
//   the header's length (8 bytes, little-endian) | the header (JSON) | the tensors' bytes
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "checkpoint/file.h"
#include "format/weight.h"

namespace sapwood {

struct StoredTensor {
  std::string stored_type;     // as the file spells it: "BF16", "F8_E4M3"
  std::optional<DType> dtype;  // if weights can be read from that type
  Shape shape;
  int64_t offset = 0;  // from the start of the file
  int64_t bytes = 0;
};

using StoredTensors = std::unordered_map<std::string, StoredTensor>;

// Every tensor lies inside the file, and one with a `dtype` has the bytes that its shape needs.
StoredTensors read_safetensors_header(const File& file);

}  // namespace sapwood

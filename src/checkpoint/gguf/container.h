// The table of contents of a GGUF file of version 2 or 3, which is laid out as
//   "GGUF" | version | counts | metadata | the tensors' descriptions | padding | their bytes
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "base/json.h"
#include "checkpoint/file.h"
#include "format/weight.h"

namespace sapwood::gguf {

struct TensorEntry {
  uint32_t type = 0;
  Shape shape;         // outermost first, which is the reverse of the file's order
  int64_t offset = 0;  // from the start of the file
};

struct Container {
  explicit Container(const std::filesystem::path& path);

  std::string origin() const { return file.path().string(); }
  bool has(const std::string& tensor) const { return tensors.contains(tensor); }

  File file;
  Json metadata = Json::object();
  std::map<std::string, TensorEntry> tensors;
};

}  // namespace sapwood::gguf

// Where a model's weights come from.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "format/weight.h"

namespace sapwood {

class File;

class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual bool has(const std::string& name) const = 0;

  // Throws a StartupError if the tensor is missing or has another shape. The source keeps its file
  // open, so it may outlive the checkpoint.
  virtual WeightSource weight(const std::string& name, const Shape& shape) const = 0;

  // Every file that a weight may come from. Stored cache pages are keyed by their contents.
  virtual std::vector<std::shared_ptr<const File>> files() const = 0;
};

// Opens the shards that the index names, or else model.safetensors, and checks every header.
std::unique_ptr<Checkpoint> open_safetensors(const std::filesystem::path& folder);

// Gives noise for any name and shape, at a scale that keeps activations finite, while `has` denies
// every tensor, so that optional ones are left out.
std::unique_ptr<Checkpoint> open_dummy(uint64_t seed);

}  // namespace sapwood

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

  // A vector of 32-bit or 64-bit integers. Only safetensors hold any.
  virtual std::vector<int64_t> integers(const std::string& name, int64_t count) const;

  // Experts of `shape`, [experts, outputs, inputs], whose outputs belong to `parts` parts in turn.
  // Returns each part of each expert. gpt-oss stores them transposed, unless they are quantized.
  virtual std::vector<WeightSource> transposed_experts(const std::string& name, const Shape& shape,
                                                       int parts) const;
};

// A tensor as a file holds it, in any type.
struct RawTensor {
  std::string name;
  std::string file;
  std::string type;  // as safetensors spells it: "I32", "F8_E4M3"
  Shape shape;
  int64_t bytes = 0;
  WeightSource::Reader read;
};

class SafetensorsFiles : public Checkpoint {
 public:
  // Throws a StartupError if the tensor is missing.
  virtual RawTensor raw(const std::string& name) const = 0;
};

// Opens the shards that the index names, or else model.safetensors, and checks every header.
// `open_checkpoint` in quantization.h also understands quantized weights, and GGUF.
std::unique_ptr<SafetensorsFiles> open_safetensors(const std::filesystem::path& folder);

// Gives noise for any name and shape, at a scale that keeps activations finite, while `has` denies
// every tensor, so that optional ones are left out.
std::unique_ptr<Checkpoint> open_dummy(uint64_t seed);

}  // namespace sapwood

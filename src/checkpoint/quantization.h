// Which scheme a model's weights are in, and checkpoints that follow it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/json.h"
#include "checkpoint/checkpoint.h"

namespace sapwood {

class Scheme;

// What the files beside config.json say of quantization, merged into `settings`, which is its
// `quantization_config` or null.
Json gather_quantization_settings(const std::filesystem::path& folder, Json settings);

class Quantization {
 public:
  // `settings` is the config's `quantization_config` and `choice` is --quantization; either may be
  // empty. Throws a StartupError for a scheme that cannot be served.
  Quantization(const Json& settings, std::string_view choice, bool dummy_weights);

  // `model` is a folder of safetensors, or a GGUF file.
  std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& model) const;

  // Noise in the formats that the real weights would have.
  std::unique_ptr<Checkpoint> open_dummy(uint64_t seed) const;

 private:
  std::shared_ptr<const Scheme> scheme_;  // null: nothing is quantized
  bool quantizes_plain_weights_ = false;
};

}  // namespace sapwood

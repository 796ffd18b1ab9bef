// Finds the family that a config describes.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "layers/draft_model.h"
#include "layers/model.h"

namespace sapwood {

struct VisionSettings;

// What is known of a model before there is a back end.
struct ModelDescription {
  std::string model_type;
  std::vector<std::string> architectures;
  int vocabulary = 0;
  int context_tokens = 0;  // what it was trained for, or what its RoPE scaling extends that to
  int extended_context_tokens = 0;  // if more, how far --context-length may go beyond that
  ModelFactory build;               // does not refer to the config
  Json quantization;                // its `quantization_config`, or null
  DraftFactory predictor{};         // as in Blueprint
  std::shared_ptr<const VisionSettings> vision{};  // null if it sees no images
};

// Throws a StartupError that lists the supported families if the config names none of them.
ModelDescription describe_model(const Config& config);

}  // namespace sapwood

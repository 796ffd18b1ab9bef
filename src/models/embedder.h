// A model that turns a text into one vector: an embedding, or the logits of some classes.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "layers/encoder.h"
#include "models/registry.h"

namespace sapwood {

enum class Squash : uint8_t { kNone, kTanh, kSigmoid };

// A product with the pooled vector, or with what the layer before has made of it.
struct HeadLayer {
  std::string module;  // its name in the checkpoint
  int outputs = 0;
  bool bias = false;
  Squash squash = Squash::kNone;
  std::filesystem::path folder{};  // if it has a checkpoint of its own
};

struct Embedder {
  ModelDescription model{};
  // Empty for a decoder that is pooled at its last token. That is served as a language model is,
  // with chunked prefill and the prefix cache.
  EncoderFactory encoder{};
  std::vector<Pooling> poolings;  // their results lie side by side
  int width = 0;                  // of a hidden state
  std::vector<HeadLayer> head{};
  bool normalizes = false;  // to a length of 1, last of all
  bool lowercases = false;  // texts, before the tokenizer sees them

  std::vector<std::string> labels{};  // empty unless it classifies
  Squash relevance = Squash::kNone;   // what a reranker's logit passes through
};

// Null for a language model, unless `is_asked`. Reads the sentence-transformers files of the
// folder, and throws a StartupError for what it cannot follow.
std::shared_ptr<const Embedder> describe_embedder(const Config& config,
                                                  const std::filesystem::path& folder,
                                                  bool is_asked);

std::vector<std::string> read_labels(const Config& config);

}  // namespace sapwood

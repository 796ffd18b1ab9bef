// Reads the files in which sentence-transformers says what follows a model.
#pragma once

#include <filesystem>

#include "models/embedder.h"

namespace sapwood {

// Sets the poolings, the head and the norm. With no modules.json, the model's own pooling stays and
// the vector is normalized, as in SGLang.
void read_sentence_modules(const std::filesystem::path& folder, Embedder& embedder);

// The activation that a cross-encoder names for its score. With none, the score is the logit.
Squash read_relevance(const Config& config, const std::filesystem::path& folder);

}  // namespace sapwood

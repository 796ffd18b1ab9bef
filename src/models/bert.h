// BERT, and RoBERTa with its multilingual kin.
#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "models/embedder.h"

namespace sapwood {

// The model with its own head, if it has one. Nothing if the config is of another family.
std::optional<Embedder> describe_bert(const Config& config, bool classifies);

}  // namespace sapwood

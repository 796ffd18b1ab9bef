#include "models/embedder.h"

#include <algorithm>

#include "base/error.h"
#include "models/bert.h"
#include "models/sentence_modules.h"

namespace sapwood {
namespace {

constexpr int kMaxLabels = 1 << 20;

// What an architecture puts on top of its family's trunk.
enum class Top : uint8_t { kNone, kLanguage, kClasses, kOther };

Top top_of(const std::vector<std::string>& architectures) {
  const std::string name = architectures.empty() ? "ForCausalLM" : architectures.front();
  if (name.ends_with("ForSequenceClassification")) {
    return Top::kClasses;
  }
  if (name.ends_with("LM") || name.ends_with("LMHeadModel") || name.ends_with("ForPreTraining") ||
      name.ends_with("ForConditionalGeneration")) {
    return Top::kLanguage;
  }
  return name.ends_with("Model") && !name.ends_with("RewardModel") ? Top::kNone : Top::kOther;
}

// The language model's head is of no use here. Tied, it needs neither a tensor nor memory.
Embedder describe_decoder(const Config& config, Top top) {
  Json values = config.json();
  values.set("tie_word_embeddings", true);
  if (top != Top::kLanguage) {
    const std::string name = config.texts("architectures").front();
    const size_t end = name.rfind(top == Top::kNone ? "Model" : "ForSequenceClassification");
    values.set("architectures", Json::array({name.substr(0, end) + "ForCausalLM", name}));
  }
  Embedder embedder{.model = describe_model(Config(std::move(values), "config.json")),
                    .poolings = {Pooling::kLast},
                    .width = config.size("hidden_size")};
  if (top == Top::kClasses) {
    embedder.labels = read_labels(config);
    embedder.head = {{"score", static_cast<int>(embedder.labels.size())}};
  }
  return embedder;
}

}  // namespace

std::shared_ptr<const Embedder> describe_embedder(const Config& config,
                                                  const std::filesystem::path& folder,
                                                  bool is_asked) {
  const std::vector<std::string> architectures = config.texts("architectures");
  const Top top = top_of(architectures);
  std::optional<Embedder> embedder = describe_bert(config, top == Top::kClasses);
  if (!embedder && !is_asked && (top == Top::kLanguage || top == Top::kOther)) {
    return nullptr;
  }
  if (top == Top::kOther) {
    throw StartupError("config.json: {} has a head that is not supported", architectures.front());
  }
  if (!embedder) {
    embedder = describe_decoder(config, top);
  }
  embedder->model.architectures = architectures;
  if (top == Top::kClasses) {
    embedder->relevance = read_relevance(config, folder);
  } else {
    read_sentence_modules(folder, *embedder);
  }
  if (!embedder->encoder && embedder->poolings != std::vector{Pooling::kLast}) {
    embedder->encoder = as_encoder(embedder->model.build);
  }
  return std::make_shared<const Embedder>(*std::move(embedder));
}

// As in transformers, there are two unless the config says otherwise.
std::vector<std::string> read_labels(const Config& config) {
  const Json& names = config.json()["id2label"];
  const int count =
      names.is_object() ? static_cast<int>(names.as_object().size()) : config.size("num_labels", 2);
  if (count == 0 || count > kMaxLabels) {
    throw StartupError("config.json: a classifier needs 1 to {} labels, not {}", kMaxLabels, count);
  }
  std::vector<std::string> labels(count);
  for (int index = 0; index < count; ++index) {
    const Json& name = names[std::to_string(index)];
    labels[index] = name.is_string() ? name.as_string() : format("LABEL_{}", index);
  }
  return labels;
}

}  // namespace sapwood

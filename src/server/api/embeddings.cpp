// The routes that give a vector for each input: /v1/embeddings, /encode and /v1/classify.
#include <algorithm>
#include <ctime>

#include "base/base64.h"
#include "server/api/images.h"
#include "server/api/prompts.h"
#include "server/api/reading.h"
#include "server/api/settings.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

Error not_an_embedder() {
  return invalid("this server generates text; start it with --is-embedding to get vectors");
}

// An input may also be {"text": ...}, SGLang's form for one that can have media.
std::vector<Prompt> read_inputs(Call& call, std::string_view name) {
  std::vector<ImageSources> images = take_input_images(call, name);
  std::vector<Prompt> prompts;
  for (const Json& item : list_inputs(call, name)) {
    if (!item["video"].is_null()) {
      call.fields.fail(name, "has a video, which this model cannot read");
    }
    prompts.push_back(read_input(call, name, item.is_object() ? item["text"] : item));
  }
  add_images(call, std::move(images), prompts);
  return prompts;
}

int read_dimensions(Call& call, const Readout& readout) {
  return call.fields.integer("dimensions", 1, readout.outputs()).value_or(readout.outputs());
}

}  // namespace

Result<HttpResponse> routes::embeddings(Call& call) {
  const std::shared_ptr<const Readout> readout = call.model().readout;
  if (!readout) {
    return not_an_embedder();
  }
  const bool is_base64 =
      call.fields.optional_one_of("encoding_format", {"float", "base64"}) == "base64";
  const auto write = [=, dimensions = read_dimensions(call, *readout),
                      model = call.service.model_name](JsonWriter& json, auto choices,
                                                       auto chunks) {
    json.begin_object().field("object", "list").key("data").begin_list();
    for (const Choice& choice : choices) {
      const std::vector<float> vector = (*readout)(chunks[choice.index].states.front(), dimensions);
      json.begin_object().field("object", "embedding").field("index", choice.index);
      if (is_base64) {
        const std::string_view bytes(reinterpret_cast<const char*>(vector.data()),
                                     vector.size() * sizeof(float));
        json.key("embedding").raw('"' + encode_base64(bytes) + '"');
      } else {
        json.field("embedding", std::span(vector));
      }
      json.end_object();
    }
    write_reading_usage(json.end_list(), model, choices);
    json.end_object();
  };
  return start_reading(call, read_inputs(call, "input"), write);
}

// For a classifier, the "embedding" is its logits.
Result<HttpResponse> routes::encode(Call& call) {
  const std::shared_ptr<const Readout> readout = call.model().readout;
  if (!readout) {
    return not_an_embedder();
  }
  if (call.fields.has("text") && call.fields.has("input_ids")) {
    call.fields.fail("input_ids", "cannot go with text");
  }
  call.fields.refuse({"is_cross_encoder_request"});
  const std::string_view name = call.fields.has("input_ids") ? "input_ids" : "text";
  const auto write = [=, dimensions = read_dimensions(call, *readout),
                      is_list = is_batch(call.body[name])](JsonWriter& json, auto choices,
                                                           auto chunks) {
    if (is_list) {
      json.begin_list();
    }
    for (const Choice& choice : choices) {
      const std::vector<float> vector = (*readout)(chunks[choice.index].states.front(), dimensions);
      json.begin_object().field("embedding", std::span(vector)).key("meta_info").begin_object();
      json.field("id", choice.name).field("prompt_tokens", choice.request().prompt.size());
      json.field("cached_tokens", choice.cached_tokens).end_object().end_object();
    }
    if (is_list) {
      json.end_list();
    }
  };
  return start_reading(call, read_inputs(call, name), write);
}

Result<HttpResponse> routes::classify(Call& call) {
  const std::shared_ptr<const Readout> readout = call.model().readout;
  if (!readout || readout->labels().empty()) {
    return invalid("this model has no classes; /v1/classify needs a ForSequenceClassification one");
  }
  const auto write = [=, model = call.service.model_name](JsonWriter& json, auto choices,
                                                          auto chunks) {
    json.begin_object().field("id", random_id("classify-")).field("object", "list");
    json.field("created", std::time(nullptr)).key("data").begin_list();
    for (const Choice& choice : choices) {
      std::vector<float> shares =
          (*readout)(chunks[choice.index].states.front(), readout->outputs());
      const std::string& label =
          readout->labels()[std::ranges::max_element(shares) - shares.begin()];
      apply_softmax(shares);
      json.begin_object().field("index", choice.index).field("label", label);
      json.field("probs", std::span<const float>(shares)).field("num_classes", shares.size());
      json.end_object();
    }
    write_reading_usage(json.end_list(), model, choices);
    json.end_object();
  };
  return start_reading(call, read_inputs(call, "input"), write);
}

}  // namespace sapwood

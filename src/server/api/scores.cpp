// The routes that judge each of several texts against one query: /v1/rerank and /v1/score.
#include <algorithm>
#include <cmath>
#include <utility>

#include "server/api/prompts.h"
#include "server/api/reading.h"

namespace sapwood {
namespace {

// What all texts share is copied for each, and may be tokenized with it.
void check_size(Call& call, size_t texts) {
  constexpr size_t kMaxCopiedSize = 2 * kMaxJobPromptTokens;
  size_t size = 0;
  for (const Json* part : {&call.body["query"], &call.body["instruct"]}) {
    size += part->is_string() ? part->as_string().size() : 0;
    size += part->is_array() ? part->as_array().size() : 0;
  }
  if (size * texts > kMaxCopiedSize) {
    call.fields.fail("query",
                     sapwood::format("times the number of texts may be at most {} bytes or ids",
                                     kMaxCopiedSize));
  }
}

void watch(Prompt& prompt, const std::vector<TokenId>& tokens) {
  prompt.generation.request.logprobs = {.output = true, .watched = tokens};
}

// A language model reranks if its template puts a query and a document as a question of yes or no.
Prompt ask_whether_relevant(Call& call, const Json& query, const Json& document) {
  const auto message = [](const Json& text) {
    return Json::object({{"role", "user"}, {"content", text}});
  };
  Json chat = Json::object({{"messages", Json::array({message(query), message(document)})}});
  if (const auto instruction = call.fields.text("instruct", Fields::kAnySize);
      instruction && !instruction->empty()) {
    chat.set("chat_template_kwargs", Json::object({{"instruct", *instruction}}));
  }
  const Result<std::string> text = call.service.engine.chat_template()->render(chat);
  if (!text) {
    call.fields.fail(text.error());
    return {};
  }
  const auto encode = [&](std::string_view words) {
    return call.tokenizer()->encode(words, /*add_special_tokens=*/false);
  };
  Prompt prompt;
  prompt.generation.request.prompt = encode(*text);
  watch(prompt, {encode("yes").front(), encode("no").front()});
  return prompt;
}

bool asks_yes_or_no(const Call& call) {
  const ChatTemplate* chat_template = call.service.engine.chat_template();
  if (call.model().readout || chat_template == nullptr) {
    return false;
  }
  const Json message = Json::object({{"role", "user"}, {"content", "text"}});
  const Result<std::string> text =
      chat_template->render(Json::object({{"messages", Json::array({message, message})}}));
  const auto is_one_token = [&](std::string_view word) {
    return call.tokenizer()->encode(word, /*add_special_tokens=*/false).size() == 1;
  };
  return text && text->find(R"("yes" or "no")") != std::string::npos && is_one_token("yes") &&
         is_one_token("no");
}

std::vector<Prompt> read_pairs(Call& call, std::span<const Json> documents) {
  const Json& query = call.fields.get("query");
  const std::vector<TokenId> query_tokens = encode_bare(call, "query", query);
  check_size(call, documents.size());
  std::vector<Prompt> prompts;
  for (const Json& document : documents) {
    const std::vector<TokenId> tokens = encode_bare(call, "documents", document);
    if (!call.fields.failed()) {
      prompts.push_back(call.model().readout ? frame_input(call, "documents", query_tokens, &tokens)
                                             : ask_whether_relevant(call, query, document));
    }
  }
  return prompts;
}

struct RankingWriter {
  void operator()(JsonWriter& json, std::span<const Choice> choices,
                  std::span<const Chunk> chunks) const {
    std::vector<std::pair<float, int>> ranking;  // negated scores, and indexes
    for (const Choice& choice : choices) {
      const float score = score_of(chunks[choice.index]);
      ranking.emplace_back(std::isnan(score) ? INFINITY : -score, choice.index);
    }
    std::ranges::sort(ranking);
    ranking.resize(std::min(ranking.size(), limit));
    json.begin_list();
    for (const auto& [negated_score, index] : ranking) {
      json.begin_object().key("score");
      std::isfinite(negated_score) ? json.value(-negated_score) : json.value(nullptr);
      if (!documents.empty()) {
        json.field("document", documents[index].as_string());
      }
      json.field("index", index).key("meta_info").begin_object().field("id", choices[index].name);
      json.field("prompt_tokens", choices[index].request().prompt.size()).end_object().end_object();
    }
    json.end_list();
  }

  float score_of(const Chunk& chunk) const {
    if (readout) {
      return readout->relevance(chunk.states.front());
    }
    const std::vector<float>& yes_and_no = chunk.output_scores.front().watched;
    return 1 / (1 + std::exp(yes_and_no[1] - yes_and_no[0]));
  }

  std::shared_ptr<const Readout> readout;  // null for a language model
  Json::Array documents;                   // empty if they are not wanted
  size_t limit;
};

// Texts are joined before they are tokenized, and ids as they are.
Json joined(Call& call, const Json& first, const Json& second) {
  if (first.is_string() && second.is_string()) {
    return first.as_string() + second.as_string();
  }
  if (!first.is_array() || !second.is_array()) {
    call.fields.fail("items", "and query must be all texts or all token ids");
    return {};
  }
  Json::Array ids = first.as_array();
  ids.insert(ids.end(), second.as_array().begin(), second.as_array().end());
  return ids;
}

std::vector<Prompt> read_items(Call& call, const std::vector<TokenId>& labels) {
  const Json& query = call.fields.get("query");
  if (query.is_null()) {
    call.fields.fail("query", "is required");
  }
  const bool is_item_first = call.fields.flag("item_first").value_or(false);
  const std::span<const Json> items = list_inputs(call, "items");
  check_size(call, items.size());
  std::vector<Prompt> prompts;
  for (size_t index = 0; index < items.size() && !call.fields.failed(); ++index) {
    const Json& item = items[index];
    prompts.push_back(read_input(
        call, "items", is_item_first ? joined(call, item, query) : joined(call, query, item)));
    if (!labels.empty()) {
      watch(prompts.back(), labels);
    }
  }
  return prompts;
}

}  // namespace

Result<HttpResponse> routes::rerank(Call& call) {
  const std::shared_ptr<const Readout> readout = call.model().readout;
  if (readout ? readout->labels().size() != 1 : !asks_yes_or_no(call)) {
    return invalid(
        "this model is no reranker: that is a classifier with one label, or a language model whose "
        "chat template asks for \"yes\" or \"no\"");
  }
  if (readout) {
    call.fields.refuse({"instruct"});
  }
  const std::span<const Json> documents = list_inputs(call, "documents");
  RankingWriter write{
      readout, {}, static_cast<size_t>(call.fields.integer("top_n", 1).value_or(kMaxChoices))};
  if (call.fields.flag("return_documents").value_or(true)) {
    write.documents.assign(documents.begin(), documents.end());
  }
  return start_reading(call, read_pairs(call, documents), std::move(write));
}

// A language model gives the probabilities of the label tokens, and a classifier its logits.
Result<HttpResponse> routes::score(Call& call) {
  Fields& fields = call.fields;
  const std::shared_ptr<const Readout> readout = call.model().readout;
  if (readout && readout->labels().empty()) {
    return invalid("/v1/score needs a language model or a classifier, and this model embeds");
  }
  std::vector<TokenId> labels;
  if (!readout) {
    const Json& ids = fields.get("label_token_ids");
    labels =
        ids.is_null() ? labels : fields.tokens("label_token_ids", ids, call.model().vocabulary);
    if (labels.empty() || labels.size() > LogprobsWanted::kMaxWatched) {
      fields.fail("label_token_ids",
                  sapwood::format("must list 1 to {} ids", LogprobsWanted::kMaxWatched));
    }
  }
  const bool normalizes = fields.flag("apply_softmax").value_or(false);
  const double temperature = fields.number("temperature", 1e-6, 1e6).value_or(1);
  if (temperature != 1 && !normalizes) {
    fields.fail("temperature", "needs apply_softmax");
  }
  const auto write = [=, model = call.service.model_name](JsonWriter& json, auto choices,
                                                          auto chunks) {
    json.begin_object().field("object", "scoring").key("scores").begin_list();
    for (const Chunk& chunk : chunks) {
      std::vector<float> scores = readout ? (*readout)(chunk.states.front(), readout->outputs())
                                          : chunk.output_scores.front().watched;
      if (normalizes) {
        apply_softmax(scores, temperature);
      } else if (!readout) {
        std::ranges::transform(scores, scores.begin(), [](float each) { return std::exp(each); });
      }
      json.value(std::span<const float>(scores));
    }
    write_reading_usage(json.end_list(), model, choices);
    json.end_object();
  };
  return start_reading(call, read_items(call, labels), write);
}

}  // namespace sapwood

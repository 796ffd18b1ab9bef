// /v1/completions
#include <algorithm>

#include "server/api/openai.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"

namespace sapwood {
namespace {

constexpr int kDefaultMaxTokens = 16;

int64_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// The items of the four parallel lists of `logprobs`.
struct LogprobColumns {
  std::string tokens;
  std::string token_logprobs;
  std::string top_logprobs;
  std::string text_offset;
};

class CompletionWriter final : public OpenAiWriter {
 public:
  CompletionWriter(Call& call, const Job& job, bool echoes)
      : OpenAiWriter(call, job, "text_completion"), echoes_(echoes) {}

 private:
  void write_content(JsonWriter& json, const Choice& choice, const Chunk& chunk) override {
    const bool echoes_now = echoes_ && choice.is_first_chunk();
    const std::string echo = echoes_now ? prompt_text(*choice.prompt) : "";
    json.field("text", echo + chunk.text);
    if (!choice.request().logprobs.output) {
      json.field("logprobs", nullptr);
      return;
    }

    offsets_.resize(std::max<size_t>(offsets_.size(), choice.index + 1));
    int64_t& offset = offsets_[choice.index];
    LogprobColumns columns;
    if (echoes_now) {
      add_prompt(columns, choice.request().prompt, chunk.prompt_scores, echo);
      offset = count_characters(echo);
    }
    for (const TokenScore& score : chunk.output_scores) {
      add_token(columns, score.token, &score, offset);
      const bool is_hidden =
          choice.prompt->generation.skip_special_tokens && is_special(score.token);
      offset += is_hidden ? 0 : count_characters(token_bytes(score.token));
    }
    json.key("logprobs").begin_object();
    json.key("tokens").raw_list(columns.tokens);
    json.key("token_logprobs").raw_list(columns.token_logprobs);
    json.key("top_logprobs").raw_list(columns.top_logprobs);
    json.key("text_offset").raw_list(columns.text_offset);
    json.end_object();
  }

  std::string prompt_text(const Prompt& prompt) const {
    if (prompt.text || tokenizer() == nullptr) {
      return prompt.text.value_or("");
    }
    const Generation& generation = prompt.generation;
    return tokenizer()->decode(generation.request.prompt, generation.skip_special_tokens);
  }

  bool is_special(TokenId token) const {
    return tokenizer() != nullptr && tokenizer()->is_special(token);
  }

  // Follows the tokens through `text`, which lacks what the tokenizer has added: special tokens and
  // a leading space. The first token has no score, and after an early abort none has.
  void add_prompt(LogprobColumns& columns, std::span<const TokenId> prompt,
                  std::span<const TokenScore> scores, std::string_view text) const {
    int64_t offset = 0;
    for (size_t position = 0; position < prompt.size(); ++position) {
      const TokenId token = prompt[position];
      const bool is_scored = position > 0 && position <= scores.size();
      add_token(columns, token, is_scored ? &scores[position - 1] : nullptr, offset);

      std::string_view bytes = token_bytes(token);
      if (is_special(token) && !text.starts_with(bytes)) {
        continue;
      }
      bytes.remove_prefix(bytes.starts_with(' ') && !text.starts_with(bytes) ? 1 : 0);
      const std::string_view covered = text.substr(0, bytes.size());
      offset += count_characters(covered);
      text.remove_prefix(covered.size());
    }
  }

  void add_token(LogprobColumns& columns, TokenId token, const TokenScore* score,
                 int64_t offset) const {
    JsonWriter(columns.tokens).value(token_label(token));
    JsonWriter(columns.text_offset).value(offset);
    if (score == nullptr) {
      JsonWriter(columns.token_logprobs).value(nullptr);
      JsonWriter(columns.top_logprobs).value(nullptr);
      return;
    }
    JsonWriter(columns.token_logprobs).value(finite_logprob(score->logprob));

    // As at OpenAI, the token itself is always among them. Two ids can share a label.
    JsonWriter top(columns.top_logprobs);
    std::vector<std::string> labels;
    const auto add_candidate = [&](Candidate candidate) {
      std::string label = token_label(candidate.token);
      if (std::ranges::find(labels, label) == labels.end()) {
        top.text_key(label).value(finite_logprob(candidate.logprob));
        labels.push_back(std::move(label));
      }
    };
    top.begin_object();
    std::ranges::for_each(score->top, add_candidate);
    add_candidate({token, score->logprob});
    top.end_object();
  }

  bool echoes_;
  std::vector<int64_t> offsets_;  // for each choice, the characters that its tokens have covered
};

}  // namespace

Result<HttpResponse> routes::completions(Call& call) {
  Fields& fields = call.fields;
  fields.refuse({"suffix"});
  const bool echoes = fields.flag("echo").value_or(false);
  Generation settings;
  Request& request = settings.request;
  request.max_new_tokens = read_token_limit(fields, "max_tokens").value_or(kDefaultMaxTokens);
  if (const auto top_count = fields.integer("logprobs", 0, LogprobsWanted::kMaxTop)) {
    request.logprobs = {
        .output = true, .top_count = static_cast<int>(*top_count), .prompt_start = echoes ? 0 : -1};
  }
  Job job = read_openai_job(call, "cmpl-", std::move(settings), read_prompts(call, "prompt"));
  auto writer = std::make_unique<CompletionWriter>(call, job, echoes);
  return call.start(std::move(job), std::move(writer));
}

}  // namespace sapwood

// /v1/chat/completions
#include "server/api/openai.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"

namespace sapwood {
namespace {

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(Call& call, const Job& job)
      : OpenAiWriter(call, job, job.streamed ? "chat.completion.chunk" : "chat.completion"),
        message_key_(job.streamed ? "delta" : "message") {}

 private:
  void write_content(JsonWriter& json, const Choice& choice, const Chunk& chunk) override {
    json.key(message_key_).begin_object();
    if (choice.is_first_chunk()) {
      json.field("role", "assistant");
    }
    json.field("content", chunk.text).end_object();
    if (choice.request().logprobs.output) {
      write_logprobs(json.key("logprobs"), chunk.output_scores);
    } else {
      json.field("logprobs", nullptr);
    }
  }

  void write_logprobs(JsonWriter& json, std::span<const TokenScore> scores) const {
    json.begin_object().key("content").begin_list();
    for (const TokenScore& score : scores) {
      write_token(json.begin_object(), score.token, score.logprob);
      json.key("top_logprobs").begin_list();
      for (const Candidate& candidate : score.top) {
        write_token(json.begin_object(), candidate.token, candidate.logprob);
        json.end_object();
      }
      json.end_list().end_object();
    }
    json.end_list().end_object();
  }

  void write_token(JsonWriter& json, TokenId token, float logprob) const {
    json.field("token", token_label(token)).field("logprob", finite_logprob(logprob));
    json.key("bytes").begin_list();
    for (const char byte : token_bytes(token)) {
      json.value(static_cast<unsigned char>(byte));
    }
    json.end_list();
  }

  std::string_view message_key_;
};

void refuse_unsupported(Fields& fields) {
  fields.refuse({"functions", "function_call", "audio", "web_search_options", "return_meta_info"});
  const Json& choice = fields.get("tool_choice");
  if (!choice.is_null() && choice != Json("auto") && choice != Json("none")) {
    fields.fail("tool_choice", R"(is not supported, other than as "auto" or "none")");
  }
  if (fields.has("modalities") && fields.get("modalities") != Json::array({"text"})) {
    fields.fail("modalities", R"(is not supported, other than as ["text"])");
  }
}

Generation read_chat_settings(Call& call) {
  Fields& fields = call.fields;
  Generation settings;
  Request& request = settings.request;
  if (call.service.options.sampling_defaults == SamplingDefaults::kModel) {
    request.sampling = call.model().default_sampling;
  }
  const int older_limit = read_token_limit(fields, "max_tokens").value_or(kUnlimitedTokens);
  request.max_new_tokens = read_token_limit(fields, "max_completion_tokens").value_or(older_limit);
  request.logprobs.output = fields.flag("logprobs").value_or(false);
  request.logprobs.top_count =
      fields.integer("top_logprobs", 0, LogprobsWanted::kMaxTop).value_or(0);
  if (request.logprobs.top_count > 0 && !request.logprobs.output) {
    fields.fail("top_logprobs", "needs logprobs to be true");
  }
  settings.continues_prompt = fields.flag("continue_final_message").value_or(false);
  return settings;
}

}  // namespace

Result<HttpResponse> routes::chat_completions(Call& call) {
  refuse_unsupported(call.fields);
  Generation settings = read_chat_settings(call);
  std::vector<Prompt> prompts;
  prompts.push_back(read_chat_prompt(call));
  Job job = read_openai_job(call, "chatcmpl-", std::move(settings), std::move(prompts));
  auto writer = std::make_unique<ChatWriter>(call, job);
  return call.start(std::move(job), std::move(writer));
}

}  // namespace sapwood

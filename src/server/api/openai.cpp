#include "server/api/openai.h"

#include <ctime>

#include "base/utf8.h"
#include "server/api/adapters.h"
#include "server/api/finish.h"
#include "server/api/settings.h"

namespace sapwood {
namespace {

constexpr int kMaxSamples = 128;

}  // namespace

Job read_openai_job(Call& call, std::string_view id_prefix, Generation settings,
                    std::vector<Prompt> prompts) {
  Fields& fields = call.fields;
  read_adapter(call, fields, settings, fields.text("model", kMaxNameBytes).value_or(""));
  refuse_extensions(fields);
  read_settings(call, fields, "seed", settings);
  read_response_format(fields, settings.constraint);
  read_request_fields(fields, settings.request);
  read_replica(call, fields, settings);
  settings.last_state_only = true;
  check_copies(fields, settings, prompts.size());
  const int samples = fields.integer("n", 1, kMaxSamples).value_or(1);
  if (fields.integer("best_of", 1).value_or(1) > samples) {
    fields.fail("best_of", "is not supported, other than up to n");
  }

  Job job{.id = read_job_id(fields, id_prefix), .streamed = fields.flag("stream").value_or(false)};
  if (fields.failed()) {
    return job;
  }
  for (Prompt& prompt : prompts) {
    std::vector<TokenId> tokens = std::move(prompt.generation.request.prompt);
    settings.pictures = std::move(prompt.generation.pictures);
    prompt.generation = settings;
    prompt.generation.request.prompt = std::move(tokens);
    prompt.samples = samples;
  }
  job.prompts = std::move(prompts);
  return job;
}

OpenAiWriter::OpenAiWriter(Call& call, const Job& job, std::string_view object)
    : tokenizer_(call.tokenizer()) {
  Fields stream_options = call.fields.child("stream_options");
  ends_with_usage_ = stream_options.flag("include_usage").value_or(false);
  has_usage_in_chunks_ = stream_options.flag("continuous_usage_stats").value_or(false);
  has_token_ids_ = call.fields.flag("return_token_ids").value_or(tokenizer_ == nullptr);

  JsonWriter json(opening_);
  json.begin_object().field("id", job.id).field("object", object);
  json.field("created", std::time(nullptr)).field("model", call.service.model_name);
  json.key("choices").begin_list();
}

void OpenAiWriter::write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) {
  write_event(out, [&](JsonWriter& json) {
    write_choice(json.raw(opening_), choice, chunk);
    json.end_list();
    if (has_usage_in_chunks_) {
      write_usage(json, {&choice, 1});
    }
    json.end_object();
  });
}

void OpenAiWriter::write_end(std::string& out, std::span<const Choice> choices) {
  if (ends_with_usage_) {
    write_event(out, [&](JsonWriter& json) {
      write_usage(json.raw(opening_).end_list(), choices);
      json.end_object();
    });
  }
  out += kDoneEvent;
}

void OpenAiWriter::write_whole(std::string& out, std::span<const Choice> choices,
                               std::span<const Chunk> chunks) {
  JsonWriter json(out);
  json.raw(opening_);
  for (const Choice& choice : choices) {
    write_choice(json, choice, chunks[choice.index]);
  }
  write_usage(json.end_list(), choices);
  json.end_object();
}

void OpenAiWriter::write_choice(JsonWriter& json, const Choice& choice, const Chunk& chunk) {
  json.begin_object().field("index", choice.index);
  write_content(json, choice, chunk);
  if (has_token_ids_) {
    if (choice.is_first_chunk()) {
      json.field("prompt_token_ids", choice.request().prompt);
    }
    json.field("token_ids", chunk.tokens);
  }
  if (!chunk.states.empty()) {
    json.field("hidden_states", chunk.states.back());
  }
  if (chunk.finish) {
    json.field("finish_reason", finish_reason(choice, *chunk.finish));
    write_matched_stop(json.key("matched_stop"), *chunk.finish);
    json.field("num_retractions", choice.retractions);
  } else {
    json.field("finish_reason", nullptr);
  }
  json.end_object();
}

// A prompt counts once, however many samples it has.
void OpenAiWriter::write_usage(JsonWriter& json, std::span<const Choice> choices) const {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t thinking_tokens = 0;
  const Prompt* counted = nullptr;
  for (const Choice& choice : choices) {
    if (std::exchange(counted, choice.prompt) != choice.prompt) {
      prompt_tokens += std::ssize(choice.request().prompt);
      cached_tokens += choice.cached_tokens;
    }
    completion_tokens += choice.completion_tokens;
    thinking_tokens += reasoning_tokens(choice);
  }
  json.key("usage").begin_object();
  json.field("prompt_tokens", prompt_tokens).field("completion_tokens", completion_tokens);
  json.field("total_tokens", prompt_tokens + completion_tokens);
  json.key("prompt_tokens_details").begin_object().field("cached_tokens", cached_tokens);
  json.end_object().field("reasoning_tokens", thinking_tokens);
  json.key("completion_tokens_details").begin_object().field("reasoning_tokens", thinking_tokens);
  json.end_object().end_object();
}

std::string_view OpenAiWriter::finish_reason(const Choice& /*choice*/, const Finish& finish) const {
  return finish_reason_name(finish.reason);
}

std::string_view OpenAiWriter::token_bytes(TokenId token) const {
  return tokenizer_ != nullptr ? tokenizer_->token_bytes(token) : std::string_view();
}

std::string OpenAiWriter::token_label(TokenId token) const {
  if (tokenizer_ == nullptr) {
    return format("token_id:{}", token);
  }
  const std::string_view bytes = token_bytes(token);
  if (is_valid_utf8(bytes)) {
    return std::string(bytes);
  }
  std::string label = "bytes:";
  for (const char byte : bytes) {
    label += format("\\x{:02x}", static_cast<unsigned char>(byte));
  }
  return label;
}

}  // namespace sapwood

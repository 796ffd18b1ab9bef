// /generate, SGLang's own API.
#include <algorithm>
#include <chrono>

#include "server/api/adapters.h"
#include "server/api/finish.h"
#include "server/api/images.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

constexpr int kDefaultMaxNewTokens = 128;
constexpr int64_t kMaxJobStates = 8192;  // a few hundred megabytes of JSON

// The items of a list of scored tokens, and of the parallel lists of their alternatives.
struct ScoreLists {
  std::string tokens;
  std::string top;
  std::string watched;
};

// A choice's output as JSON. Every event of a stream repeats all of it, so it is serialized once,
// as it grows, and an event is a few copies.
struct Output {
  std::string text = R"("")";
  std::string ids;
  ScoreLists prompt_scores;
  ScoreLists output_scores;
  std::string states;

  void append_text(std::string_view more) {
    const size_t closing_quote = text.size() - 1;
    append_json_string(text, more);
    text.erase(closing_quote, 2);
  }
};

class GenerateWriter final : public ReplyWriter {
 public:
  GenerateWriter(Call& call, bool is_list)
      : is_list_(is_list),
        is_incremental_(call.service.options.incremental_streaming_output),
        speculates_(call.model().speculates),
        has_prompt_ids_(call.fields.flag("return_prompt_token_ids").value_or(false)) {
    if (call.fields.flag("return_text_in_logprobs").value_or(false) &&
        require_tokenizer(call, "return_text_in_logprobs")) {
      tokenizer_ = call.tokenizer();
    }
  }

  void write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) override {
    outputs_.resize(std::max<size_t>(outputs_.size(), choice.index + 1));
    Output& output = outputs_[choice.index];
    extend(output, choice, chunk);
    write_event(out, [&](JsonWriter& json) {
      write_members(json.begin_object(), output, choice, chunk);
      if (is_list_) {
        json.field("index", choice.index);
      }
      json.end_object();
    });
    if (is_incremental_ || chunk.finish) {
      output = {};
    }
  }

  void write_end(std::string& out, std::span<const Choice> /*choices*/) override {
    out += kDoneEvent;
  }

  void write_whole(std::string& out, std::span<const Choice> choices,
                   std::span<const Chunk> chunks) override {
    JsonWriter json(out);
    out += is_list_ ? "[" : "";
    for (const Choice& choice : choices) {
      Output output;
      extend(output, choice, chunks[choice.index]);
      write_members(json.begin_object(), output, choice, chunks[choice.index]);
      json.end_object();
    }
    out += is_list_ ? "]" : "";
  }

 private:
  void extend(Output& output, const Choice& choice, const Chunk& chunk) const {
    output.append_text(chunk.text);
    for (const TokenId token : chunk.tokens) {
      JsonWriter(output.ids).value(token);
    }
    const Request& request = choice.request();
    const int length = static_cast<int>(request.prompt.size());
    const int start =
        request.logprobs.prompt_start < 0 ? length - 1 : request.logprobs.prompt_start;
    if (choice.is_first_chunk() && request.logprobs.output && start < length) {
      // The list opens with the token at the start, which has no score.
      write_entry(JsonWriter(output.prompt_scores.tokens), request.prompt[start], std::nullopt);
      JsonWriter(output.prompt_scores.top).value(nullptr);
      JsonWriter(output.prompt_scores.watched).value(nullptr);
    }
    add_scores(output.prompt_scores, chunk.prompt_scores, request.logprobs.watched);
    add_scores(output.output_scores, chunk.output_scores, request.logprobs.watched);

    // As in SGLang, the first item is a list of the prompt's states. Here it has only the last.
    for (const std::vector<float>& state : chunk.states) {
      JsonWriter json(output.states);
      if (choice.is_first_chunk() && &state == chunk.states.data()) {
        json.begin_list().value(state).end_list();
      } else {
        json.value(state);
      }
    }
  }

  void add_scores(ScoreLists& lists, std::span<const TokenScore> scores,
                  std::span<const TokenId> watched_tokens) const {
    for (const TokenScore& score : scores) {
      write_entry(JsonWriter(lists.tokens), score.token, score.logprob);
      JsonWriter top(lists.top);
      top.begin_list();
      for (const Candidate& candidate : score.top) {
        write_entry(top, candidate.token, candidate.logprob);
      }
      top.end_list();
      if (!watched_tokens.empty()) {
        JsonWriter watched(lists.watched);
        watched.begin_list();
        for (size_t index = 0; index < watched_tokens.size(); ++index) {
          write_entry(watched, watched_tokens[index], score.watched[index]);
        }
        watched.end_list();
      }
    }
  }

  // [logprob, id, text]
  void write_entry(JsonWriter json, TokenId token, std::optional<float> logprob) const {
    json.begin_list();
    logprob ? json.value(finite_logprob(*logprob)) : json.value(nullptr);
    json.value(token);
    tokenizer_ != nullptr ? json.value(tokenizer_->token_bytes(token)) : json.value(nullptr);
    json.end_list();
  }

  void write_members(JsonWriter& json, const Output& output, const Choice& choice,
                     const Chunk& chunk) const {
    const Request& request = choice.request();
    json.key("text").raw(output.text).key("output_ids").raw_list(output.ids);
    if (has_prompt_ids_ && (choice.is_first_chunk() || chunk.finish)) {
      json.field("prompt_token_ids", request.prompt);
    }
    json.key("meta_info").begin_object().field("id", choice.name);
    json.field("weight_version", chunk.weight_version);
    write_counts(json, choice);
    write_logprobs(json, output, request.logprobs);
    if (request.wants_states && (is_incremental_ || chunk.finish)) {
      json.key("hidden_states").raw_list(output.states);
    }
    if (chunk.finish) {
      write_finish(json.key("finish_reason"), *chunk.finish, choice);
      if (const Acceptance& acceptance = choice.acceptance; speculates_ && acceptance.steps > 0) {
        json.field("spec_verify_ct", acceptance.steps).field("spec_accept_rate", acceptance.rate());
        json.field("spec_accept_length",
                   static_cast<double>(choice.completion_tokens) / acceptance.steps);
      }
      json.field("e2e_latency", std::chrono::duration<float>(Clock::now() - started_).count());
    } else {
      json.field("finish_reason", nullptr);
    }
    json.end_object();
  }

  static void write_counts(JsonWriter& json, const Choice& choice) {
    json.field("prompt_tokens", choice.request().prompt.size());
    json.field("completion_tokens", choice.completion_tokens);
    json.field("cached_tokens", choice.cached_tokens).field("num_retractions", choice.retractions);
    json.field("dp_rank", choice.replica);
    const auto [host_tokens, storage_tokens, peer_tokens] = choice.tier_hits;
    if (peer_tokens > 0) {
      json.field("transferred_tokens", peer_tokens);
    }
    json.key("cached_tokens_details").begin_object();
    json.field("device", choice.cached_tokens - host_tokens - storage_tokens);
    json.field("host", host_tokens).field("storage", storage_tokens).end_object();
  }

  static void write_logprobs(JsonWriter& json, const Output& output, const LogprobsWanted& wanted) {
    if (wanted.output) {
      json.key("input_token_logprobs").raw_list(output.prompt_scores.tokens);
      json.key("output_token_logprobs").raw_list(output.output_scores.tokens);
    }
    if (wanted.top_count > 0) {
      json.key("input_top_logprobs").raw_list(output.prompt_scores.top);
      json.key("output_top_logprobs").raw_list(output.output_scores.top);
    }
    if (!wanted.watched.empty()) {
      json.key("input_token_ids_logprobs").raw_list(output.prompt_scores.watched);
      json.key("output_token_ids_logprobs").raw_list(output.output_scores.watched);
    }
  }

  static void write_finish(JsonWriter& json, const Finish& finish, const Choice& choice) {
    json.begin_object().field("type", finish_reason_name(finish.reason));
    switch (finish.reason) {
      case FinishReason::kStop:
        write_matched_stop(json.key("matched"), finish);
        break;
      case FinishReason::kLength:
        json.field("length", choice.completion_tokens);
        break;
      case FinishReason::kAbort:
        json.field("message", "the request was aborted");
        break;
    }
    json.end_object();
  }

  using Clock = std::chrono::steady_clock;

  bool is_list_;
  bool is_incremental_;
  bool speculates_;
  bool has_prompt_ids_;
  const Tokenizer* tokenizer_ = nullptr;  // only if entries carry their text
  std::vector<Output> outputs_;           // for each choice
  Clock::time_point started_ = Clock::now();
};

// One list serves all the prompts of a batch, unless it holds a list for each.
std::vector<TokenId> read_watched(Call& call, Fields& item) {
  constexpr std::string_view kName = "token_ids_logprob";
  const Json& whole = call.fields.get(kName);
  const bool is_shared =
      whole.is_array() && (whole.as_array().empty() || whole.as_array().front().is_number());
  std::vector<TokenId> tokens =
      item.tokens(kName, is_shared ? whole : item.get(kName), call.model().vocabulary);
  if (tokens.size() > LogprobsWanted::kMaxWatched) {
    item.fail(kName, format("may list at most {} ids", LogprobsWanted::kMaxWatched));
  }
  return tokens;
}

void read_logprobs(Call& call, Fields& item, Request& request) {
  if (item.flag("return_logprob").value_or(false)) {
    LogprobsWanted& wanted = request.logprobs;
    wanted.output = true;
    wanted.top_count = item.integer("top_logprobs_num", 0, LogprobsWanted::kMaxTop).value_or(0);
    wanted.prompt_start =
        item.integer("logprob_start_len", -1, std::ssize(request.prompt)).value_or(-1);
    if (is_scored_by_peer(item, call.service.role)) {
      wanted.prompt_start = static_cast<int>(request.prompt.size());
    }
    wanted.watched = read_watched(call, item);
  }
}

void read_item(Call& call, Fields item, Prompt& prompt, Job& job) {
  Request& request = prompt.generation.request;
  read_logprobs(call, item, request);
  read_request_fields(item, request);
  read_adapter(call, item, prompt.generation);
  read_replica(call, item, prompt.generation);

  Fields params = item.child("sampling_params");
  read_settings(call, params, "sampling_seed", prompt.generation);
  prompt.samples = params.integer("n", 1, kMaxChoices).value_or(1);
  job.stream_interval = params.integer("stream_interval", 1, kUnlimitedTokens).value_or(0);
  // The one place where null differs from absent.
  const bool is_given = item.get("sampling_params").find("max_new_tokens") != nullptr;
  request.max_new_tokens = read_token_limit(params, "max_new_tokens")
                               .value_or(is_given ? kUnlimitedTokens : kDefaultMaxNewTokens);
  params.refuse_unknown();
  check_copies(item, prompt.generation, job.prompts.size());
}

void check_state_count(Fields& fields, const Job& job) {
  int64_t states = 0;
  for (const Prompt& prompt : job.prompts) {
    const Request& request = prompt.generation.request;
    states += request.wants_states ? int64_t{prompt.samples} * request.max_new_tokens : 0;
  }
  if (states > kMaxJobStates) {
    fields.fail("return_hidden_states",
                format("allows at most {} new tokens, over all choices", kMaxJobStates));
  }
}

}  // namespace

Result<HttpResponse> routes::generate(Call& call) {
  Fields& fields = call.fields;
  if (fields.has("text") == fields.has("input_ids")) {
    fields.fail(invalid("exactly one of text and input_ids is required"));
  }
  const std::string_view input = fields.has("text") ? "text" : "input_ids";
  const bool has_batch = is_batch(fields.get(input));
  const bool names_items = has_batch && fields.get("rid").is_array();

  Job job{.id = names_items ? random_id("") : read_job_id(fields, ""),
          .prompts = read_prompts(call, input),
          .streamed = fields.flag("stream").value_or(false)};
  std::vector<ImageSources> images = take_image_data(call, job.prompts.size(), has_batch);
  refuse_extensions(fields);
  add_images(call, std::move(images), job.prompts);
  for (size_t index = 0; index < job.prompts.size() && !fields.failed(); ++index) {
    Fields item = fields.item(index, has_batch ? job.prompts.size() : 0);
    if (names_items) {
      job.prompts[index].name = item.text("rid", kMaxNameBytes).value_or("");
    }
    read_item(call, std::move(item), job.prompts[index], job);
  }
  check_state_count(fields, job);
  const bool is_list = has_batch || (!job.prompts.empty() && job.prompts.front().samples > 1);
  return call.start(std::move(job), std::make_unique<GenerateWriter>(call, is_list));
}

}  // namespace sapwood

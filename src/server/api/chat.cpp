// /v1/chat/completions
#include "server/api/chat_job.h"
#include "server/api/openai.h"

namespace sapwood {
namespace {

// What one chunk adds to a message.
struct Delta {
  struct ToolCall {
    std::optional<std::string> name;  // none: an earlier chunk has begun the call
    std::string arguments;
  };

  explicit Delta(const Pieces& pieces) {
    for (const auto& [kind, piece] : pieces) {
      if (kind == Piece::Kind::kCall) {
        calls.push_back({.name = piece});
      } else if (kind == Piece::Kind::kArguments) {
        (calls.empty() ? calls.emplace_back() : calls.back()).arguments += piece;
      } else {
        (kind == Piece::Kind::kReasoning ? reasoning : text) += piece;
      }
    }
  }

  std::string reasoning;
  std::string text;
  std::vector<ToolCall> calls;
};

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(Call& call, const Job& job, ChatRules rules)
      : OpenAiWriter(call, job, job.streamed ? "chat.completion.chunk" : "chat.completion"),
        is_streamed_(job.streamed),
        rules_(std::move(rules)) {
    const int choices = job.prompts.empty() ? 0 : job.prompts.front().samples;
    readers_.reserve(choices);
    while (std::ssize(readers_) < choices) {
      readers_.emplace_back(rules_, tokenizer());
    }
  }

 private:
  void write_content(JsonWriter& json, const Choice& choice, const Chunk& chunk) override {
    ReplyReader& reader = readers_[choice.index];
    const Delta delta(reader.read(chunk));
    json.key(is_streamed_ ? "delta" : "message").begin_object();
    if (choice.is_first_chunk()) {
      json.field("role", "assistant");
    }
    // A message of calls alone has no content, so a stream gives none until it is sure.
    const bool may_be_calls = chunk.finish ? reader.calls() > 0 : !rules_.reply.tools.empty();
    if (delta.text.empty() && may_be_calls) {
      json.field("content", nullptr);
    } else {
      json.field("content", delta.text);
    }
    if (!delta.reasoning.empty()) {
      json.field("reasoning_content", delta.reasoning);
    }
    if (!delta.calls.empty()) {
      write_calls(json.key("tool_calls"), delta.calls, reader);
    }
    json.end_object();
    if (choice.request().logprobs.output) {
      write_logprobs(json.key("logprobs"), chunk.output_scores);
    } else {
      json.field("logprobs", nullptr);
    }
  }

  std::string_view finish_reason(const Choice& choice, const Finish& /*finish*/) const override {
    switch (readers_[choice.index].outcome()) {
      case Outcome::kAnswered:
        return "stop";
      case Outcome::kCalled:
        return "tool_calls";
      case Outcome::kUnfinished:
        return "length";
      case Outcome::kAborted:
        return "abort";
    }
    SAPWOOD_UNREACHABLE();
  }

  int reasoning_tokens(const Choice& choice) const override {
    return readers_[choice.index].reasoning_tokens();
  }

  // These are the latest calls of `reader`.
  static void write_calls(JsonWriter& json, std::span<const Delta::ToolCall> calls,
                          const ReplyReader& reader) {
    int index = reader.calls() - static_cast<int>(calls.size());
    json.begin_list();
    for (const auto& [name, arguments] : calls) {
      json.begin_object().field("index", index);
      if (name) {
        json.field("id", reader.call_id(*name, index)).field("type", "function");
      }
      json.key("function").begin_object();
      if (name) {
        json.field("name", *name);
      }
      json.field("arguments", arguments).end_object().end_object();
      ++index;
    }
    json.end_list();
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

  bool is_streamed_;
  ChatRules rules_;
  std::vector<ReplyReader> readers_;  // one for each choice
};

}  // namespace

Result<HttpResponse> routes::chat_completions(Call& call) {
  auto [job, rules] = read_chat_job(call, "chatcmpl-");
  auto writer = std::make_unique<ChatWriter>(call, job, std::move(rules));
  return call.start(std::move(job), std::move(writer));
}

}  // namespace sapwood

#include "fuzz/targets/scripted_engine.h"

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "engine/readout.h"
#include "engine/requests/compilation.h"
#include "engine/requests/validation.h"
#include "fuzz/target.h"
#include "models/embedder.h"

namespace sapwood::fuzz {
namespace {

constexpr int kWidth = 4;
constexpr size_t kMaxOpen = 4;
constexpr int kStepTokens = 11;

constexpr std::string_view kTemplate =
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}{{ m.reasoning_content }}{{ m.content or '' }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}";

// A token for each byte, and one that ends a reply.
std::unique_ptr<Tokenizer> make_tokenizer() {
  Texts entries;
  entries.reserve(256);
  for (int byte = 0; byte < 256; ++byte) {
    entries.push_back(format("\"<0x{0:02X}>\": {0}", byte));
  }
  const std::string file = format(
      R"({{"added_tokens": [{{"id": 256, "content": "<end>", "special": true}}],
           "decoder": {{"type": "ByteFallback"}},
           "model": {{"byte_fallback": true, "merges": [], "vocab": {{{}}}}}}})",
      join(entries, ","));
  return Tokenizer::parse(file, Json::object({{"eos_token", "<end>"}}), "tokenizer.json");
}

TokenScore score(TokenId token, const LogprobsWanted& wanted) {
  return {token, -1, std::vector<Candidate>(wanted.top_count, {token, -1}),
          std::vector<float>(wanted.watched.size(), -2)};
}

}  // namespace

ScriptedEngine::Open::Open(Generation generation, ChunkSink sink, const Tokenizer& tokenizer)
    : generation(std::move(generation)),
      sink(std::move(sink)),
      transcriber(this->generation, &tokenizer) {}

ScriptedEngine::ScriptedEngine(bool classifies)
    : tokenizer_(make_tokenizer()),
      template_(ChatTemplate::from_settings(Json::object({{"chat_template", kTemplate}}), {})),
      eos_tokens_{*tokenizer_->eos_token()},
      info_{.model_path = "tiny",
            .vocabulary = tokenizer_->size() + 3,
            .context_tokens = 256,
            .max_prompt_tokens = 256,
            .replicas = 2},
      grammars_([this] { return grammar_vocabulary(*tokenizer_, info_.vocabulary, eos_tokens_); },
                {.compile_time = std::chrono::seconds(2), .compile_bytes = 64 << 20}) {
  if (classifies) {
    const Embedder embedder{
        .poolings = {Pooling::kLast}, .width = kWidth, .head = {{"score", 1}}, .labels = {"yes"}};
    info_.readout = std::make_shared<Readout>(embedder, *open_dummy(0), /*is_dummy=*/true);
  }
}

Status ScriptedEngine::compile(Generation& generation) {
  return compile_generation(generation, grammars_, /*has_tokenizer=*/true, eos_tokens_);
}

Result<std::vector<RequestId>> ScriptedEngine::submit(std::vector<Generation> generations,
                                                      std::vector<ChunkSink> sinks) {
  if (generations.size() > kMaxOpen) {
    return invalid("the queue is full");
  }
  for (Generation& generation : generations) {
    if (const Status valid = check_generation(generation, info_, /*has_tokenizer=*/true); !valid) {
      return valid.error();
    }
    normalize_generation(generation, info_, eos_tokens_);
  }
  for (size_t index = 0; index < generations.size(); ++index) {
    open_.emplace_back(std::move(generations[index]), std::move(sinks[index]), *tokenizer_);
  }
  return std::vector<RequestId>(generations.size());
}

bool ScriptedEngine::step() {
  const bool has_work = !open_.empty();
  open_.remove_if([this](Open& open) {
    const Chunk chunk = open.transcriber.transcribe(advance(open));
    open.sink(chunk);
    return chunk.finish.has_value();
  });
  return has_work;
}

Progress ScriptedEngine::advance(Open& open) const {
  const Request& request = open.generation.request;
  const LogprobsWanted& wanted = request.logprobs;
  Progress progress;
  if (open.tokens == 0 && wanted.prompt_start >= 0) {
    for (const TokenId token : std::span(request.prompt).subspan(wanted.prompt_start + 1)) {
      progress.prompt_scores.push_back(score(token, wanted));
    }
  }
  while (!progress.finish && progress.tokens.size() < kStepTokens) {
    if (open.tokens < request.max_new_tokens) {
      const TokenId token = open.tokens < reply_.size() ? reply_[open.tokens] : eos_tokens_.front();
      ++open.tokens;
      progress.tokens.push_back(token);
      progress.output_scores.resize(wanted.output ? progress.tokens.size() : 0,
                                    score(token, wanted));
      progress.states.resize(request.wants_states ? progress.tokens.size() * kWidth : 0, 0.5F);
      if (std::ranges::count(request.stop_tokens, token) > 0) {
        progress.finish = FinishReason::kStop;
      }
    }
    if (!progress.finish &&
        (open.tokens == request.max_new_tokens || open.tokens > reply_.size())) {
      progress.finish = FinishReason::kLength;
    }
  }
  return progress;
}

}  // namespace sapwood::fuzz

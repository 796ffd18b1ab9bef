// An engine with no model and no thread. It checks and compiles generations as the real one does,
// and answers each with a given text. It takes no images, so no request can make it fetch one.
#pragma once

#include <list>

#include "engine/engine.h"
#include "engine/requests/transcriber.h"
#include "grammar/compiler.h"

namespace sapwood::fuzz {

class ScriptedEngine final : public Engine {
 public:
  explicit ScriptedEngine(bool classifies);

  void set_reply(std::string_view text) { reply_ = tokenizer_->encode(text, false); }
  // Gives each open generation a few tokens. False if there is none.
  bool step();

  const ModelInfo& info() const override { return info_; }
  const Tokenizer* tokenizer() const override { return tokenizer_.get(); }
  const ChatTemplate* chat_template() const override { return template_.get(); }
  Status compile(Generation& generation) override;
  Result<std::vector<RequestId>> submit(std::vector<Generation> generations,
                                        std::vector<ChunkSink> sinks) override;
  void abort(RequestId /*id*/) override {}
  void set_pause(Pause /*pause*/) override {}
  Status flush_cache() override { return Ok{}; }
  EngineLoad load() const override { return {}; }
  std::vector<TieredCache*> tiers() override { return {}; }
  AdapterLibrary* adapters() override { return nullptr; }
  LiveWeights* weights() override { return nullptr; }

 private:
  struct Open {
    Open(Generation generation, ChunkSink sink, const Tokenizer& tokenizer);

    Generation generation;
    ChunkSink sink;
    Transcriber transcriber;
    size_t tokens = 0;
  };

  Progress advance(Open& open) const;

  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> template_;
  std::vector<TokenId> eos_tokens_;
  ModelInfo info_;
  GrammarCompiler grammars_;
  std::vector<TokenId> reply_;
  std::list<Open> open_;
};

}  // namespace sapwood::fuzz

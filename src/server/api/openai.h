// What OpenAI's chat and text completions have in common.
#pragma once

#include <string>
#include <string_view>

#include "server/api/routes.h"
#include "server/job.h"
#include "server/json_writer.h"

namespace sapwood {

// Reads the shared fields into a job of these prompts. `settings` holds the route's defaults and
// whatever the route has read itself.
Job read_openai_job(Call& call, std::string_view id_prefix, Generation settings,
                    std::vector<Prompt> prompts);

// Writes the envelope, the end of each choice and the usage. A route adds each choice's content.
class OpenAiWriter : public ReplyWriter {
 public:
  void write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) final;
  void write_end(std::string& out, std::span<const Choice> choices) final;
  void write_whole(std::string& out, std::span<const Choice> choices,
                   std::span<const Chunk> chunks) final;

 protected:
  OpenAiWriter(Call& call, const Job& job, std::string_view object);

  virtual void write_content(JsonWriter& json, const Choice& choice, const Chunk& chunk) = 0;
  // These two follow `write_content`.
  virtual std::string_view finish_reason(const Choice& choice, const Finish& finish) const;
  virtual int reasoning_tokens(const Choice& /*choice*/) const { return 0; }

  const Tokenizer* tokenizer() const { return tokenizer_; }
  std::string_view token_bytes(TokenId token) const;
  // The token's text. If its bytes are not whole characters, they are spelled "bytes:\xe9\xb9".
  std::string token_label(TokenId token) const;

 private:
  void write_choice(JsonWriter& json, const Choice& choice, const Chunk& chunk);
  void write_usage(JsonWriter& json, std::span<const Choice> choices) const;

  const Tokenizer* tokenizer_;
  std::string opening_;  // of every document, up to the first choice
  bool ends_with_usage_ = false;
  bool has_usage_in_chunks_ = false;
  bool has_token_ids_ = false;
};

}  // namespace sapwood

// A request in terms that belong to no API, and the interface through which an API words the reply.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/requests/generation.h"

namespace sapwood {

inline constexpr int kMaxChoices = 4096;                  // of a job: prompts times samples
inline constexpr int64_t kMaxJobPromptTokens = 32 << 20;  // summed over its choices

struct Prompt {
  Generation generation;
  int samples = 1;
  std::optional<std::string> text;  // if the tokens are those of a text
  std::string name;                 // empty: derived from the job's id
};

struct Job {
  std::string id;
  std::vector<Prompt> prompts;
  bool streamed = false;
  int stream_interval = 0;  // 0: the server's
  bool only_reads = false;  // it wants vectors or scores, and no text
};

// One sample of one prompt. Choices are ordered by prompt, then by sample.
struct Choice {
  int index = 0;
  int sample = 0;
  const Prompt* prompt = nullptr;
  std::string name;

  // These include the chunk that is being written.
  int chunks = 0;
  int completion_tokens = 0;
  int cached_tokens = 0;
  TierHits tier_hits;
  int retractions = 0;
  int replica = 0;
  Acceptance acceptance;

  const Request& request() const { return prompt->generation.request; }
  bool is_first_chunk() const { return chunks == 1; }
};

// Used by one thread at a time. `choices` are all those of the job.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // A stream is any number of chunks, and then the end.
  virtual void write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) = 0;
  virtual void write_end(std::string& out, std::span<const Choice> choices) = 0;
  // Ends a stream that the server cannot go on with; by default as OpenAI's API does.
  virtual void write_failure(std::string& out, std::string_view cause);

  // Any other reply is written at once, from each choice's chunks folded into one.
  virtual void write_whole(std::string& out, std::span<const Choice> choices,
                           std::span<const Chunk> chunks) = 0;
};

// For a job that is never streamed.
class WholeReplyWriter : public ReplyWriter {
 public:
  void write_chunk(std::string& /*out*/, const Choice& /*choice*/, const Chunk& /*chunk*/) final {}
  void write_end(std::string& /*out*/, std::span<const Choice> /*choices*/) final {}
};

}  // namespace sapwood

// A loaded model behind a queue. Every method is safe to call from any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/requests/generation.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood {

struct EngineOptions;
class AdapterLibrary;
class LiveWeights;
class Readout;
class TieredCache;
namespace media {
class ImageProcessor;
}

struct ModelInfo {
  std::string model_path;  // as the user gave it
  std::string tokenizer_path;
  std::string model_type;
  std::vector<std::string> architectures;
  std::string device;              // "cuda", "cpu" or "ref"
  std::string device_description;  // "NVIDIA H100 80GB HBM3"
  std::string dtype;
  int vocabulary = 0;
  int context_tokens = 0;
  int max_prompt_tokens = 0;  // what both the context and the cache allow
  int64_t cache_tokens = 0;
  int page_tokens = 0;
  int step_tokens = 0;
  int max_running_requests = 0;
  Sampling default_sampling;  // from generation_config.json
  int replicas = 1;           // `cache_tokens` and `max_running_requests` are their sums
  bool speculates = false;
  std::shared_ptr<const Readout> readout{};  // null unless the model embeds or classifies
  std::shared_ptr<const media::ImageProcessor> images{};  // null if the model takes only text
  std::string weight_version{};  // at the start; LiveWeights knows of any later one
};

// Each goes further than the one before.
enum class Pause : uint8_t {
  kNone,
  kInPlace,  // no step runs
  kRetract,  // and running requests go back to the queue, which frees their cache
};

struct EngineLoad {
  int running_requests = 0;
  int waiting_requests = 0;
  int64_t used_tokens = 0;    // held by running requests
  int64_t cached_tokens = 0;  // held only by the prefix cache
  int64_t host_used_tokens = 0;
  int64_t host_total_tokens = 0;
  Handoff role = Handoff::kNone;
  int open_rooms = 0;
  Pause pause = Pause::kNone;  // that has taken effect
  bool is_released = false;    // the weights or the cache are away, so no step can run
  bool awaits_pages = false;   // all requests wait for storage or a peer
};

class Engine {
 public:
  // Loads the model and starts the engine's thread. Throws a StartupError.
  static std::unique_ptr<Engine> start(const EngineOptions& options);

  // Aborts what is left, and returns once every sink has had its last chunk.
  virtual ~Engine() = default;

  virtual const ModelInfo& info() const = 0;
  virtual const Tokenizer* tokenizer() const = 0;         // null with --skip-tokenizer-init
  virtual const ChatTemplate* chat_template() const = 0;  // null if the model has none

  // Compiles the constraint and the stop patterns, which may take seconds, on the caller's thread.
  // `submit` does it too, if it has not been done.
  virtual Status compile(Generation& generation) = 0;

  // Checks every id, count and range, and the length of the queue. Then queues all the generations,
  // each with its sink, or none of them.
  virtual Result<std::vector<RequestId>> submit(std::vector<Generation> generations,
                                                std::vector<ChunkSink> sinks) = 0;

  // Does nothing if the request has ended.
  virtual void abort(RequestId id) = 0;

  // Takes effect once the steps in flight have ended. Only kNone eases a pause.
  virtual void set_pause(Pause pause) = 0;

  // Empties the prefix cache, unless requests are running, or waiting with no pause to hold them.
  // Waits for at most one step.
  virtual Status flush_cache() = 0;

  virtual EngineLoad load() const = 0;
  virtual std::vector<TieredCache*> tiers() = 0;  // by replica, with --enable-hierarchical-cache
  virtual AdapterLibrary* adapters() = 0;         // null without --enable-lora
  virtual LiveWeights* weights() = 0;             // null for an embedder, or with a peer or groups
};

}  // namespace sapwood

// Measures an engine in this process, with no HTTP in between.
#include <condition_variable>
#include <mutex>
#include <utility>

#include "cli/bench/target.h"
#include "engine/engine.h"

namespace sapwood::cli::bench {
namespace {

class OfflineTarget final : public Target {
 public:
  explicit OfflineTarget(const EngineOptions& options) : engine_(Engine::start(options)) {
    const ModelInfo& model = engine_->info();
    info_ = {model.model_path, model.device_description, model.vocabulary};
  }

  const TargetInfo& info() const override { return info_; }

  void send(Prompt prompt) override {
    std::vector<Generation> generations;
    generations.push_back(
        {.request = {.prompt = std::move(prompt.tokens),
                     .max_new_tokens = prompt.output_tokens,
                     .sampling = {.temperature = static_cast<float>(prompt.temperature)},
                     .cache_salt = std::move(prompt.cache_salt)},
         .ignore_eos = true});
    const ChunkSink sink = [this, request = prompt.request,
                            wants_reply = prompt.wants_reply](const Chunk& chunk) {
      note({request, static_cast<int>(chunk.tokens.size()), chunk.finish.has_value(), Clock::now(),
            wants_reply ? chunk.tokens : std::vector<TokenId>(), chunk.cached_tokens});
    };
    if (const auto ids = engine_->submit(std::move(generations), {sink}); !ids) {
      throw StartupError("{}", ids.error().message);
    }
  }

  std::vector<Arrival> receive(Clock::time_point deadline) override {
    std::unique_lock lock(mutex_);
    ended_.wait_until(lock, deadline, [this] { return any_ended_; });
    any_ended_ = false;
    return std::exchange(arrivals_, {});
  }

 private:
  // On the engine's thread. Arrivals carry their time, so only an ending is worth a wake-up.
  void note(Arrival arrival) {
    const std::scoped_lock lock(mutex_);
    if (arrivals_.emplace_back(std::move(arrival)).last) {
      any_ended_ = true;
      ended_.notify_one();
    }
  }

  TargetInfo info_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<Arrival> arrivals_;
  bool any_ended_ = false;
  std::unique_ptr<Engine> engine_;  // last, because its sinks use the rest until it ends
};

}  // namespace

std::unique_ptr<Target> make_offline_target(const EngineOptions& options) {
  return std::make_unique<OfflineTarget>(options);
}

}  // namespace sapwood::cli::bench

#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <random>
#include <thread>
#include <utility>

#include "base/arithmetic.h"
#include "base/log.h"
#include "engine/adapter_library.h"
#include "engine/loop.h"
#include "engine/mailbox.h"
#include "engine/replicas/replicas.h"
#include "engine/requests/compilation.h"
#include "engine/requests/validation.h"
#include "engine/setup/assembly.h"
#include "engine/setup/crews.h"
#include "engine/setup/mesh_setup.h"
#include "engine/tiers/tier_commons.h"
#include "engine/tiers/tiered_cache.h"
#include "engine/weights/live_weights.h"
#include "exec/adapters/device_adapters.h"

namespace sapwood {
namespace {

// Loads, runs and frees the model on one thread, because a GPU is selected for each thread.
class EngineThread {
 public:
  EngineThread(const EngineOptions& options, const ModelFiles& files, Crews& crews, int crew,
               std::shared_ptr<Lockstep> lockstep, Mailbox& mailbox)
      : mailbox_(mailbox),
        lockstep_(std::move(lockstep)),
        thread_([=, this, &crews] { run(options, files, crews, crew); }) {}

  ~EngineThread() {
    mailbox_.close();
    thread_.join();
  }

  // Throws what loading threw.
  ModelInfo wait_until_loaded() { return info_.get(); }
  // Once it has loaded.
  TieredCache* tiers() const { return tiers_; }
  AdapterLibrary* adapters() const { return adapters_.get(); }
  LiveWeights* weights() const { return weights_.get(); }

 private:
  void run(const EngineOptions& options, const ModelFiles& files, Crews& crews, int crew) {
    ComputeParts parts;
    try {
      parts = ComputeParts::load(options, files, crews, crew, [this] { mailbox_.wake(); });
      if (options.adapters.any()) {
        adapters_ =
            std::make_unique<AdapterLibrary>(options.adapters, parts.executor->adapters()->shape());
      }
      if (!files.embedder && options.tiers.peer.role == Handoff::kNone) {
        weights_ = LiveWeights::make(options, files, parts, mailbox_, lockstep_.get());
      }
    } catch (...) {
      loaded_.set_exception(std::current_exception());
      return;
    }
    tiers_ = parts.tiers.get();
    loaded_.set_value(parts.info);
    if (parts.encoder.executor) {
      EncoderLoop(mailbox_, parts.encoder).run();
      return;
    }
    Loop loop(mailbox_, *parts.scheduler, *parts.executor, parts.executor->backend().is_host(),
              tiers_);
    loop.set_weight_version(options.weight_version);
    if (lockstep_) {
      loop.join(*lockstep_);
    }
    loop.run();
  }

  Mailbox& mailbox_;
  std::shared_ptr<Lockstep> lockstep_;  // null for a replica's only attention group
  TieredCache* tiers_ = nullptr;
  std::unique_ptr<AdapterLibrary> adapters_;
  std::unique_ptr<LiveWeights> weights_;
  std::promise<ModelInfo> loaded_;
  std::future<ModelInfo> info_ = loaded_.get_future();
  std::thread thread_;
};

std::vector<TokenId> collect_eos_tokens(const ModelFiles& files, const Tokenizer* tokenizer) {
  std::vector<TokenId> tokens = files.generation.eos_tokens;
  if (tokenizer != nullptr && tokenizer->eos_token()) {
    tokens.push_back(*tokenizer->eos_token());
  }
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

class RunningEngine final : public Engine {
 public:
  RunningEngine(const EngineOptions& options, const ModelFiles& files, std::shared_ptr<Crews> crews,
                int replica, std::shared_ptr<Lockstep> lockstep)
      : seed_(options.seed || options.deterministic ? options.seed.value_or(0)
                                                    : std::random_device()()),
        repeats_draws_(options.deterministic),
        next_draw_(static_cast<uint64_t>(replica) << 48),  // so that replicas draw apart
        crews_(std::move(crews)),
        mailbox_(options.max_queued_requests),
        thread_(options, files, *crews_, replica, std::move(lockstep), mailbox_) {
    text_ = TextParts::load(options, files);  // while the thread loads the weights
    eos_tokens_ = collect_eos_tokens(files, tokenizer());
    info_ = thread_.wait_until_loaded();
    // An id that the model cannot produce ends nothing, and must not index its logits.
    std::erase_if(eos_tokens_, [&](TokenId id) { return id < 0 || id >= info_.vocabulary; });
  }

  const ModelInfo& info() const override { return info_; }
  const Tokenizer* tokenizer() const override { return text_.tokenizer.get(); }
  const ChatTemplate* chat_template() const override { return text_.chat_template.get(); }

  Status compile(Generation& generation) override {
    return compile_generation(generation, grammars_, tokenizer() != nullptr, eos_tokens_);
  }

  Result<std::vector<RequestId>> submit(std::vector<Generation> generations,
                                        std::vector<ChunkSink> sinks) override {
    SAPWOOD_CHECK(generations.size() == sinks.size());
    std::vector<RequestId> ids;
    std::vector<Submission> submissions;
    for (size_t index = 0; index < generations.size(); ++index) {
      Generation& generation = generations[index];
      if (const Status valid = check_generation(generation, info_, tokenizer() != nullptr);
          !valid) {
        return valid.error();
      }
      if (const Status compiled = compile(generation); !compiled) {
        return compiled.error();
      }
      submissions.push_back(prepare(std::move(generation), std::move(sinks[index])));
      ids.push_back(submissions.back().request.id);
    }
    if (const Status queued = mailbox_.submit(std::move(submissions)); !queued) {
      return queued.error();
    }
    return ids;
  }

  void abort(RequestId id) override { mailbox_.abort(id); }

  void set_pause(Pause pause) override { mailbox_.set_pause(pause); }

  Status flush_cache() override {
    if (!mailbox_.flush_cache()) {
      return invalid("the cache cannot be flushed while requests are running or waiting");
    }
    return Ok{};
  }

  EngineLoad load() const override {
    EngineLoad load = mailbox_.load();
    if (const TieredCache* tiers = thread_.tiers()) {
      load.role = tiers->role();
      load.open_rooms = tiers->open_rooms();
    }
    return load;
  }
  std::vector<TieredCache*> tiers() override {
    return thread_.tiers() != nullptr ? std::vector{thread_.tiers()} : std::vector<TieredCache*>();
  }
  AdapterLibrary* adapters() override { return thread_.adapters(); }
  LiveWeights* weights() override { return thread_.weights(); }

 private:
  // Runs on the caller's thread, which keeps this work away from the steps.
  Submission prepare(Generation generation, ChunkSink sink) {
    generation.request.id = RequestId(next_id_++);
    // Only requests that draw use up a seed, so that health checks do not disturb a seeded run.
    if (!generation.has_seed && generation.request.sampling.temperature > 0) {
      uint64_t& seed = generation.request.sampling.seed;  // so far, it only tells choices apart
      seed = random_bits(seed_, repeats_draws_ ? seed : next_draw_++);
    }
    normalize_generation(generation, info_, eos_tokens_);
    if (OpenRequests* open = crews_->open_requests()) {
      sink = open->watch(std::move(sink));
    }
    auto outlet = std::make_unique<Outlet>(generation, tokenizer(), std::move(sink));
    return {std::move(generation.request), std::move(outlet), std::move(generation.token_types)};
  }

  const uint64_t seed_;
  const bool repeats_draws_;  // so that no request depends on those before it
  std::atomic<int64_t> next_id_ = 0;
  std::atomic<uint64_t> next_draw_;
  ModelInfo info_;
  std::vector<TokenId> eos_tokens_;
  TextParts text_;
  GrammarCompiler grammars_{
      [this] { return grammar_vocabulary(*tokenizer(), info_.vocabulary, eos_tokens_); }};
  std::shared_ptr<Crews> crews_;
  Mailbox mailbox_;
  EngineThread thread_;  // last, so that it ends before what it uses
};

}  // namespace

std::unique_ptr<Engine> Engine::start(const EngineOptions& options) {
  if (options.mesh.hosts.hosts > 1) {
    throw StartupError("only `sapwood serve` runs on several nodes");
  }
  const ModelFiles files = ModelFiles::open(options);
  choose_mesh(options);  // the crews rely on it, and a single rank has no setup yet
  return start_engine(options, files, std::make_shared<Crews>(options, files));
}

std::unique_ptr<Engine> start_engine(const EngineOptions& options, const ModelFiles& files,
                                     const std::shared_ptr<Crews>& crews) {
  const auto began = std::chrono::steady_clock::now();
  EngineOptions shared = options;
  shared.tiers.commons = std::make_shared<TierCommons>();
  auto engine = start_replicas(options, [&](int replica, std::shared_ptr<Lockstep> lockstep) {
    return std::make_unique<RunningEngine>(shared, files, crews, replica, std::move(lockstep));
  });
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  const ModelInfo& info = engine->info();
  log_info("loaded {} ({}, {}) on {} in {:.2f} s", info.model_path, info.model_type, info.dtype,
           info.device_description, took.count());
  return engine;
}

}  // namespace sapwood

#include "engine/replicas/replicas.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <mutex>
#include <utility>

#include "engine/replicas/balancer.h"
#include "engine/replicas/lockstep.h"
#include "engine/setup/mesh_setup.h"
#include "engine/weights/replica_weights.h"

namespace sapwood {
namespace {

using Engines = std::vector<std::unique_ptr<Engine>>;

ModelInfo combined_info(const Engines& engines) {
  ModelInfo all = engines.front()->info();
  all.replicas = static_cast<int>(engines.size());
  for (const std::unique_ptr<Engine>& engine : std::span(engines).subspan(1)) {
    const ModelInfo& own = engine->info();
    all.max_prompt_tokens = std::min(all.max_prompt_tokens, own.max_prompt_tokens);
    all.cache_tokens += own.cache_tokens;
    all.max_running_requests += own.max_running_requests;
  }
  return all;
}

// A request's id is that within its replica, times their number, plus the replica.
class Replicas final : public Engine {
 public:
  Replicas(Engines engines, const EngineOptions& options)
      : info_(combined_info(engines)),
        follows_rooms_(options.mesh.balancing == Balancing::kBootstrapRoom),
        balancer_(options.mesh.balancing, info_.replicas,
                  options.disable_prefix_cache ? 0 : info_.cache_tokens / info_.replicas),
        loads_(engines.size()),
        weights_(join_weights(engines)),
        engines_(std::move(engines)) {}

  const ModelInfo& info() const override { return info_; }
  const Tokenizer* tokenizer() const override { return engines_.front()->tokenizer(); }
  const ChatTemplate* chat_template() const override { return engines_.front()->chat_template(); }
  Status compile(Generation& generation) override { return engines_.front()->compile(generation); }
  AdapterLibrary* adapters() override { return engines_.front()->adapters(); }
  LiveWeights* weights() override { return weights_.get(); }

  std::vector<TieredCache*> tiers() override {
    std::vector<TieredCache*> all;
    for (const std::unique_ptr<Engine>& engine : engines_) {
      std::ranges::copy(engine->tiers(), std::back_inserter(all));
    }
    return all;
  }

  // They stay together, since one replica alone can take all or none.
  Result<std::vector<RequestId>> submit(std::vector<Generation> generations,
                                        std::vector<ChunkSink> sinks) override {
    const int routed = generations.empty() ? -1 : generations.front().replica;
    if (routed >= info_.replicas ||
        std::ranges::count(generations, routed, &Generation::replica) != std::ssize(generations)) {
      return Error{.message =
                       "routed_dp_rank must be below --dp-size times --attn-dp-size, and the same "
                       "for a whole batch",
                   .param = "routed_dp_rank"};
    }
    Balancer::Load all;
    std::vector<Balancer::Trail> trails;
    for (const Generation& generation : generations) {
      all = {all.requests + 1, all.tokens + std::ssize(generation.request.prompt)};
      trails.push_back(Balancer::trail_of(generation.request));
    }
    const int replica = assign(routed >= 0 ? routed : by_room(generations), trails, all);
    for (size_t index = 0; index < generations.size(); ++index) {
      const Request& request = generations[index].request;
      sinks[index] = watched(std::move(sinks[index]), replica, {1, std::ssize(request.prompt)});
    }
    auto ids = engines_[replica]->submit(std::move(generations), std::move(sinks));
    if (!ids) {
      release(replica, all);
      return ids;
    }
    for (RequestId& id : *ids) {
      id = RequestId(id.value * info_.replicas + replica);
    }
    return ids;
  }

  void abort(RequestId id) override {
    engines_[id.value % info_.replicas]->abort(RequestId(id.value / info_.replicas));
  }

  void set_pause(Pause pause) override {
    for (const std::unique_ptr<Engine>& engine : engines_) {
      engine->set_pause(pause);
    }
  }

  Status flush_cache() override {
    for (const std::unique_ptr<Engine>& engine : engines_) {
      if (Status flushed = engine->flush_cache(); !flushed) {
        return flushed;
      }
    }
    const std::scoped_lock lock(mutex_);
    balancer_.forget_prefixes();
    return Ok{};
  }

  EngineLoad load() const override {
    EngineLoad all{.pause = Pause::kRetract};
    int requests_awaiting_pages = 0;
    for (const std::unique_ptr<Engine>& engine : engines_) {
      const EngineLoad own = engine->load();
      all.running_requests += own.running_requests;
      all.waiting_requests += own.waiting_requests;
      all.used_tokens += own.used_tokens;
      all.cached_tokens += own.cached_tokens;
      all.host_used_tokens += own.host_used_tokens;
      all.host_total_tokens += own.host_total_tokens;
      all.role = own.role;
      all.open_rooms += own.open_rooms;
      all.is_released |= own.is_released;
      all.pause = std::min(all.pause, own.pause);
      requests_awaiting_pages += own.awaits_pages ? own.running_requests + own.waiting_requests : 0;
    }
    all.awaits_pages = requests_awaiting_pages > 0 &&
                       requests_awaiting_pages == all.running_requests + all.waiting_requests;
    return all;
  }

 private:
  // Negative if the balancer is to choose.
  int by_room(const std::vector<Generation>& generations) const {
    const bool has_room = follows_rooms_ && !generations.empty() && generations.front().room;
    return has_room ? static_cast<int>(generations.front().room->number % info_.replicas) : -1;
  }

  int assign(int routed, std::span<const Balancer::Trail> trails, Balancer::Load added) {
    const std::scoped_lock lock(mutex_);
    const int replica = routed >= 0 ? routed : balancer_.choose(trails, loads_);
    balancer_.remember(replica, trails);
    loads_[replica].requests += added.requests;
    loads_[replica].tokens += added.tokens;
    return replica;
  }

  void release(int replica, Balancer::Load ended) {
    const std::scoped_lock lock(mutex_);
    loads_[replica].requests -= ended.requests;
    loads_[replica].tokens -= ended.tokens;
  }

  ChunkSink watched(ChunkSink sink, int replica, Balancer::Load load) {
    return [this, sink = std::move(sink), replica, load](Chunk chunk) {
      chunk.replica = replica;
      if (chunk.finish) {
        release(replica, load);
      }
      sink(std::move(chunk));
    };
  }

  ModelInfo info_;
  bool follows_rooms_;
  std::mutex mutex_;  // of the next two
  Balancer balancer_;
  std::vector<Balancer::Load> loads_;
  std::unique_ptr<LiveWeights> weights_;
  Engines engines_;  // last, since they call their sinks as they end
};

}  // namespace

std::unique_ptr<Engine> start_replicas(const EngineOptions& options, const EngineFactory& start) {
  const Mesh mesh = mesh_of(options.mesh);
  if (mesh.schedulers() == 1) {
    return start(0, nullptr);
  }
  std::vector<std::future<std::unique_ptr<Engine>>> starting(mesh.schedulers());
  std::shared_ptr<Lockstep> lockstep;
  for (int index = 0; index < mesh.schedulers(); ++index) {
    if (mesh.attention_groups > 1 && index % mesh.attention_groups == 0) {
      lockstep = std::make_shared<Lockstep>(mesh.attention_groups);
    }
    starting[index] = std::async(std::launch::async, start, index, lockstep);
  }
  Engines engines(starting.size());
  std::ranges::transform(starting, engines.begin(), [](auto& engine) { return engine.get(); });
  return std::make_unique<Replicas>(std::move(engines), options);
}

}  // namespace sapwood

#include "engine/hosts/hosts.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "base/version.h"
#include "engine/hosts/transports.h"
#include "engine/setup/backends.h"
#include "engine/setup/crews.h"
#include "engine/setup/mesh_setup.h"
#include "engine/tiers/tier_commons.h"
#include "layers/vision_settings.h"

namespace sapwood {
namespace {

int mpirun_says(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::atoi(value) : otherwise;
}

// Ranks of a replica must find the same bits, which other kernels would not.
std::string describe_kernels(const Setup& setup) {
  BackendOptions options = setup.executor.backend;
  options.planned_device = BackendOptions::kLocalDevice;
  options.threads = 1;
  const std::string description = backend_for(setup.device).make(options)->description();
  return setup.device == Device::kCuda ? description
                                       : description.substr(description.rfind(' ') + 1);
}

// What decides how ranks run a plan and what they send each other, by the name that a user knows.
Json shared_settings(const Setup& setup) {
  const ExecutorOptions& executor = setup.executor;
  const BackendOptions& backend = executor.backend;
  const Mesh& mesh = executor.mesh;
  const SpeculationOptions draft = executor.speculation.value_or(SpeculationOptions());
  const AdaptationOptions lora = executor.adaptation.value_or(AdaptationOptions());
  return Json::object({
      {"the version of Sapwood", version()},
      {"--device", backend_for(setup.device).name},
      {setup.device == Device::kCuda ? "the model of GPU" : "the instruction set",
       mesh.replica_ranks() > 1 ? describe_kernels(setup) : ""},
      {"--tp-size", mesh.tensor_ranks},
      {"--pp-size", mesh.stages},
      {"--dp-size", mesh.replicas},
      {"--ep-size", mesh.expert_groups},
      {"--attn-dp-size", mesh.attention_groups},
      {"--dcp-size", mesh.context_ranks},
      {"--moe-a2a-backend or --deepep-mode", static_cast<int>(mesh.traffic.dispatch)},
      {"--deepep-max-dispatch-tokens", mesh.traffic.capacity_tokens},
      {"--enable-quantized-dispatch", mesh.traffic.quantizes_tokens},
      {"--enable-two-batch-overlap", mesh.traffic.overlaps_two_batches},
      {"--tbo-token-distribution-threshold", mesh.traffic.least_batch_share},
      {"--pp-micro-batch-tokens", executor.micro_batch_tokens},
      {"--dtype", dtype_name(backend.dtype)},
      {"--kv-cache-dtype", static_cast<int>(backend.cache_code)},
      {"--page-size", backend.page_tokens},
      {"--max-running-requests", backend.max_rows},
      {"--chunked-prefill-size", backend.max_tokens},
      {"--context-length", backend.context_tokens},
      {"--enable-deterministic-inference", backend.deterministic},
      {"--enable-cpu-graph", executor.graphs_on_host ? executor.max_graph_rows : 0},
      {"--cuda-graph-max-bs", setup.device == Device::kCuda ? executor.max_graph_rows : 0},
      {"--speculative-*", Json::array({draft.largest.depth, draft.largest.breadth,
                                       draft.largest.width, draft.adapts, draft.longest_match})},
      {"--max-lora-rank", lora.max_rank},
      {"--max-device-loras", lora.device_adapters},
      {"--lora-target-modules", Json::array_of(lora.targets)},
      {"the tokens of the largest image",
       executor.vision ? executor.vision->max_picture_tokens : 0},
  });
}

class JoinedHosts final : public Hosts {
 public:
  JoinedHosts(const EngineOptions& options, std::unique_ptr<Transport> transport)
      : options_(options),
        network_(std::move(transport), Network::Seconds(options.mesh.hosts.timeout_seconds),
                 [this](const std::string& reason) { open_.fail(reason); }) {
    options_.tiers.commons = std::make_shared<TierCommons>();  // so that crews share one digest
    options_.skip_tokenizer |= network_.index() > 0;
    or_fail([&] {
      files_ = ModelFiles::open(options_);
      if (files_.is_encoder()) {
        throw StartupError("an encoder runs in one process");
      }
      compare_settings();
      crews_ = std::make_shared<Crews>(options_, files_, &network_, &open_);
    });
  }

  std::unique_ptr<Engine> lead() override {
    std::unique_ptr<Engine> engine;
    or_fail([&] { engine = start_engine(options_, files_, crews_); });
    return engine;
  }

  void follow(const std::function<void()>& on_loaded) override {
    std::vector<int> own;
    for (int crew = 0; crew < files_.setup->executor.mesh.schedulers(); ++crew) {
      if (std::ranges::count(crews_->ranks().hosts_of(crew), network_.index()) > 0) {
        own.push_back(crew);
      }
    }
    std::atomic<size_t> loading = own.size();
    const auto count_down = [&] {
      if (--loading == 0) {
        log_info("node {} has loaded its ranks, and follows node 0", network_.index());
        on_loaded();
      }
    };
    std::vector<std::jthread> threads(own.size());
    std::ranges::transform(own, threads.begin(), [&](int crew) {
      return std::jthread(
          [&, crew] { or_fail([&] { crews_->follow(crew, files_, count_down); }); });
    });
  }

 private:
  void or_fail(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      network_.fail(format("node {} cannot serve: {}", network_.index(), error.what()));
    }
  }

  // The first sends no order before it has seen the settings of all.
  void compare_settings() {
    Json ours = shared_settings(*files_.setup);
    // It also sets the pace of a host's pulse, which a less patient one would take for silence.
    ours.set("--dist-timeout", options_.mesh.hosts.timeout_seconds);
    if (network_.index() > 0) {
      network_.send(0, {Topic::Kind::kSettings}, wire::Writer(ours.dump()).bytes());
      return;
    }
    for (int host = 1; host < network_.hosts(); ++host) {
      wire::Reader message(network_.receive(host, {Topic::Kind::kSettings}));
      const Json theirs = *Json::parse(message.read<std::string>());
      for (const auto& [name, value] : ours.as_object()) {
        if (theirs[name] != value) {
          throw StartupError("node {} differs in {}: it has {}, not {}", host, name,
                             theirs[name].dump(), value.dump());
        }
      }
    }
  }

  EngineOptions options_;
  OpenRequests open_;
  Network network_;
  ModelFiles files_;
  std::shared_ptr<Crews> crews_;
};

}  // namespace

HostOptions find_hosts(HostOptions options) {
  const int processes = mpirun_says("OMPI_COMM_WORLD_SIZE", 1);
  if (processes > 1 && options.hosts == 1 && options.meeting_address.empty()) {
    options.hosts = processes;
    options.index = mpirun_says("OMPI_COMM_WORLD_RANK", 0);
    options.by_mpi = true;
    options.machine_hosts = mpirun_says("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
    options.machine_index = mpirun_says("OMPI_COMM_WORLD_LOCAL_RANK", 0);
  }
  return options;
}

std::unique_ptr<Hosts> Hosts::join(const EngineOptions& options) {
  const HostOptions& hosts = options.mesh.hosts;
  choose_mesh(options);  // a mistake should not wait for the others
  if (!hosts.by_mpi && hosts.meeting_address.empty()) {
    throw StartupError("--nnodes above 1 needs --dist-init-addr");
  }
  return std::make_unique<JoinedHosts>(
      options, hosts.by_mpi ? meet_by_mpi() : meet_by_tcp(hosts, options.tiers.peer.secret));
}

}  // namespace sapwood

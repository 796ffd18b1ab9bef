// The flags that divide a model between ranks, and place the ranks on hosts.
#include <memory>

#include "cli/settings.h"
#include "engine/setup/expert_setup.h"
#include "engine/setup/mesh_setup.h"

namespace sapwood::cli {
namespace {

constexpr int kMaxRanks = 256;

// Two flags decide `target` together, in either order.
struct DispatchChoice {
  bool is_all_to_all = false;
  Dispatch mode = Dispatch::kByStep;
};

Binding deciding(Dispatch& target, const std::shared_ptr<DispatchChoice>& choice, Binding binding) {
  binding.assign = [&target, choice, choose = binding.assign](std::string_view word) {
    Status chosen = choose(word);
    target = choice->is_all_to_all ? choice->mode : Dispatch::kGather;
    return chosen;
  };
  return binding;
}

// Reports a size as it comes out, since other flags may imply it.
Binding mesh_size(int& target, const MeshOptions& options, int Mesh::* size) {
  Binding binding = bind::integer(target, 1, kMaxRanks);
  binding.value = [&options, size] { return Json(mesh_of(options).*size); };
  return binding;
}

Binding group_for_each_rank(int& groups) {
  const auto assign = [&groups](std::string_view /*word*/) -> Status {
    groups = kGroupForEachRank;
    return Ok{};
  };
  return {"", assign, [&groups] { return Json(groups == kGroupForEachRank); }};
}

Binding integer_list(std::vector<int>& target, int highest) {
  const auto assign = [&target, highest](std::string_view word) -> Status {
    const Result<int64_t> number = bind::parse_integer(word, 0, highest);
    if (!number) {
      return number.error();
    }
    target.push_back(static_cast<int>(*number));
    return Ok{};
  };
  const auto value = [&target] { return target.empty() ? Json() : Json::array_of(target); };
  return {"N...", assign, value, [&target] { target.clear(); }};
}

}  // namespace

// clang-format off

FlagGroup mesh_flags(Settings& settings) {
  MeshOptions& mesh = settings.engine.mesh;
  ExpertTraffic& traffic = mesh.traffic;
  const auto choice = std::make_shared<DispatchChoice>();
  return {"Ranks", {
    {"tp-size tensor-parallel-size", bind::integer(mesh.tensor_ranks, 1, kMaxRanks),
     "Ranks that divide every layer."},
    {"pp-size pipeline-parallel-size", bind::integer(mesh.stages, 1, kMaxRanks),
     "Stages, each of which has --tp-size ranks and a run of the layers."},
    {"pp-micro-batch-tokens", bind::integer(mesh.micro_batch_tokens, 4, 1 << 20),
     "Stages work at once on parts of a step, each of which has at least this many tokens."},
    {"ep-size expert-parallel-size", mesh_size(mesh.expert_groups, mesh, &Mesh::expert_groups),
     "Groups of a stage's ranks, each of which holds some of the experts. It divides --tp-size."},
    {"enable-ep-moe", group_for_each_rank(mesh.expert_groups),
     "Set --ep-size to --tp-size."},
    {"attn-dp-size", mesh_size(mesh.attention_groups, mesh, &Mesh::attention_groups),
     "Groups of a stage's ranks, each with its own requests and cache. It divides --tp-size."},
    {"dcp-size decode-context-parallel-size", bind::integer(mesh.context_ranks, 1, kMaxRanks),
     "Ranks that divide the cached positions of a key-value head between them."},
    {"dp-size data-parallel-size", bind::integer(mesh.replicas, 1, kMaxRanks),
     "Replicas of the model, each with its own ranks and cache."},
    {"enable-dp-attention", bind::toggle(mesh.replicas_share_experts),
     "Read --dp-size as --attn-dp-size."},
    {"load-balance-method",
     bind::choice(mesh.balancing, {{"auto cache_aware", Balancing::kCacheAware},
                                   {"round_robin", Balancing::kRoundRobin},
                                   {"total_requests shortest_queue", Balancing::kRequests},
                                   {"total_tokens minimum_tokens", Balancing::kTokens},
                                   {"follow_bootstrap_room", Balancing::kBootstrapRoom}}),
     "Which replica takes a request. Auto weighs cached prefixes against load."},
    {"moe-a2a-backend",
     deciding(traffic.dispatch, choice,
              bind::choice(choice->is_all_to_all,
                           {{"none", false}, {"deepep mooncake nixl mori flashinfer", true}})),
     "Whether every rank sees every token, or tokens go only to the ranks of their experts. That "
     "makes --tp-size the default of --ep-size."},
    {"enable-deepep-moe", deciding(traffic.dispatch, choice, bind::toggle(choice->is_all_to_all)),
     "The same as --moe-a2a-backend deepep."},
    {"deepep-mode",
     deciding(traffic.dispatch, choice,
              bind::choice(choice->mode, {{"auto", Dispatch::kByStep},
                                          {"normal", Dispatch::kExactCounts},
                                          {"low_latency", Dispatch::kFixedCapacity}})),
     "How they go: by exact counts, or in buffers of a fixed size. Auto counts if a step has a "
     "prompt."},
    {"deepep-max-dispatch-tokens", bind::integer(traffic.capacity_tokens, 1, 1 << 20),
     "The tokens that a rank may send at a time with such buffers."},
    {"enable-quantized-dispatch", bind::toggle(traffic.quantizes_tokens),
     "Send tokens to FP8 experts as FP8 and to FP4 experts as FP4, which rounds them."},
    {"enable-two-batch-overlap", bind::toggle(traffic.overlaps_two_batches),
     "Split each step in two, so that one half computes while the other's tokens travel."},
    {"tbo-token-distribution-threshold", bind::number(traffic.least_batch_share, 0, 0.5),
     "The least share of a step's tokens in either half. Below it, a sequence is cut."},
    {"nnodes", bind::integer(mesh.hosts.hosts, 1, kMaxRanks),
     "Processes that hold equal runs of the ranks. Under mpirun, its own count."},
    {"node-rank", bind::integer(mesh.hosts.index, 0, kMaxRanks - 1),
     "Which of them this is. The first takes the requests."},
    {"dist-init-addr", bind::text(mesh.hosts.meeting_address, "HOST:PORT"),
     "Where the first of them listens for the others."},
    {"dist-timeout", bind::number(mesh.hosts.timeout_seconds, 0.1, 86'400),
     "Seconds of silence after which a process counts as dead, and all end."},
    {"gpu-id-step", bind::integer(mesh.gpu_step, 0, 1023),
     "From one rank's GPU to the next one's, after --base-gpu-id. With 0, all share that GPU."},
    {"gpu-link",
     bind::choice(mesh.gpu_link,
                  {{"auto", GpuLink::kAuto}, {"nccl", GpuLink::kNccl}, {"peer", GpuLink::kPeer}}),
     "What carries tensors between ranks on GPUs. Auto is NCCL, or peer if ranks share a GPU."},
    {"numa-node", integer_list(mesh.hosts.numa_nodes, 1023),
     "The NUMA node of each rank of this process, to which its threads and memory are bound."},
  }};
}

// clang-format on

}  // namespace sapwood::cli

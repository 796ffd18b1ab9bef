// The ranks that serve a model, and one rank's place among them. It is passed in, never global.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"

namespace sapwood {

// A run of indices.
struct Portion {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  friend constexpr bool operator==(const Portion&, const Portion&) = default;
};

// One of several ranks that divide something between them.
struct Peer {
  int index = 0;
  int peers = 1;

  // Its portion of `total`, in whole units, of which the last may be short. With fewer units than
  // peers, neighbours get the same one.
  constexpr Portion portion(int64_t total, int64_t unit = 1) const {
    const int64_t units = ceil_div(total, unit);
    const int64_t first = index * units / peers;
    const int64_t end = std::max((index + 1) * units / peers, first + 1);
    return {static_cast<int>(first * unit),
            static_cast<int>(std::min(end * unit, total) - first * unit)};
  }
};

// Evenly spaced ranks of a replica, which work on something together.
struct Team {
  int first = 0;
  int stride = 1;
  int size = 1;

  constexpr int index_of(int rank) const { return (rank - first) / stride; }
  constexpr int rank_at(int index) const { return first + index * stride; }
  friend constexpr bool operator==(const Team&, const Team&) = default;
};

// How tokens reach experts that other ranks hold.
enum class Dispatch : uint8_t {
  kGather,         // every rank sees every token
  kExactCounts,    // all to all, after an exchange of counts
  kFixedCapacity,  // all to all, in buffers whose size does not depend on the routing
  kByStep,         // exact counts if any rank has a prompt to read, else fixed capacity
};

struct ExpertTraffic {
  Dispatch dispatch = Dispatch::kGather;
  int capacity_tokens = 128;      // that one rank may send at a time with kFixedCapacity
  bool quantizes_tokens = false;  // to the format that a checkpoint gives its experts' inputs
  bool overlaps_two_batches = false;
  double least_batch_share = 0.48;  // a more uneven split cuts a sequence instead
};

struct Mesh {
  int replicas = 1;          // each has all of the model
  int stages = 1;            // of a replica; each holds a run of the layers
  int tensor_ranks = 1;      // of a stage, which divide each of its layers
  int attention_groups = 1;  // of those ranks; each has its own requests and cache
  int context_ranks = 1;     // neighbours in such a group, which divide the cached positions
  int expert_groups = 1;     // of a stage's ranks; each holds some of the routed experts
  int stage = 0;
  int rank = 0;  // within its stage
  ExpertTraffic traffic{};

  constexpr int replica_ranks() const { return stages * tensor_ranks; }
  constexpr int attention_ranks() const { return tensor_ranks / attention_groups; }
  constexpr int group_ranks() const { return tensor_ranks / expert_groups; }
  constexpr int devices() const { return replicas * replica_ranks(); }
  constexpr int schedulers() const { return replicas * attention_groups; }
  constexpr bool is_divided() const { return tensor_ranks > 1; }
  constexpr bool is_last_stage() const { return stage == stages - 1; }

  constexpr int replica_rank() const { return stage * tensor_ranks + rank; }
  constexpr Mesh at(int replica_rank) const {
    Mesh other = *this;
    other.stage = replica_rank / tensor_ranks;
    other.rank = replica_rank % tensor_ranks;
    return other;
  }

  constexpr Peer among_stages() const { return {stage, stages}; }
  constexpr Peer in_stage() const { return {rank, tensor_ranks}; }
  constexpr Peer among_attention_groups() const {
    return {rank / attention_ranks(), attention_groups};
  }
  constexpr Peer in_attention_group() const {
    return {rank % attention_ranks(), attention_ranks()};
  }
  constexpr Peer in_context() const { return {rank % context_ranks, context_ranks}; }
  constexpr Peer among_expert_groups() const { return {rank / group_ranks(), expert_groups}; }
  constexpr Peer in_expert_group() const { return {rank % group_ranks(), group_ranks()}; }

  // The aligned run of `size` ranks that holds this one.
  constexpr Team neighbours(int size) const { return {replica_rank() / size * size, 1, size}; }
  // This rank, and those at its place in the stage's other runs of `size`.
  constexpr Team counterparts(int size) const {
    return {stage * tensor_ranks + rank % size, size, tensor_ranks / size};
  }
  // This rank, and those at its place in the other stages.
  constexpr Team pipeline() const { return {rank, tensor_ranks, stages}; }
};

}  // namespace sapwood

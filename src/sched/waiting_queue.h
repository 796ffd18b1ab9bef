// The requests that have no slot, and the order in which the policy offers them one.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "sched/options.h"
#include "sched/paged_cache.h"
#include "sched/sequence.h"

namespace sapwood {

class WaitingQueue {
 public:
  // A policy sees only this many of the oldest requests, so a long queue does not slow a step.
  static constexpr int kCandidates = 128;
  // A request that this many later arrivals have passed is no longer subject to the policy.
  static constexpr int kMostOvertakes = 256;

  WaitingQueue(SchedulePolicy policy, uint64_t seed) : policy_(policy), seed_(seed) {}

  int size() const { return static_cast<int>(sequences_.size()); }
  void add(Sequence& sequence) { sequences_.emplace(place_of(sequence), &sequence); }
  void remove(const Sequence& sequence) { sequences_.erase(place_of(sequence)); }
  void remove_admitted(const Sequence& sequence);

  Sequence& first() const { return *sequences_.begin()->second; }

  // Best first. Within each priority: retracted requests, those overtaken too often, and then the
  // policy's choice.
  std::vector<Sequence*> candidates(const PagedCache& cache) const;

 private:
  using Place = std::tuple<int64_t, bool, int64_t>;

  static Place place_of(const Sequence& sequence) {
    return {-sequence.request.priority, sequence.retractions == 0, sequence.arrival};
  }

  void apply_policy(std::span<Sequence*> peers, const PagedCache& cache) const;

  SchedulePolicy policy_;
  uint64_t seed_;
  std::map<Place, Sequence*> sequences_;
};

}  // namespace sapwood

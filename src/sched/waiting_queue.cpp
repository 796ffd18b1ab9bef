#include "sched/waiting_queue.h"

#include <algorithm>
#include <span>

#include "base/arithmetic.h"

namespace sapwood {
namespace {

using Candidates = std::span<Sequence*>;

// Largest key first. Ties stay in the order of arrival.
void sort_by(Candidates candidates, const auto& key) {
  std::stable_sort(candidates.begin(), candidates.end(),
                   [&](const Sequence* a, const Sequence* b) { return key(*a) > key(*b); });
}

NodeId node_at(const Sequence& sequence, size_t depth) {
  return depth < sequence.path.nodes.size() ? sequence.path.nodes[depth] : NodeId();
}

// The number of leading nodes that all the paths share. Paths that part never meet again.
size_t common_depth(Candidates candidates) {
  const std::vector<NodeId>& first = candidates[0]->path.nodes;
  auto end = first.end();
  for (const Sequence* other : candidates) {
    end = std::partition_point(first.begin(), end, [&](const NodeId& node) {
      return node == node_at(*other, &node - first.data());
    });
  }
  return end - first.begin();
}

// Depth first through the tree. At each fork, the branch that more candidates take comes first,
// and those whose match ends at the fork come last.
void sort_by_branch_weight(Candidates candidates) {
  std::vector<Candidates> subtrees = {candidates};
  while (!subtrees.empty()) {
    const Candidates subtree = subtrees.back();
    subtrees.pop_back();
    if (subtree.size() < 2) {
      continue;
    }
    const size_t depth = common_depth(subtree);
    std::map<NodeId, std::pair<int, int64_t>> ranks;  // weight, then the earliest arrival
    for (const Sequence* sequence : subtree) {
      const NodeId branch = node_at(*sequence, depth);
      ranks.try_emplace(branch, 0, -sequence->arrival).first->second.first += branch.valid();
    }
    sort_by(subtree, [&](const Sequence& sequence) { return ranks[node_at(sequence, depth)]; });
    for (size_t start = 0; start < subtree.size() && node_at(*subtree[start], depth).valid();) {
      subtrees.push_back(subtree.subspan(start, ranks[node_at(*subtree[start], depth)].first));
      start += subtrees.back().size();
    }
  }
}

}  // namespace

void WaitingQueue::remove_admitted(const Sequence& sequence) {
  auto entry = sequences_.begin();
  for (; entry->second != &sequence; ++entry) {
    ++entry->second->overtaken;
  }
  sequences_.erase(entry);
}

std::vector<Sequence*> WaitingQueue::candidates(const PagedCache& cache) const {
  std::vector<Sequence*> oldest;
  oldest.reserve(kCandidates);
  for (auto entry = sequences_.begin(); entry != sequences_.end() && oldest.size() < kCandidates;
       ++entry) {
    oldest.push_back(entry->second);
  }
  for (auto peers = oldest.begin(); peers != oldest.end();) {
    const auto end = std::partition_point(peers, oldest.end(), [&](const Sequence* sequence) {
      return sequence->request.priority == (*peers)->request.priority;
    });
    apply_policy({peers, end}, cache);
    peers = end;
  }
  return oldest;
}

void WaitingQueue::apply_policy(Candidates peers, const PagedCache& cache) const {
  const auto is_overdue = [](const Sequence* sequence) {
    return sequence->retractions > 0 || sequence->overtaken >= kMostOvertakes;
  };
  const Candidates rest(std::find_if_not(peers.begin(), peers.end(), is_overdue), peers.end());
  if (policy_ == SchedulePolicy::kLongestPrefix || policy_ == SchedulePolicy::kHeaviestBranch) {
    for (Sequence* sequence : rest) {
      cache.match(*sequence);
    }
  }
  switch (policy_) {
    case SchedulePolicy::kFirstCome:
      break;
    case SchedulePolicy::kLongestPrefix:
      sort_by(rest, [](const Sequence& sequence) { return sequence.path.pages(); });
      break;
    case SchedulePolicy::kRandom:
      sort_by(rest, [&](const Sequence& sequence) { return random_bits(seed_, sequence.arrival); });
      break;
    case SchedulePolicy::kHeaviestBranch:
      sort_by_branch_weight(rest);
      break;
    case SchedulePolicy::kLongestOutput:
      sort_by(rest, [](const Sequence& sequence) { return sequence.request.max_new_tokens; });
      break;
  }
}

}  // namespace sapwood

#include "engine/weights/replica_weights.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace sapwood {
namespace {

class ReplicaWeights final : public LiveWeights {
 public:
  explicit ReplicaWeights(std::vector<LiveWeights*> replicas) : replicas_(std::move(replicas)) {}

  Result<int> update(const WeightUpdate& update) override {
    std::once_flag accepted;
    WeightUpdate each = update;
    if (update.on_accepted) {
      each.on_accepted = [&] { std::call_once(accepted, update.on_accepted); };
    }
    std::atomic<int> paused_requests = 0;
    const Status updated = change_all([&](LiveWeights& replica) -> Status {
      const Result<int> paused = replica.update(each);
      paused_requests += paused ? *paused : 0;
      return paused ? Status(Ok{}) : paused.error();
    });
    return updated ? Result<int>(paused_requests) : updated.error();
  }

  Status set_version(const std::string& version) override {
    return change_all([&](LiveWeights& replica) { return replica.set_version(version); });
  }

  Status release(MemoryKinds kinds) override {
    return change_all([&](LiveWeights& replica) { return replica.release(kinds); });
  }

  Status resume(MemoryKinds kinds) override {
    return change_all([&](LiveWeights& replica) { return replica.resume(kinds); });
  }

  Result<uint64_t> checksum() override {
    std::atomic<uint64_t> sum = 0;
    const Status summed = change_all([&](LiveWeights& replica) -> Status {
      const Result<uint64_t> own = replica.checksum();
      sum += own ? *own : 0;
      return own ? Status(Ok{}) : own.error();
    });
    return summed ? Result<uint64_t>(sum) : summed.error();
  }

  WeightsState state() const override { return replicas_.front()->state(); }

 private:
  // At the same time, so that each holds back the requests that come from now on.
  Status change_all(const std::function<Status(LiveWeights&)>& change) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      return change_under_way();
    }
    std::vector<std::future<Status>> changes(replicas_.size());
    std::ranges::transform(replicas_, changes.begin(), [&](LiveWeights* replica) {
      return std::async(std::launch::async, change, std::ref(*replica));
    });
    std::vector<std::string> failed;
    std::optional<Error> error;
    for (size_t replica = 0; replica < changes.size(); ++replica) {
      if (const Status changed = changes[replica].get(); !changed) {
        failed.push_back(std::to_string(replica));
        error = changed.error();
      }
    }
    if (error && failed.size() < replicas_.size()) {
      return invalid("all replicas have changed but {}: {}", join(failed, ", "), error->message);
    }
    return error ? Status(*error) : Ok{};
  }

  std::vector<LiveWeights*> replicas_;
  std::mutex mutex_;  // held throughout a change
};

}  // namespace

std::unique_ptr<LiveWeights> join_weights(std::span<const std::unique_ptr<Engine>> replicas) {
  std::vector<LiveWeights*> all(replicas.size());
  std::ranges::transform(replicas, all.begin(), [](auto& replica) { return replica->weights(); });
  return all.front() != nullptr ? std::make_unique<ReplicaWeights>(std::move(all)) : nullptr;
}

}  // namespace sapwood

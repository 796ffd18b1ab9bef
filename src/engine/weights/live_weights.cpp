#include "engine/weights/live_weights.h"

#include <chrono>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/ref/host_limits.h"
#include "base/log.h"
#include "engine/loop.h"
#include "engine/setup/assembly.h"
#include "engine/setup/crews.h"
#include "engine/tiers/model_identity.h"
#include "engine/tiers/tier_commons.h"
#include "engine/tiers/tiered_cache.h"
#include "engine/weights/weights_room.h"
#include "exec/adapters/device_adapters.h"

namespace sapwood {
namespace {

// What must be free beside a second model, for the driver and the loader.
constexpr int64_t kSpareBytes = int64_t{2} << 30;

// The size and the time of each file.
using Stamps = std::vector<std::pair<int64_t, int64_t>>;

Stamps stamp(const Checkpoint& checkpoint) {
  Stamps stamps;
  for (const std::shared_ptr<const File>& file : checkpoint.files()) {
    stamps.emplace_back(file->bytes(), file->modified_nanoseconds());
  }
  return stamps;
}

// Open files, which can be read again even if they have been deleted or replaced since.
struct Weights {
  bool is_overwritten() const { return has_other_values || stamp(*checkpoint) != stamps; }

  EngineOptions options;
  ModelFiles files;
  std::shared_ptr<const Checkpoint> checkpoint;
  Stamps stamps = stamp(*checkpoint);
  std::optional<Fingerprint> fingerprint{};  // until the tiers have it
  uint64_t checksum = 0;                     // as they last lay on the device
  bool has_other_values = false;             // than then, which the stamps did not show
};

StartupError overwritten(const Weights& weights) {
  return StartupError("the files in {} have been overwritten", weights.files.folder.string());
}

// The ranks on a host share its memory. A GPU tells each rank its own part.
bool has_room_for_another(const Backend& backend, const ExecutorOptions& options) {
  const DeviceMemory memory = backend.memory();
  const int ranks = backend.is_host() ? options.mesh.devices() / options.machines : 1;
  const int64_t taken_bytes = ranks * memory.allocated_bytes;
  const int64_t free_bytes =
      backend.is_host() ? ref::host_memory().free_bytes : memory.free_bytes - kSpareBytes;
  return taken_bytes < free_bytes &&
         2.0 * taken_bytes <= options.memory_fraction.value_or(1) * memory.total_bytes;
}

class EngineWeights final : public LiveWeights {
 public:
  EngineWeights(const EngineOptions& options, const ModelFiles& files, ComputeParts& parts,
                Mailbox& mailbox, Lockstep* groups)
      : mailbox_(mailbox),
        groups_(groups),
        parts_(parts),
        setup_(parts.setup),
        room_(parts, files.description, *parts.weights),
        pages_(parts.executor->limits().pages),
        weights_{options, files, std::move(parts.weights)},
        state_{options.source.model_path, options.weight_version} {
    if (const DeviceAdapters* adapters = parts.executor->adapters()) {
      adapter_shape_ = adapters->shape();
    }
  }

  Result<int> update(const WeightUpdate& update) override;
  Status set_version(const std::string& version) override;
  Status release(MemoryKinds kinds) override;
  Status resume(MemoryKinds kinds) override;
  Result<uint64_t> checksum() override;

  WeightsState state() const override {
    const std::scoped_lock lock(state_mutex_);
    return state_;
  }

 private:
  Status exclusively(const std::function<Status()>& change);
  Status take_back(MemoryKinds kinds);
  bool holds_for_all(bool fact) const;
  void together(const std::function<void()>& attempt) const;
  Weights open(EngineOptions options) const;

  // These run on the engine's thread.
  Status replace(Loop& loop, Weights& next);
  void vacate(Loop& loop);
  void unload();
  void load(Weights& weights);
  void reload();
  Status occupy(Loop& loop);
  void name_version(Loop& loop, const std::string& version);

  Mailbox& mailbox_;
  Lockstep* groups_;  // null for a replica's only attention group
  ComputeParts& parts_;

  // What the scheduler, the tiers and the server rely on.
  const Setup setup_;
  const WeightsRoom room_;
  const std::vector<int> pages_;
  std::optional<AdapterShape> adapter_shape_;

  std::mutex change_mutex_;  // for the next two, and held throughout a change
  Weights weights_;
  MemoryKinds released_;

  mutable std::mutex state_mutex_;
  WeightsState state_;
};

Result<int> EngineWeights::update(const WeightUpdate& update) {
  int paused_requests = 0;
  const Status updated = exclusively([&] {
    EngineOptions options = weights_.options;
    options.source.model_path = update.model_path;
    options.source.revision.clear();
    options.load_format = update.load_format.value_or(LoadFormat::kSafetensors);
    std::optional<Weights> next;
    together([&] { next = open(options); });
    if (update.on_accepted) {
      update.on_accepted();
    }
    return mailbox_.perform([&](Loop& loop) {
      const auto began = std::chrono::steady_clock::now();
      Status replaced = replace(loop, *next);
      paused_requests = parts_.scheduler->load().waiting_requests;
      if (replaced) {
        name_version(loop, update.version.value_or(state().version));
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
        log_info("updated the weights in {:.2f} s", took.count());
      }
      return replaced;
    });
  });
  return updated ? Result<int>(paused_requests) : updated.error();
}

Status EngineWeights::set_version(const std::string& version) {
  return exclusively([&] {
    return mailbox_.perform([&](Loop& loop) -> Status {
      name_version(loop, version);
      return Ok{};
    });
  });
}

Status EngineWeights::release(MemoryKinds kinds) {
  return exclusively([&] {
    return mailbox_.perform([&](Loop& loop) -> Status {
      if (kinds.weights || kinds.cache) {
        vacate(loop);
      }
      if (kinds.weights) {
        unload();
      }
      released_ = {released_.weights || kinds.weights, released_.cache || kinds.cache};
      return Ok{};
    });
  });
}

// Only loading shows that files hold other values than before, and a second attempt then takes
// them.
Status EngineWeights::resume(MemoryKinds kinds) {
  return exclusively([&] {
    const bool was_known = weights_.has_other_values;
    const Status resumed = take_back(kinds);
    return !resumed && !was_known && weights_.has_other_values ? take_back(kinds) : resumed;
  });
}

// A trainer may have written over the files in the meantime. They are then the weights to serve.
Status EngineWeights::take_back(MemoryKinds kinds) {
  std::optional<Weights> rewritten;
  if (kinds.weights && released_.weights && !holds_for_all(!weights_.is_overwritten())) {
    log_warning("the checkpoint has been overwritten, so its new weights are loaded");
    together([&] { rewritten = open(weights_.options); });
  }
  return mailbox_.perform([&](Loop& loop) -> Status {
    if (!released_.weights && !released_.cache) {
      return Ok{};
    }
    released_.cache &= !kinds.cache;
    if (rewritten) {
      return replace(loop, *rewritten);
    }
    released_.weights &= !kinds.weights;
    return occupy(loop);
  });
}

Result<uint64_t> EngineWeights::checksum() {
  if (setup_.executor.machines > 1) {
    return invalid("a checksum of the weights is not supported with several nodes");
  }
  uint64_t sum = 0;
  const Status summed = exclusively([&] {
    return mailbox_.perform([&](Loop& /*loop*/) -> Status {
      if (!parts_.executor) {
        return invalid("the weights are released");
      }
      sum = parts_.executor->weight_checksum();
      return Ok{};
    });
  });
  return summed ? Result<uint64_t>(sum) : summed.error();
}

// A change can take long, and each one that waited for another would hold a thread of the server.
Status EngineWeights::exclusively(const std::function<Status()>& change) {
  const std::unique_lock lock(change_mutex_, std::try_to_lock);
  if (!lock) {
    return change_under_way();
  }
  try {
    return change();
  } catch (const StartupError& error) {
    return invalid("{}", error.what());
  }
}

bool EngineWeights::holds_for_all(bool fact) const {
  return groups_ != nullptr ? !groups_->vote(fact ? std::nullopt : std::optional<std::string>(""))
                            : fact;
}

// Throws a StartupError if the attempt does, in this attention group or another.
void EngineWeights::together(const std::function<void()>& attempt) const {
  std::optional<std::string> failure;
  try {
    attempt();
  } catch (const StartupError& error) {
    failure = error.what();
  }
  if (const auto cause = groups_ != nullptr ? groups_->vote(failure) : failure) {
    throw StartupError("{}", *cause);
  }
}

Weights EngineWeights::open(EngineOptions options) const {
  options.tiers.commons = std::make_shared<TierCommons>();  // with no digest of the old weights
  const ModelFiles files = ModelFiles::open_update(options);
  Weights weights{options, files, files.open_weights(options)};
  room_.check(files.description, *weights.checkpoint);
  const std::optional<SpeculationOptions>& speculation = setup_.executor.speculation;
  weights.fingerprint = identify_model(
      options, files, setup_,
      {weights.checkpoint.get(), speculation ? speculation->weights.get() : nullptr});
  return weights;
}

// The old weights stay until the new ones are complete, which load into the room of the cache. If
// that is too small, the way back is through the old files.
Status EngineWeights::replace(Loop& loop, Weights& next) {
  vacate(loop);
  if (parts_.executor &&
      !holds_for_all(has_room_for_another(parts_.executor->backend(), setup_.executor))) {
    log_info("there is no room for both weights, so the old ones are freed first");
    unload();
  }
  try {
    load(next);
  } catch (const StartupError& error) {
    const Status restored = occupy(loop);
    return restored ? invalid("{}", error.what())
                    : invalid("{}; and {}", error.what(), restored.error().message);
  }
  if (parts_.tiers) {
    parts_.tiers->set_fingerprint(*std::exchange(next.fingerprint, std::nullopt));
  }
  weights_ = std::move(next);
  released_.weights = false;
  {
    const std::scoped_lock lock(state_mutex_);
    state_.model_path = weights_.options.source.model_path;
  }
  return occupy(loop);
}

// Leaves no page on the device or the host, and none on its way to or from a store.
void EngineWeights::vacate(Loop& loop) {
  loop.set_executor(nullptr);
  parts_.scheduler->retract_all();
  SAPWOOD_CHECK(parts_.scheduler->flush_cache());
  if (parts_.tiers) {
    parts_.tiers->leave_device(*parts_.scheduler);
  }
  if (parts_.executor) {
    parts_.executor->release_cache();
  }
}

void EngineWeights::unload() {
  if (parts_.executor) {
    weights_.checksum = parts_.executor->weight_checksum();
    parts_.executor.reset();
  }
}

// Files can change and keep their sizes and times. Stored pages and the version would then be taken
// for those of other weights.
void EngineWeights::reload() {
  load(weights_);
  if (!holds_for_all(parts_.executor->weight_checksum() == weights_.checksum)) {
    weights_.has_other_values = true;
    parts_.executor.reset();
    throw overwritten(weights_);
  }
}

// Throws a StartupError, and then has changed nothing.
void EngineWeights::load(Weights& weights) {
  const auto check_files = [&] {
    if (weights.is_overwritten()) {
      throw overwritten(weights);
    }
  };
  std::unique_ptr<Executor> executor;
  together([&] {
    check_files();
    executor = parts_.crews->load(parts_.crew,
                                  {weights.options, weights.files, setup_, *weights.checkpoint},
                                  /*with_cache=*/false);
    check_files();
    if (adapter_shape_ && executor->adapters()->shape() != *adapter_shape_) {
      throw StartupError("its layers have other shapes than the LoRA adapters were loaded for");
    }
  });
  parts_.executor = std::move(executor);
}

// Takes all the memory that is not released, and lets steps run if none is. What cannot be had
// counts as released.
Status EngineWeights::occupy(Loop& loop) {
  try {
    if (!released_.weights && !parts_.executor) {
      reload();
    }
    if (released_.weights || released_.cache) {
      return Ok{};
    }
    together([&] { parts_.executor->restore_cache(pages_); });
  } catch (const StartupError& error) {
    if (parts_.executor) {
      parts_.executor->release_cache();
    }
    (parts_.executor ? released_.cache : released_.weights) = true;
    return invalid("the server's {} released: {}", parts_.executor ? "cache stays" : "weights stay",
                   error.what());
  }
  if (parts_.tiers) {
    parts_.tiers->join_device(*parts_.executor);
  }
  loop.set_executor(parts_.executor.get());
  return Ok{};
}

void EngineWeights::name_version(Loop& loop, const std::string& version) {
  loop.set_weight_version(version);
  const std::scoped_lock lock(state_mutex_);
  state_.version = version;
}

}  // namespace

std::unique_ptr<LiveWeights> LiveWeights::make(const EngineOptions& options,
                                               const ModelFiles& files, ComputeParts& parts,
                                               Mailbox& mailbox, Lockstep* groups) {
  return std::make_unique<EngineWeights>(options, files, parts, mailbox, groups);
}

}  // namespace sapwood

// Replaces a running engine's weights, and gives its memory away for a while.
//
// Both work by building the executor anew, under the same scheduler and tiers. Nothing that the old
// weights computed can so survive on the device, and every format that can be loaded can be
// updated.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "engine/setup/options.h"

namespace sapwood {

class Lockstep;
class Mailbox;
struct ComputeParts;
struct ModelFiles;

struct WeightUpdate {
  std::string model_path;
  std::optional<LoadFormat> load_format;
  std::optional<std::string> version;
  std::function<void()> on_accepted;  // called once the files are known to fit
};

struct MemoryKinds {
  bool weights = false;
  bool cache = false;
};

struct WeightsState {
  std::string model_path;
  std::string version;
};

// The answer to a change that comes during another.
inline Error change_under_way() {
  return invalid("another change to the weights or the memory is under way");
}

// For any thread but the engine's. A change first waits for the requests that came before it,
// unless they are paused, and holds back those that come after it.
class LiveWeights {
 public:
  // For the engine's thread, which alone touches `parts` from then on. With `groups`, every
  // attention group must be asked for the same change, and it succeeds or fails for all.
  static std::unique_ptr<LiveWeights> make(const EngineOptions& options, const ModelFiles& files,
                                           ComputeParts& parts, Mailbox& mailbox, Lockstep* groups);
  virtual ~LiveWeights() = default;

  // Returns how many paused requests will go on under the new weights.
  virtual Result<int> update(const WeightUpdate& update) = 0;
  virtual Status set_version(const std::string& version) = 0;

  // Requests wait for as long as either kind is released.
  virtual Status release(MemoryKinds kinds) = 0;
  virtual Status resume(MemoryKinds kinds) = 0;

  // Of the weights as the devices hold them. It waits for requests as a change does.
  virtual Result<uint64_t> checksum() = 0;

  virtual WeightsState state() const = 0;
};

}  // namespace sapwood

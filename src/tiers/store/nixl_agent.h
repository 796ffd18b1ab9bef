// An agent of NVIDIA's transfer library, NIXL, through the C API of its wheel, opened at run time.
// It knows nothing of pages or stores.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"

namespace sapwood::nixl {

// The values are NIXL's.
enum class Memory : int { kHost, kDevice, kBlock, kObject, kFile };
enum class Direction : int { kRead, kWrite };

// In a file, the address is an offset and the device is a descriptor.
struct Extent {
  uintptr_t address = 0;
  size_t bytes = 0;
  uint64_t device = 0;
};

struct Extents {
  Memory memory = Memory::kHost;
  std::vector<Extent> list;
};

struct AgentOptions {
  std::string library;  // libnixl_capi.so
  std::string name;
  std::string plugin;
  std::vector<std::pair<std::string, std::string>> parameters;  // the plug-in's
  bool is_target = false;  // of other agents' transfers, which a thread of NIXL's then serves
};

// For one thread at a time. It starts no listener of NIXL's, though a plug-in may have its own.
class Agent {
 public:
  // Something of NIXL's that is given back when this ends, which must be before its agent does.
  using Handle = std::shared_ptr<void>;

  static Result<std::unique_ptr<Agent>> create(const AgentOptions& options);

  // Both sides of a transfer must lie within registered extents.
  Result<Handle> register_extents(const Extents& extents);

  // What another agent must know to reach the extents that are registered now.
  Result<std::string> metadata();
  // Takes that of another agent, and gives its name.
  Result<std::string> meet(const std::string& metadata);

  // Moves each local extent from or to the remote one at the same index. `peer` names the agent
  // that has the remote ones, which for storage is this one.
  Result<Handle> start(Direction direction, const Extents& local, const Extents& remote,
                       const std::string& peer);

  // Drives the transfer on, and tells whether it has ended. After an error, parts of it may be in
  // flight until the agent ends.
  Result<bool> poll(const Handle& transfer);

  const std::string& name() const { return name_; }

 private:
  struct Api;

  Handle describe(const Extents& extents) const;

  std::shared_ptr<const Api> api_;
  std::string name_;
  Handle agent_;
  Handle backend_;
};

}  // namespace sapwood::nixl

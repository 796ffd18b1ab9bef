// The file back end with its bytes moved by one of NIXL's plug-ins for files.
#include <fcntl.h>

#include <mutex>
#include <thread>

#include "tiers/store/file.h"
#include "tiers/store/nixl_agent.h"

namespace sapwood::store {
namespace {

using nixl::Agent;
using nixl::Direction;
using nixl::Extents;

Status wait_for(Agent& agent, const Agent::Handle& transfer) {
  constexpr int kEagerPolls = 16;  // cached files are done by then
  for (int polls = 0;; ++polls) {
    const Result<bool> ended = agent.poll(transfer);
    if (!ended) {
      return ended.error();
    }
    if (*ended) {
      return Ok{};
    }
    if (polls >= kEagerPolls) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

Status transfer(Agent& agent, Direction direction, std::span<const OpenPage> pages) {
  Extents in_memory{nixl::Memory::kHost};
  Extents in_files{nixl::Memory::kFile};
  Extents whole_files{nixl::Memory::kFile};
  for (const OpenPage& open : pages) {
    const auto file = static_cast<uint64_t>(open.file.number());
    size_t offset = 0;
    for (const std::span<std::byte> range : open.page->ranges) {
      in_memory.list.push_back({reinterpret_cast<uintptr_t>(range.data()), range.size()});
      in_files.list.push_back({offset, range.size(), file});
      offset += range.size();
    }
    whole_files.list.push_back({0, offset, file});
  }
  const Result<Agent::Handle> memory = agent.register_extents(in_memory);
  const Result<Agent::Handle> files = agent.register_extents(whole_files);
  if (!memory || !files) {
    return memory ? files.error() : memory.error();
  }
  const Result<Agent::Handle> started = agent.start(direction, in_memory, in_files, agent.name());
  return started ? wait_for(agent, *started) : started.error();
}

// Each thread borrows an agent of its own. One whose transfer has failed is ended, because only
// that waits for what the transfer has left in flight.
class NixlMover final : public FileMover {
 public:
  explicit NixlMover(nixl::AgentOptions options) : options_(std::move(options)) {
    Result<std::unique_ptr<Agent>> first = Agent::create(options_);
    if (!first) {
      throw StartupError("{}", first.error().message);
    }
    idle_.push_back(*std::move(first));
  }

  Status read(std::span<const OpenPage> pages) override { return move(Direction::kRead, pages); }

  Status write(std::span<const OpenPage> pages) override {
    // NIXL takes a short write for a whole one, so a full disk must show before it starts.
    for (const OpenPage& open : pages) {
      if (fallocate(open.file.number(), 0, 0, open.page->bytes()) != 0 && errno != EOPNOTSUPP) {
        return Error{last_error()};
      }
    }
    return move(Direction::kWrite, pages);
  }

 private:
  Result<std::unique_ptr<Agent>> take_agent() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) {
      return Agent::create(options_);
    }
    std::unique_ptr<Agent> agent = std::move(idle_.back());
    idle_.pop_back();
    return agent;
  }

  Status move(Direction direction, std::span<const OpenPage> pages) {
    Result<std::unique_ptr<Agent>> agent = take_agent();
    Status status = agent ? transfer(**agent, direction, pages) : agent.error();
    if (status) {
      for (const OpenPage& open : pages) {
        *open.outcome = Outcome::kDone;
      }
      const std::scoped_lock lock(mutex_);
      idle_.push_back(*std::move(agent));
    }
    return status;
  }

  nixl::AgentOptions options_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Agent>> idle_;
};

}  // namespace

std::unique_ptr<Medium> open_nixl(Settings& settings, const SharedMemory&) {
  const FolderOptions folder = FolderOptions::read(settings, read_storage_path(settings));
  nixl::AgentOptions agent{.library = settings.text("library", "libnixl_capi.so"),
                           .name = "sapwood-store",
                           .plugin = settings.text("plugin", "POSIX")};
  const Json parameters = settings.object("plugin_parameters");
  settings.finish();
  if (agent.plugin != "POSIX" && agent.plugin != "GDS" && agent.plugin != "GDS_MT") {
    throw StartupError("plugin must be one for files, POSIX, GDS or GDS_MT, not {}", agent.plugin);
  }
  for (const auto& [name, value] : parameters.as_object()) {
    agent.parameters.emplace_back(name, value.is_string() ? value.as_string() : value.dump());
  }
  return make_file_medium(folder, std::make_unique<NixlMover>(std::move(agent)));
}

}  // namespace sapwood::store

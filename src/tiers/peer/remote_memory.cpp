#include "tiers/peer/remote_memory.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <optional>
#include <random>
#include <thread>
#include <utility>

namespace sapwood::peer {
namespace {

using Clock = std::chrono::steady_clock;
using nixl::Agent;

constexpr std::chrono::seconds kStallTime(10);
// A prefill server that restarts has other metadata, and its old route is never used again.
constexpr std::chrono::minutes kIdleTime(10);

struct OpenPool {
  std::unique_ptr<Agent> agent;
  Agent::Handle registration;
};

// The wheel's UCX brings a libnl of its own, and loads the system's too if that has RDMA providers.
// The two then crash in their finalizers, so the process ends before any library's runs.
void skip_finalizers() {
  [[maybe_unused]] static const int registered = on_exit(
      [](int status, void* /*argument*/) {
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
}

Result<OpenPool> open_pool(const std::string& library, std::span<std::byte> pool, bool is_target) {
  std::random_device device;
  Result<std::unique_ptr<Agent>> agent =
      Agent::create({.library = library,
                     .name = format("sapwood-{:08x}{:08x}", device(), device()),
                     .plugin = "UCX",
                     // UCX's emulation of reads aborts the target if the reader goes away.
                     .parameters = {{"engine_config", "PROTO_EMULATION_ENABLE=n"}},
                     .is_target = is_target});
  skip_finalizers();
  if (!agent) {
    return agent.error();
  }
  Result<Agent::Handle> registration = (*agent)->register_extents(
      {nixl::Memory::kHost, {{reinterpret_cast<uintptr_t>(pool.data()), pool.size()}}});
  if (!registration) {
    return registration.error();
  }
  return OpenPool{*std::move(agent), *std::move(registration)};
}

template <class T>
T or_refuse(Result<T> result) {
  if (!result) {
    throw StartupError("--disaggregation-transfer-backend nixl: {}", result.error().message);
  }
  return *std::move(result);
}

}  // namespace

ExposedPool::ExposedPool(const std::string& library, std::span<std::byte> pool) {
  OpenPool opened = or_refuse(open_pool(library, pool, true));
  agent_ = std::move(opened.agent);
  registration_ = std::move(opened.registration);
  metadata_ = or_refuse(agent_->metadata());
}

// After one failure, all of its reads fail.
class PoolReader::Route {
 public:
  explicit Route(std::optional<OpenPool> opened = {}) : opened_(std::move(opened)) {}

  void touch() { used_ = Clock::now(); }
  bool is_stale() const { return has_failed_ || Clock::now() > used_.load() + kIdleTime; }

  Status read(const PoolReader& reader, const std::string& metadata, const Reads& reads) {
    std::unique_lock lock(mutex_);
    if (const Status met = meet(reader, metadata); !met) {
      return fail(met.error());
    }
    Result<Agent::Handle> started =
        opened_->agent->start(nixl::Direction::kRead, reads.local, reads.remote, peer_);
    if (!started) {
      return fail(started.error());
    }
    const auto transfer = transfers_.insert(transfers_.end(), *std::move(started));
    for (const Clock::time_point end = Clock::now() + kStallTime; !has_failed_;) {
      const Result<bool> has_ended = opened_->agent->poll(*transfer);
      if (has_ended && *has_ended) {
        transfers_.erase(transfer);
        return Ok{};
      }
      if (!has_ended || Clock::now() > end) {
        return fail(has_ended ? invalid("a read through NIXL has stalled") : has_ended.error());
      }
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(20));
      lock.lock();
    }
    return failure_;
  }

 private:
  Status meet(const PoolReader& reader, const std::string& metadata) {
    if (has_failed_) {
      return failure_;
    }
    if (!opened_) {
      Result<OpenPool> opened = open_pool(reader.library_, reader.pool_, false);
      if (!opened) {
        return opened.error();
      }
      opened_ = *std::move(opened);
    }
    if (peer_.empty()) {
      const Result<std::string> name = opened_->agent->meet(metadata);
      if (!name) {
        return name.error();
      }
      peer_ = *name;
    }
    return Ok{};
  }

  Error fail(const Error& error) {
    transfers_.clear();
    opened_.reset();
    has_failed_ = true;
    return failure_ = error;
  }

  std::atomic<bool> has_failed_ = false;
  std::atomic<Clock::time_point> used_ = Clock::now();
  std::mutex mutex_;  // for the rest
  Error failure_;
  std::optional<OpenPool> opened_;
  std::string peer_;
  std::list<Agent::Handle> transfers_;
};

void PoolReader::Reads::add(store::Ranges targets, std::span<const nixl::Extent> sources) {
  size_t taken = 0;  // of the first source
  for (std::span<std::byte> target : targets) {
    while (!target.empty()) {
      const size_t count = std::min(target.size(), sources.front().bytes - taken);
      local.list.push_back({reinterpret_cast<uintptr_t>(target.data()), count});
      remote.list.push_back({sources.front().address + taken, count});
      bytes += static_cast<int64_t>(count);
      target = target.subspan(count);
      taken += count;
      if (taken == sources.front().bytes) {
        sources = sources.subspan(1);
        taken = 0;
      }
    }
  }
}

PoolReader::PoolReader(std::string library, std::span<std::byte> pool)
    : library_(std::move(library)),
      pool_(pool),
      spare_(std::make_shared<Route>(or_refuse(open_pool(library_, pool_, false)))) {}

Status PoolReader::read(const std::string& metadata, const Reads& reads) {
  return route_to(metadata)->read(*this, metadata, reads);
}

std::shared_ptr<PoolReader::Route> PoolReader::route_to(const std::string& metadata) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(routes_, [](const auto& entry) { return entry.second->is_stale(); });
  std::shared_ptr<Route>& route = routes_[metadata];
  if (!route) {
    route = spare_ ? std::exchange(spare_, {}) : std::make_shared<Route>();
  }
  route->touch();
  return route;
}

}  // namespace sapwood::peer

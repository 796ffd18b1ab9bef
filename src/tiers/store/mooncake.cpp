// The back end for a Mooncake store. Mooncake's wheel has no C interface, so mooncake_bridge.py
// runs its client in a side process, which maps the host pool and moves pages in place.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>

#include "tiers/store/medium.h"
#include "tiers/store/page_format.h"
#include "tiers/store/runs.h"
#include "tiers/store/side_process.h"

namespace sapwood::store {

extern const char* const kMooncakeBridge;  // the text of mooncake_bridge.py

namespace {

// The size of one request, which bounds the staging memory and the wait of other threads.
constexpr int64_t kRunBytes = 32 << 20;
constexpr int64_t kRunPages = 512;

enum Region : uint8_t { kStaging, kHostPool };

struct MooncakeOptions {
  std::string python;
  Json setup;  // the arguments of MooncakeDistributedStore.setup
  std::string key_prefix;
  std::chrono::milliseconds timeout{};
  std::chrono::milliseconds start_timeout{};
};

// Shared memory for seals, and for any other range that is not in the host pool.
class Staging {
 public:
  Staging() : file_(memfd_create("sapwood-staging", MFD_CLOEXEC)) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { munmap(bytes_.data(), bytes_.size()); }

  int descriptor() const { return file_.number(); }
  std::span<std::byte> bytes() const { return bytes_; }

  bool grow_to(size_t wanted) {
    if (wanted <= bytes_.size()) {
      return true;
    }
    const size_t size = std::bit_ceil(std::max<size_t>(wanted, 1 << 20));
    void* const memory =
        ftruncate(file_.number(), static_cast<off_t>(size)) == 0
            ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.number(), 0)
            : MAP_FAILED;
    if (memory == MAP_FAILED) {
      return false;
    }
    munmap(bytes_.data(), bytes_.size());
    bytes_ = {static_cast<std::byte*>(memory), size};
    return true;
  }

 private:
  Descriptor file_;
  std::span<std::byte> bytes_;
};

// Where the side process finds some pages.
struct Placement {
  Json pages = Json::array();
  std::vector<std::span<std::byte>> staged;  // these lie in the staging memory one after another
  size_t staged_bytes = 0;
};

Placement place(std::span<const StorePage> pages, std::span<std::byte> pool) {
  Placement placement;
  for (const StorePage& page : pages) {
    Json ranges = Json::array();
    for (const std::span<std::byte> range : page.ranges) {
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(pool.data());
      if (offset < pool.size() && range.size() <= pool.size() - offset) {
        ranges.push_back(Json::array({int{kHostPool}, offset, range.size()}));
      } else {
        ranges.push_back(Json::array({int{kStaging}, placement.staged_bytes, range.size()}));
        placement.staged.push_back(range);
        placement.staged_bytes += range.size();
      }
    }
    placement.pages.push_back(std::move(ranges));
  }
  return placement;
}

Error unavailable(std::string message) {
  return {.message = std::move(message), .kind = ErrorKind::kUnavailable};
}

class MooncakeMedium final : public Medium {
 public:
  MooncakeMedium(MooncakeOptions options, const SharedMemory& host_pool)
      : options_(std::move(options)),
        prefix_(options_.key_prefix + format_name() + ':'),
        pool_(host_pool.descriptor >= 0 ? host_pool : SharedMemory{}) {
    if (const Status started = start(); !started) {
      throw StartupError("{}", started.error().message);
    }
  }

  // Leaving in good order withdraws this client's memory at once, not after the master's timeout.
  ~MooncakeMedium() override {
    if (bridge_) {
      (void)bridge_->call(Json::object({{"request", "close"}}), options_.timeout);
    }
  }

  void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) override {
    const std::scoped_lock lock(mutex_);
    ask(Json::object({{"request", "find"}, {"keys", names(keys)}}), outcomes);
  }

  void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    move(false, pages, outcomes);
  }

  void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    move(true, pages, outcomes);
  }

  void erase(std::span<const StoreKey> keys) override {
    const std::scoped_lock lock(mutex_);
    ask(Json::object({{"request", "erase"}, {"keys", names(keys)}}), {});
  }

  Status clear() override {
    const std::scoped_lock lock(mutex_);
    return call(Json::object({{"request", "clear"}, {"pattern", '^' + prefix_ + ".*"}}), {});
  }

 private:
  Json names(std::span<const StoreKey> keys) const {
    Json list = Json::array();
    for (const StoreKey& key : keys) {
      list.push_back(prefix_ + name_of(key));
    }
    return list;
  }

  Status start() {
    std::vector<int> regions{staging_.descriptor()};
    if (!pool_.bytes.empty()) {
      regions.push_back(pool_.descriptor);
    }
    // -P keeps the working directory off the import path.
    auto bridge = SideProcess::start({options_.python, "-P", "-c", kMooncakeBridge}, regions);
    if (!bridge) {
      return unavailable(bridge.error().message);
    }
    const Result<Json> reply = (*bridge)->call(
        Json::object({{"request", "open"}, {"setup", options_.setup}}), options_.start_timeout);
    if (!reply || (*reply)["error"].is_string()) {
      return unavailable(reply ? (*reply)["error"].as_string() : reply.error().message);
    }
    bridge_ = *std::move(bridge);
    return Ok{};
  }

  // A side process that is late is killed, since it may still be writing to the pages.
  Status call(const Json& request, std::span<Outcome> outcomes) {
    if (Status started = bridge_ ? Ok{} : start(); !started) {
      backoff_.failed();
      return started;
    }
    const Result<Json> reply = bridge_->call(request, options_.timeout);
    if (!reply) {
      bridge_.reset();
      backoff_.failed();
      return unavailable(reply.error().message);
    }
    backoff_.succeeded();
    if (const Json& codes = (*reply)["outcomes"];
        codes.is_array() && codes.as_array().size() == outcomes.size()) {
      std::ranges::transform(codes.as_array(), outcomes.begin(), [](const Json& code) {
        return static_cast<Outcome>(code.as_integer());
      });
    }
    if (const Json& error = (*reply)["error"]; error.is_string()) {
      return unavailable(error.as_string());
    }
    return Ok{};
  }

  void ask(const Json& request, std::span<Outcome> outcomes) {
    if (const Status status = backoff_.paused() ? Ok{} : call(request, outcomes); !status) {
      trouble_.report(status.error().message);
    }
  }

  void move(bool writing, std::span<const StorePage> pages, std::span<Outcome> outcomes) {
    for_each_run(pages.size(), run_length(pages, kRunBytes, kRunPages), 1,
                 [&](size_t first, size_t count) {
                   move_run(writing, pages.subspan(first, count), outcomes.subspan(first, count));
                 });
  }

  void move_run(bool writing, std::span<const StorePage> pages, std::span<Outcome> outcomes) {
    Placement placement = place(pages, pool_.bytes);
    std::vector<StoreKey> keys(pages.size());
    std::ranges::transform(pages, keys.begin(), &StorePage::key);
    Json request = Json::object({{"request", writing ? "write" : "read"}, {"keys", names(keys)}});
    request.set("pages", std::move(placement.pages));

    const std::scoped_lock lock(mutex_);
    if (!staging_.grow_to(placement.staged_bytes + 1)) {
      trouble_.report(sapwood::format("cannot map memory for Mooncake: {}", last_error()));
      return;
    }
    Json regions = Json::array({staging_.bytes().size()});
    if (!pool_.bytes.empty()) {
      regions.push_back(pool_.bytes.size());
    }
    request.set("regions", std::move(regions));
    const auto copy_staged = [&] {
      std::byte* staged = staging_.bytes().data();
      for (const std::span<std::byte> range : placement.staged) {
        std::memcpy(writing ? staged : range.data(), writing ? range.data() : staged, range.size());
        staged += range.size();
      }
    };
    if (writing) {
      copy_staged();
    }
    ask(request, outcomes);
    if (!writing) {
      copy_staged();
    }
  }

  MooncakeOptions options_;
  std::string prefix_;
  SharedMemory pool_;
  std::mutex mutex_;  // over all that follows
  Staging staging_;
  std::unique_ptr<SideProcess> bridge_;  // null from a failure until the next call
  Backoff backoff_;
  TroubleLog trouble_;
};

}  // namespace

std::unique_ptr<Medium> open_mooncake(Settings& settings, const SharedMemory& host_pool) {
  constexpr int64_t kClientBufferBytes = 16 << 20;  // Mooncake's own; pages do not pass through it
  MooncakeOptions options{
      .python = settings.text("python", "python3"),
      .setup = Json::array({settings.text("local_hostname", "localhost"),
                            settings.text("metadata_server", "P2PHANDSHAKE"),
                            settings.size("global_segment_size").value_or(int64_t{4} << 30),
                            kClientBufferBytes, settings.text("protocol", "tcp"),
                            settings.text("device_name", ""),
                            settings.required_text("master_server_address")}),
      .key_prefix = settings.text("key_prefix", ""),
      .timeout = settings.seconds("timeout", 10),
      .start_timeout = settings.seconds("start_timeout", 60)};
  settings.finish();
  if (options.key_prefix.find_first_of("\\^$.|?*+()[]{}") != std::string::npos) {
    throw StartupError("key_prefix may not hold any of \\ ^ $ . | ? * + ( ) [ ] {{ }}");
  }
  return std::make_unique<MooncakeMedium>(std::move(options), host_pool);
}

}  // namespace sapwood::store

// Pages of every layout go from the device through the host and a store, and back to other places.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>

#include "backend/cuda/backend.h"
#include "backend/ref/backend.h"
#include "base/arithmetic.h"
#include "base/log.h"
#include "exec/pool.h"
#include "support/startup.h"
#include "tiers/page_mover.h"
#include "tiers/storage_tier.h"

namespace sapwood {
namespace {

using enum Transfer::Kind;
using Bytes = std::vector<std::byte>;

constexpr int kPages = 24;
constexpr Retention kAll;
constexpr Retention kWindow{Retention::Kind::kWindow, 128};
constexpr Retention kStates{Retention::Kind::kSnapshot, 256};

// A page's way: lone ones, and runs that cross slabs.
struct Way {
  int from = 0;
  int first_host = 0;
  int second_host = 0;
  int to = 0;
};

std::vector<Way> ways() {
  std::vector<Way> all = {{23, 0, 23, 1}, {0, 22, 1, 23}, {20, 1, 0, 0}};
  for (int page = 0; page < 13; ++page) {
    all.push_back({2 + page, 3 + page, 5 + page, 7 + page});
  }
  return all;
}

struct NamedLayout {
  std::string name;
  CacheLayout layout;
};

std::vector<NamedLayout> layouts() {
  auto rows = [planes = 0](int tokens, int row_bytes, int layers) mutable {
    return Plane{std::to_string(planes++), "", int64_t{tokens} * row_bytes, layers};
  };
  const CacheGroup states{kStates, {rows(3, 1028, 2), rows(64, 2048, 2)}};
  const CacheGroup sparse{kAll, {rows(64, 656, 3), rows(64, 132, 2)}};
  return {
      {"gqa", {16, {{kAll, {rows(16, 2048, 5), rows(16, 2048, 5)}}}}},
      {"windows",
       {16, {{kWindow, {rows(16, 256, 5), rows(16, 256, 5)}}, {kAll, {rows(16, 256, 1)}}}}},
      {"mla", {16, {{kAll, {rows(16, 1152, 4)}}}}},
      {"dsa", {64, {sparse}}},
      {"dsa_by_token", {1, {{kAll, {rows(1, 656, 3), rows(1, 132, 3)}}}}},
      {"odd_scales", {1, {{kAll, {rows(1, 128, 6), rows(1, 2, 6), rows(1, 7, 1)}}}}},
      {"states", {16, {states}}},
      {"hybrid_dsa", {64, {states, {kAll, {rows(64, 528, 1), rows(16, 132, 1)}}}}},
      {"dsa_with_wider_draft",
       {64, {{kAll, {sparse.planes[0], sparse.planes[1], rows(64, 1152, 1), rows(64, 4, 1)}}}, 1}},
  };
}

struct Route {
  std::string name;
  bool on_gpu = false;
  CopyMethod method = CopyMethod::kDirect;
  PageOrder order = PageOrder::kPageFirst;  // of the first server; the second has the other
};

// A server's pools. Those of the device start as noise.
class Server {
 public:
  Server(const CacheLayout& layout, const Route& route, PageOrder order, uint64_t seed,
         const std::string& folder)
      : layout_(layout),
        backend_((route.on_gpu ? cuda::make_backend : ref::make_backend)(
            {.max_rows = 1, .max_tokens = 1, .context_tokens = 64})),
        host_(host_shapes(layout, order), false),
        mover_({make_device(seed)}, host_, {route.method, route.method}, answer()),
        storage_(*open_store("file", Json::object({{"file_storage_path", folder}})), host_,
                 std::chrono::minutes(1), answer()) {
    host_.pin(mover_.queue(), {}, [](const std::vector<int>&) {});
  }

  void run(Transfer::Kind kind, int Way::* host_page) {
    Transfer transfer{TransferId(0), kind};
    for (int group = 0; group < std::ssize(pools_); ++group) {
      for (const Way& way : ways()) {
        transfer.pages.push_back({.group = group,
                                  .device = PageId(way.from),
                                  .host = PageId(way.*host_page),
                                  .hash = sha256(std::to_string(way.from))});
      }
    }
    result_ = {};
    std::future<TransferResult> result = result_.get_future();
    const Fingerprint fingerprint{weights_, "", layout_};
    kind == kBackup ? mover_.back_up(transfer)
                    : storage_.start(transfer, std::make_shared<Fingerprint>(fingerprint));
    EXPECT_EQ(result.get().succeeded, std::vector<bool>(transfer.pages.size(), true));
  }

  void restore(int Way::* host_page) {
    StepPlan plan;
    for (int group = 0; group < std::ssize(pools_); ++group) {
      for (const Way& way : ways()) {
        plan.restores.push_back({group, PageId(way.*host_page), PageId(way.to)});
      }
    }
    mover_.prepare(plan);
    arrivals_.await_all();
  }

  Bytes download(int group) {
    const int64_t bytes = Pool::bytes(layout_.groups[group], kPages);
    const Buffer staging = backend_->allocate_staging(bytes);
    backend_->download(pools_[group].planes()[0].data, staging.get(), bytes);
    synchronize();
    return {staging.get(), staging.get() + bytes};
  }

  // What a download should be once the pages of `source` have gone their ways. It finds them as
  // kernels do.
  Bytes with_pages_of(const Bytes& source, int group) {
    Bytes image = download(group);
    const std::vector<Plane>& planes = layout_.groups[group].planes;
    for (int plane = 0; plane < std::ssize(planes); ++plane) {
      for (int layer = 0; layer < planes[plane].layers; ++layer) {
        const auto [data, stride] = pools_[group].view(plane, layer);
        const int64_t offset = data - pools_[group].view(0, 0).data;
        for (const Way& way : ways()) {
          std::memcpy(&image[offset + way.to * stride], &source[offset + way.from * stride],
                      planes[plane].page_bytes);
        }
      }
    }
    return image;
  }

 private:
  static std::vector<PoolShape> host_shapes(const CacheLayout& layout, PageOrder order) {
    std::vector<PoolShape> shapes;
    shapes.reserve(layout.groups.size());
    for (const CacheGroup& group : layout.groups) {
      shapes.emplace_back(group, PoolShape::Options{order, kPages, 8, 1, 4096});
    }
    return shapes;
  }

  DeviceCache make_device(uint64_t seed) {
    DeviceCache cache{.backend = backend_.get(), .arrivals = &arrivals_, .layout = layout_};
    for (int group = 0; group < std::ssize(layout_.groups); ++group) {
      const Pool& pool = pools_.emplace_back(*backend_, layout_.groups[group], kPages);
      const int64_t bytes = Pool::bytes(layout_.groups[group], kPages);
      const Buffer staging = backend_->allocate_staging(bytes);
      for (int64_t word = 0; word < bytes / 8; ++word) {
        reinterpret_cast<uint64_t*>(staging.get())[word] =
            random_bits(mix_bits(seed + group), word);
      }
      backend_->upload(staging.get(), pool.planes()[0].data, bytes);
      synchronize();
      cache.planes.push_back(pool.planes());
      for (int plane = 0; plane < std::ssize(pool.planes()); ++plane) {
        for (int layer = 0; layer < pool.planes()[plane].layers; ++layer) {
          cache.layers.push_back({group, plane, layer});
        }
      }
    }
    return cache;
  }

  void synchronize() {
    const std::unique_ptr<Fence> fence = backend_->make_fence();
    fence->place();
    fence->wait();
  }

  std::function<void(TransferResult)> answer() {
    return
        [this](TransferResult result) { std::exchange(result_, {}).set_value(std::move(result)); };
  }

  CacheLayout layout_;
  std::unique_ptr<Backend> backend_;
  std::vector<Pool> pools_;
  Arrivals arrivals_;
  std::shared_ptr<WeightsDigest> weights_ =
      std::make_shared<WeightsDigest>(std::vector<std::shared_ptr<const File>>(), 1);
  std::promise<TransferResult> result_;
  HostPool host_;
  PageMover mover_;
  StorageTier storage_;
};

class RoundTrip : public testing::TestWithParam<Route> {};

TEST_P(RoundTrip, EveryByteOfEveryLayoutArrivesAndNoOtherChanges) {
  const Route& route = GetParam();
  if (const Status usable = route.on_gpu ? cuda::probe(0) : Ok{}; !usable) {
    GTEST_SKIP() << usable.error().message;
  }
  set_log_level(LogLevel::kWarning);
  const PageOrder other_order =
      route.order == PageOrder::kPageFirst ? PageOrder::kLayerFirst : PageOrder::kPageFirst;
  for (const auto& [name, layout] : layouts()) {
    SCOPED_TRACE(name);
    const TemporaryFolder folder;
    Server first(layout, route, route.order, 100, folder.path());
    Server second(layout, route, other_order, 200, folder.path());
    std::vector<Bytes> on_first;
    std::vector<Bytes> on_second;
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      on_first.push_back(first.with_pages_of(first.download(group), group));
      on_second.push_back(second.with_pages_of(first.download(group), group));
    }
    first.run(kBackup, &Way::first_host);
    first.restore(&Way::first_host);
    first.run(kStore, &Way::first_host);
    second.run(kLookup, &Way::second_host);
    second.run(kLoad, &Way::second_host);
    second.restore(&Way::second_host);
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      EXPECT_TRUE(first.download(group) == on_first[group]) << "through the host";
      EXPECT_TRUE(second.download(group) == on_second[group]) << "through the store";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    , RoundTrip,
    testing::Values(
        Route{"host_page_first"},
        Route{.name = "host_layer_first", .order = PageOrder::kLayerFirst},
        Route{"cuda_direct_page_first", true},
        Route{"cuda_direct_layer_first", true, CopyMethod::kDirect, PageOrder::kLayerFirst},
        Route{"cuda_kernel_page_first", true, CopyMethod::kKernel},
        Route{"cuda_kernel_layer_first", true, CopyMethod::kKernel, PageOrder::kLayerFirst}),
    [](const testing::TestParamInfo<Route>& route) { return route.param.name; });

}  // namespace
}  // namespace sapwood

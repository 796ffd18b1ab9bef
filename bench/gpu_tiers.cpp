// Times restores and backups of a 16,384-token prefix of Llama-3.1-8B, as shares of what one plain
// copy of pinned memory gets from the link in the same run.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <semaphore>

#include "backend/cuda/backend.h"
#include "exec/pool.h"
#include "tiers/page_mover.h"

namespace sapwood {
namespace {

constexpr int kPages = 1024;
constexpr int kLayers = 32;
constexpr int64_t kLayerBytes = 32 << 10;
constexpr int64_t kPrefixBytes = kLayerBytes * kLayers * 2 * kPages;
constexpr int64_t kPlainBytes = 512 << 20;

double gigabytes_per_second(int64_t bytes, int runs, const std::function<void()>& run) {
  double best = 0;
  for (; runs > 0; --runs) {
    const auto began = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    best = std::max(best, static_cast<double>(bytes) / took.count() / 1e9);
  }
  return best;
}

class Benchmark {
 public:
  void run() {
    const Buffer staging = backend_->allocate_staging(kPlainBytes);
    std::byte* device = pool_.planes()[0].data;
    link_in_ = gigabytes_per_second(kPlainBytes, 3, [&] {
      backend_->upload(staging.get(), device, kPlainBytes);
      synchronize();
    });
    link_out_ = gigabytes_per_second(kPlainBytes, 3, [&] {
      backend_->download(device, staging.get(), kPlainBytes);
      synchronize();
    });
    std::printf("%s: the link carries %.1f GB/s to the device and %.1f from it\n",
                backend_->description().c_str(), link_in_, link_out_);
    measure("page_first", PageOrder::kPageFirst);
    measure("layer_first", PageOrder::kLayerFirst);
  }

 private:
  void measure(const char* name, PageOrder order) {
    const std::vector<int> pages = {kPages};
    HostPool host(shape_host_pool(layout_, pages, host_bytes_for_ratio(layout_, pages, 1), order),
                  false);
    const double pinned = gigabytes_per_second(kPrefixBytes, 1, [&] {
      host.pin(*backend_->make_copy_queue(CopyMethod::kKernel), {}, [](const std::vector<int>&) {});
    });
    std::printf("%s, pinned at %.1f GB/s\n", name, pinned);
    std::vector<int> places(kPages);
    std::iota(places.begin(), places.end(), 0);
    for (const char* pattern : {"in order", "scattered"}) {
      for (const CopyMethod method : {CopyMethod::kDirect, CopyMethod::kKernel}) {
        std::printf("  %-9s %s", pattern, method == CopyMethod::kDirect ? "direct" : "kernel");
        measure(host, method, places);
      }
      std::shuffle(places.begin(), places.end(), std::mt19937(0));
    }
  }

  void measure(const HostPool& host, CopyMethod method, const std::vector<int>& places) {
    Arrivals arrivals;
    DeviceCache cache{backend_.get(), {pool_.planes()}, {}, &arrivals, layout_};
    for (int index = 0; index < 2 * kLayers; ++index) {
      cache.layers.push_back({0, index % 2, index / 2});
    }
    std::binary_semaphore done(0);
    PageMover mover({cache}, host, {method, method},
                    [&](const TransferResult&) { done.release(); });
    StepPlan plan;
    Transfer backup{TransferId(0)};
    for (int page = 0; page < kPages; ++page) {
      plan.restores.push_back({0, PageId(page), PageId(places[page])});
      backup.pages.push_back({.device = PageId(places[page]), .host = PageId(page)});
    }
    const double in = gigabytes_per_second(kPrefixBytes, 2, [&] {
      mover.prepare(plan);
      arrivals.await_all();
      synchronize();
    });
    const double out = gigabytes_per_second(kPrefixBytes, 2, [&] {
      mover.back_up(backup);
      done.acquire();
    });
    std::printf("  restore %.1f GB/s (%3.0f%%)  backup %.1f GB/s (%3.0f%%)\n", in,
                100 * in / link_in_, out, 100 * out / link_out_);
  }

  void synchronize() {
    fence_->place();
    fence_->wait();
  }

  CacheLayout layout_{
      16, {{{}, {{"keys", "", kLayerBytes, kLayers}, {"values", "", kLayerBytes, kLayers}}}}};
  std::unique_ptr<Backend> backend_ =
      cuda::make_backend({.max_rows = 1, .max_tokens = 1, .context_tokens = 16});
  std::unique_ptr<Fence> fence_ = backend_->make_fence();
  Pool pool_{*backend_, layout_.groups[0], kPages};
  double link_in_ = 0;
  double link_out_ = 0;
};

}  // namespace
}  // namespace sapwood

int main() {
  if (const sapwood::Status usable = sapwood::cuda::probe(0); !usable) {
    std::printf("needs a GPU: %s\n", usable.error().message.c_str());
    return 1;
  }
  sapwood::Benchmark().run();
}

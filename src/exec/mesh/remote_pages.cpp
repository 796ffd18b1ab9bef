#include "exec/mesh/remote_pages.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "ops/backend.h"

namespace sapwood {
namespace {

// A batch ends with the page that reaches this.
constexpr int64_t kBatchBytes = 4 << 20;
constexpr int kAlignmentBytes = 16;

// Some pages of one layer. In a batch their bytes lie end to end, from an aligned offset.
struct Lot {
  int64_t bytes() const { return round_up(std::ssize(pages) * layer.page_bytes, kAlignmentBytes); }

  PlaneMemory layer;
  std::vector<int32_t> pages;
};

auto fields(Lot& lot) {
  auto& [layer, pages] = lot;
  return std::tie(layer, pages);
}

Topic topic_of(const PageLane& lane) {
  return {Topic::Kind::kPages, lane.crew, 2 * lane.rank + static_cast<int>(lane.way)};
}

// Calls `visit(page, offset in the batch, bytes)` for every page.
void for_each_page(std::span<const Lot> lots, const auto& visit) {
  int64_t start = 0;
  for (const Lot& lot : lots) {
    const int64_t bytes = lot.layer.page_bytes;
    for (int index = 0; index < std::ssize(lot.pages); ++index) {
      visit(lot.layer.at(0, lot.pages[index]), start + index * bytes, bytes);
    }
    start += lot.bytes();
  }
}

// It has no thread: whoever waits for a mark takes the answers up to there.
class RemoteQueue final : public CopyQueue {
 public:
  RemoteQueue(Network& network, int host, const PageLane& lane)
      : network_(network),
        host_(host),
        topic_(topic_of(lane)),
        is_to_host_(lane.way == CopyWay::kToHost) {}

  ~RemoteQueue() override {
    take_answers(flush());
    network_.send(host_, topic_, {});
    network_.receive(host_, topic_);
  }

  std::shared_ptr<void> pin(std::span<std::byte> /*slab*/) const override { return nullptr; }

  void copy(const PlaneCopy& copy) override {
    for (int layer = copy.first_layer; layer < copy.first_layer + copy.layers; ++layer) {
      for (std::span<const PagePair> rest = copy.pages; !rest.empty();) {
        const int64_t room = ceil_div(kBatchBytes - bytes_, copy.source.page_bytes);
        const auto count = static_cast<size_t>(std::min<int64_t>(room, std::ssize(rest)));
        add(copy.source, layer, rest.first(count), &PagePair::source, is_to_host_ ? far_ : near_);
        add(copy.target, layer, rest.first(count), &PagePair::target, is_to_host_ ? near_ : far_);
        rest = rest.subspan(count);
        bytes_ += far_.back().bytes();
        if (bytes_ >= kBatchBytes) {
          flush();
        }
      }
    }
  }

  std::unique_ptr<CopyMark> make_mark() override { return std::make_unique<Mark>(*this); }
  void await(const CopyMark& mark) override { mark.wait(); }

 private:
  class Mark final : public CopyMark {
   public:
    explicit Mark(RemoteQueue& queue) : queue_(queue) {}

    void place() override { batches_ = queue_.flush(); }
    void wait() const override { queue_.take_answers(batches_); }
    void hold_steps() const override { wait(); }

   private:
    RemoteQueue& queue_;
    int64_t batches_ = 0;
  };

  static void add(PlaneMemory plane, int layer, std::span<const PagePair> pairs,
                  int32_t PagePair::* side, std::vector<Lot>& lots) {
    plane.data = plane.at(layer, 0);
    plane.layers = 1;
    lots.push_back({plane, std::vector<int32_t>(pairs.size())});
    std::ranges::transform(pairs, lots.back().pages.begin(), side);
  }

  // Returns how many batches have been sent.
  int64_t flush() {
    if (far_.empty()) {
      return sent_;
    }
    wire::Writer batch(std::exchange(far_, {}));
    if (!is_to_host_) {
      Bytes pages(bytes_);
      for_each_page(std::exchange(near_, {}), [&](std::byte* page, int64_t offset, int64_t bytes) {
        std::memcpy(&pages[offset], page, bytes);
      });
      batch.append(pages);
    }
    bytes_ = 0;
    std::unique_lock lock(unanswered_mutex_);
    unanswered_.push_back(std::exchange(near_, {}));
    lock.unlock();
    network_.send(host_, topic_, batch.bytes());
    return ++sent_;
  }

  void take_answers(int64_t batches) {
    const std::scoped_lock taking(answered_mutex_);
    for (; answered_ < batches; ++answered_) {
      const Bytes answer = network_.receive(host_, topic_);
      std::unique_lock lock(unanswered_mutex_);
      const std::vector<Lot> lots = std::move(unanswered_.front());
      unanswered_.pop_front();
      lock.unlock();
      for_each_page(lots, [&](std::byte* page, int64_t offset, int64_t bytes) {
        SAPWOOD_CHECK(offset + bytes <= std::ssize(answer));
        std::memcpy(page, &answer[offset], bytes);
      });
    }
  }

  Network& network_;
  const int host_;
  const Topic topic_;
  const bool is_to_host_;

  // The open batch, as it lies on the rank and here.
  std::vector<Lot> far_;
  std::vector<Lot> near_;
  int64_t bytes_ = 0;
  int64_t sent_ = 0;

  std::mutex unanswered_mutex_;
  std::deque<std::vector<Lot>> unanswered_;  // by batch: where the bytes of its answer go
  std::mutex answered_mutex_;
  int64_t answered_ = 0;
};

// Copies between a rank's cache and the batches of one lane, by way of memory that both can reach.
class Dock {
 public:
  Dock(const PageLane& lane, const DeviceCache& cache)
      : is_to_host_(lane.way == CopyWay::kToHost),
        queue_(cache.backend->make_copy_queue(lane.method)),
        copied_(queue_->make_mark()) {
    int64_t largest_page_bytes = 0;
    for (const std::vector<PlaneMemory>& group : cache.planes) {
      for (const PlaneMemory& plane : group) {
        largest_page_bytes = std::max(largest_page_bytes, plane.page_bytes);
      }
    }
    staging_bytes_ = kBatchBytes + round_up(largest_page_bytes, kAlignmentBytes);
    staging_ = cache.backend->allocate_staging(staging_bytes_);
  }

  // Returns the answer, which lasts until the next call.
  std::span<const std::byte> run(wire::Reader batch) {
    const auto lots = batch.read<std::vector<Lot>>();
    std::span<std::byte> staged(staging_.get(), 0);
    for (const Lot& lot : lots) {
      SAPWOOD_CHECK(std::ssize(staged) + lot.bytes() <= staging_bytes_);
      const std::span own(staged.data() + staged.size(), lot.bytes());
      if (!is_to_host_) {
        batch.fill(own);
      }
      copy(lot, own.data());
      staged = {staged.data(), staged.size() + own.size()};
    }
    copied_->place();
    copied_->wait();
    return staged.first(is_to_host_ ? staged.size() : 0);
  }

 private:
  void copy(const Lot& lot, std::byte* staged) {
    const auto count = static_cast<int>(lot.pages.size());
    const PlaneMemory packed{.data = staged,
                             .page_bytes = lot.layer.page_bytes,
                             .layers = 1,
                             .slab_pages = count,
                             .page_stride = lot.layer.page_bytes};
    std::vector<PagePair> pairs(count);
    for (int index = 0; index < count; ++index) {
      const int32_t page = lot.pages[index];
      pairs[index] = is_to_host_ ? PagePair{page, index} : PagePair{index, page};
    }
    queue_->copy(is_to_host_ ? PlaneCopy{lot.layer, packed, 0, 1, pairs}
                             : PlaneCopy{packed, lot.layer, 0, 1, pairs});
  }

  bool is_to_host_;
  int64_t staging_bytes_ = 0;
  Buffer staging_;
  std::unique_ptr<CopyQueue> queue_;
  std::unique_ptr<CopyMark> copied_;
};

}  // namespace

std::unique_ptr<CopyQueue> make_remote_queue(Network& network, int host, const PageLane& lane) {
  return std::make_unique<RemoteQueue>(network, host, lane);
}

std::jthread serve_lane(Network& network, const PageLane& lane, const DeviceCache& cache) {
  return std::jthread(
      [&network, topic = topic_of(lane), dock = std::make_unique<Dock>(lane, cache)]() mutable {
        while (std::optional<Bytes> batch = network.receive_until_farewell(0, topic)) {
          if (batch->empty()) {
            dock.reset();
            network.send(0, topic, {});
            return;
          }
          network.send(0, topic, dock->run(wire::Reader(*std::move(batch))));
        }
      });
}

}  // namespace sapwood

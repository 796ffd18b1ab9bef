// Each call goes to the other hosts first, so that they work while this one's ranks do.
#include "exec/mesh/leader.h"

#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "exec/adapters/device_adapters.h"
#include "exec/mesh/orders.h"
#include "exec/mesh/remote_pages.h"
#include "exec/mesh/shelf.h"

namespace sapwood {
namespace {

using Verb = Order::Verb;

constexpr int kShelvedPictures = 64;

// Has the layout and the names of a rank that is elsewhere, and takes no memory.
std::unique_ptr<Executor> plan_stand_in(const RankRecipe& recipe, const Mesh& mesh) {
  ExecutorOptions options = recipe.options;
  options.mesh = mesh;
  options.backend.planned_device = BackendOptions::kLocalDevice;
  return Executor::load_without_cache(recipe.make_backend(options.backend), recipe.checkpoint,
                                      recipe.build, options);
}

// The other hosts' part of an executor, which they drop when this ends.
class Followers {
 public:
  Followers(Network& network, int crew, std::vector<int> hosts, int executor)
      : network_(network), crew_(crew), hosts_(std::move(hosts)), executor_(executor) {
    std::erase(hosts_, 0);
  }
  Followers(const Followers&) = delete;

  ~Followers() {
    send(begin(Verb::kDrop));
    reports();
  }

  const std::vector<int>& hosts() const { return hosts_; }

  template <class... Values>
  wire::Writer begin(Verb verb, const Values&... values) const {
    return wire::Writer(Order{verb, executor_}, values...);
  }

  void send(const wire::Writer& order) const {
    for (const int host : hosts_) {
      network_.send(host, {Topic::Kind::kOrders, crew_}, order.bytes());
    }
  }

  std::unique_ptr<CopyQueue> open_lane(int host, int rank, CopyWay way, CopyMethod method) const {
    const PageLane lane{crew_, rank, way, method};
    network_.send(host, {Topic::Kind::kOrders, crew_}, begin(Verb::kOpenLane, lane).bytes());
    return make_remote_queue(network_, host, lane);
  }

  template <class Answer>
  Answer receive(int host, Topic::Kind kind = Topic::Kind::kReplies) const {
    return wire::Reader(network_.receive(host, {kind, crew_})).read<Answer>();
  }

  std::vector<Report> reports() const {
    std::vector<Report> all(hosts_.size());
    std::ranges::transform(hosts_, all.begin(), [this](int host) { return receive<Report>(host); });
    return all;
  }

 private:
  Network& network_;
  int crew_;
  std::vector<int> hosts_;
  int executor_;
};

class Leader final : public Executor, private DeviceAdapters {
 public:
  Leader(Network& network, const Ranks& ranks, int crew, const RankRecipe& recipe,
         const WeightsOrigin& origin)
      : network_(network),
        followers_(network, crew, ranks.hosts_of(crew), origin.serial),
        adapter_shelf_(recipe.options.adaptation ? recipe.options.adaptation->device_adapters : 0) {
    std::string identity;
    const auto order = followers_.begin(Verb::kLoad, LoadOrder{origin.source, recipe.with_cache});
    const std::vector<Report> reports = together(order, [&] {
      identity = origin.identity();
      first_ = ranks.load_here(crew, recipe);
      is_here_ = first_ != nullptr;
      if (!is_here_) {
        first_ = plan_stand_in(recipe, ranks.first_of(crew));
      }
    });
    for (size_t index = 0; index < reports.size(); ++index) {
      if (reports[index].identity != identity) {
        throw StartupError("node {} has other weights or another config.json than node 0",
                           followers_.hosts()[index]);
      }
    }
    if (!find_room(reports)) {
      level_caches(*this);
    }
  }

  const Backend& backend() const override { return first_->backend(); }
  const CacheLayout& layout() const override { return first_->layout(); }
  const StepLimits& limits() const override { return room_.limits; }
  int64_t cache_tokens() const override { return room_.cache_tokens; }
  const std::vector<std::string>& kernels() const override { return first_->kernels(); }
  DeviceAdapters* adapters() override { return first_->adapters() != nullptr ? this : nullptr; }
  int64_t weight_bytes() const override { return room_.weight_bytes; }
  uint64_t weight_checksum() override { return is_here_ ? first_->weight_checksum() : 0; }

  std::vector<DeviceCache> device_caches() override {
    followers_.send(followers_.begin(Verb::kShow));
    std::vector<DeviceCache> caches =
        is_here_ ? first_->device_caches() : std::vector<DeviceCache>();
    for (const int host : followers_.hosts()) {
      auto theirs = followers_.receive<std::vector<DeviceCache>>(host);
      for (int rank = 0; rank < std::ssize(theirs); ++rank) {
        DeviceCache& cache = caches.emplace_back(std::move(theirs[rank]));
        cache.arrivals = &arrivals_[{host, rank}];
        cache.open_remote_queue = [this, host, rank](CopyMethod method, CopyWay way) {
          return followers_.open_lane(host, rank, way, method);
        };
      }
    }
    return caches;
  }

  void release_cache() override {
    together(followers_.begin(Verb::kRelease), [&] { first_->release_cache(); });
  }

  void restore_cache(const std::vector<int>& pages) override {
    find_room(together(followers_.begin(Verb::kRestore, pages), [&] {
      if (is_here_) {
        first_->restore_cache(pages);
      }
    }));
  }

  void attach(RequestId request, const PromptPictures& pictures) override {
    attached_.emplace_back(request, &pictures);
    if (is_here_) {
      first_->attach(request, pictures);
    }
  }

  std::span<uint32_t> launch(const StepPlan& plan) override {
    wire::Writer order = followers_.begin(Verb::kLaunch, plan);
    write_pictures(order);
    write_adapters(order);
    for (auto& [rank, arrivals] : arrivals_) {
      arrivals.await_all();
    }
    followers_.send(order);
    if (is_here_) {
      return masks_ = first_->launch(plan);
    }
    halt_ = followers_.receive<Halt>(followers_.hosts().front());
    own_masks_.resize(halt_.mask_words);
    return masks_ = own_masks_;
  }

  void resume() override {
    wire::Writer order = followers_.begin(Verb::kResume);
    order.append(std::as_bytes(masks_));
    followers_.send(order);
    if (is_here_) {
      first_->resume();
    }
  }

  std::vector<DraftedToken> masked_trees() override {
    return is_here_ ? first_->masked_trees() : halt_.trees;
  }

  StepResult collect() override {
    if (!backend().is_host()) {
      followers_.send(followers_.begin(Verb::kCollect));
    }
    std::optional<StepResult> result = is_here_ ? std::optional(first_->collect()) : std::nullopt;
    for (const int host : followers_.hosts()) {
      auto theirs = followers_.receive<StepResult>(host, Topic::Kind::kResults);
      if (!result) {
        result = std::move(theirs);
      } else if (theirs.tokens != result->tokens) {
        network_.fail(format("node {} has computed other tokens than the rest", host));
      }
    }
    return *std::move(result);
  }

 private:
  const AdapterShape& shape() const override { return first_->adapters()->shape(); }

  void prepare(const StepPlan& plan, const AdapterOf& adapter_of) override {
    for (const StepRow& row : plan.rows) {
      if (const Adapter* adapter = adapter_of(row.request)) {
        adapted_.emplace_back(row.request, adapter);
      }
    }
    if (is_here_) {
      first_->adapters()->prepare(plan, adapter_of);
    }
  }

  // Takes every report, even if this host's part throws. Then throws the first error.
  std::vector<Report> together(const wire::Writer& order, const std::function<void()>& own_part) {
    followers_.send(order);
    try {
      own_part();
    } catch (...) {
      followers_.reports();
      throw;
    }
    std::vector<Report> reports = followers_.reports();
    for (size_t index = 0; index < reports.size(); ++index) {
      if (!reports[index].error.empty()) {
        throw StartupError("on node {}: {}", followers_.hosts()[index], reports[index].error);
      }
    }
    return reports;
  }

  // Returns whether all have the same.
  bool find_room(const std::vector<Report>& reports) {
    bool is_level = true;
    room_ = is_here_ ? CommonRoom::of(*first_) : reports.front().room;
    for (const Report& report : reports) {
      is_level &= room_.narrow_to(report.room);
    }
    return is_level;
  }

  void write_pictures(wire::Writer& order) {
    order.write(attached_.size());
    for (const auto& [request, pictures] : std::exchange(attached_, {})) {
      order.write(request);
      order.write(pictures->size());
      for (const auto& [start, picture] : *pictures) {
        order.write(start);
        picture_shelf_.write(order, std::string(picture->hash.begin(), picture->hash.end()),
                             *picture);
      }
    }
  }

  void write_adapters(wire::Writer& order) {
    order.write(adapted_.size());
    for (const auto& [request, adapter] : std::exchange(adapted_, {})) {
      order.write(request);
      adapter_shelf_.write(order, adapter->identity, *adapter);
    }
  }

  Network& network_;
  Followers followers_;
  std::unique_ptr<Executor> first_;  // the ranks that are here, or else a stand-in
  bool is_here_ = false;
  CommonRoom room_;

  // For the next launch.
  std::map<std::pair<int, int>, Arrivals> arrivals_;  // by other host, and rank there
  std::vector<std::pair<RequestId, const PromptPictures*>> attached_;
  std::vector<std::pair<RequestId, const Adapter*>> adapted_;
  ShelfKeeper picture_shelf_{kShelvedPictures};
  ShelfKeeper adapter_shelf_;

  // Of the last launch.
  std::span<uint32_t> masks_;
  Halt halt_;
  std::vector<uint32_t> own_masks_;
};

}  // namespace

std::unique_ptr<Executor> lead_crew(Network& network, const Ranks& ranks, int crew,
                                    const RankRecipe& recipe, const WeightsOrigin& origin) {
  return std::make_unique<Leader>(network, ranks, crew, recipe, origin);
}

}  // namespace sapwood

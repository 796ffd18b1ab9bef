#include "exec/mesh/follower.h"

#include <map>
#include <thread>
#include <utility>

#include "base/error.h"
#include "exec/adapters/device_adapters.h"
#include "exec/mesh/orders.h"
#include "exec/mesh/remote_pages.h"
#include "exec/mesh/shelf.h"

namespace sapwood {
namespace {

using Verb = Order::Verb;

// One executor, and what has been sent to it.
struct Post {
  std::unique_ptr<Executor> executor;
  Shelf<Picture> pictures;
  Shelf<Adapter> adapters;
  std::span<uint32_t> masks;
  std::map<std::pair<int, CopyWay>, std::jthread> lanes;  // by rank and way
};

class Follower {
 public:
  Follower(Network& network, int crew, bool is_speaker, const RankLoader& load)
      : network_(network), crew_(crew), is_speaker_(is_speaker), load_(load) {}

  void obey(wire::Reader message) {
    const auto order = message.read<Order>();
    Post& post = posts_[order.executor];
    switch (order.verb) {
      case Verb::kLaunch:
        return launch(post, message);
      case Verb::kResume:
        return resume(post, message);
      case Verb::kCollect:
        return send_result(post);
      case Verb::kShow:
        return answer(post.executor->device_caches());
      case Verb::kOpenLane:
        return open_lane(post, message.read<PageLane>());
      case Verb::kDrop:
        posts_.erase(order.executor);
        return answer(Report());
      case Verb::kLoad:
      case Verb::kRelease:
      case Verb::kRestore:
        return answer(change(post, order.verb, message));
    }
    SAPWOOD_UNREACHABLE();
  }

 private:
  void open_lane(Post& post, const PageLane& lane) const {
    post.lanes[{lane.rank, lane.way}] =
        serve_lane(network_, lane, post.executor->device_caches().at(lane.rank));
  }

  Report change(Post& post, Verb verb, wire::Reader& message) const {
    Report report;
    try {
      if (verb == Verb::kLoad) {
        const auto order = message.read<LoadOrder>();
        LoadedRanks loaded = load_(order.source, order.with_cache);
        post.executor = std::move(loaded.executor);
        report.identity = std::move(loaded.identity);
      } else if (verb == Verb::kRestore) {
        post.executor->restore_cache(message.read<std::vector<int>>());
      } else {
        post.executor->release_cache();
      }
    } catch (const StartupError& error) {
      return {.error = error.what()};
    }
    report.room = CommonRoom::of(*post.executor);
    return report;
  }

  void launch(Post& post, wire::Reader& message) const {
    Executor& executor = *post.executor;
    const auto plan = message.read<StepPlan>();
    std::vector<PromptPictures> prompts(message.read<size_t>());
    for (PromptPictures& pictures : prompts) {
      const auto request = message.read<RequestId>();
      pictures.resize(message.read<size_t>());
      for (PlacedPicture& placed : pictures) {
        placed = {message.read<int>(), post.pictures.read(message)};
      }
      executor.attach(request, pictures);
    }
    std::map<RequestId, std::shared_ptr<const Adapter>> adapted;
    for (auto left = message.read<size_t>(); left > 0; --left) {
      const auto request = message.read<RequestId>();
      adapted[request] = post.adapters.read(message);
    }
    if (DeviceAdapters* adapters = executor.adapters()) {
      adapters->prepare(plan, [&](RequestId request) { return adapted[request].get(); });
    }

    post.masks = executor.launch(plan);
    if (is_speaker_) {
      answer(Halt{post.masks.size(),
                  post.masks.empty() ? std::vector<DraftedToken>() : executor.masked_trees()});
    }
    if (post.masks.empty()) {
      end_launch(post);
    }
  }

  void resume(Post& post, wire::Reader& message) const {
    message.fill(std::as_writable_bytes(post.masks));
    post.executor->resume();
    end_launch(post);
  }

  // On the CPU, a step has run by now.
  void end_launch(Post& post) const {
    if (post.executor->backend().is_host()) {
      send_result(post);
    }
  }

  void send_result(Post& post) const {
    StepResult result = post.executor->collect();
    if (!is_speaker_) {
      result.rows.clear();
    }
    answer(result, Topic::Kind::kResults);
  }

  void answer(const auto& value, Topic::Kind kind = Topic::Kind::kReplies) const {
    network_.send(0, {kind, crew_}, wire::Writer(value).bytes());
  }

  Network& network_;
  int crew_;
  bool is_speaker_;
  const RankLoader& load_;
  std::map<int, Post> posts_;
};

}  // namespace

void follow_crew(Network& network, const Ranks& ranks, int crew, const RankLoader& load) {
  Follower follower(network, crew, ranks.hosts_of(crew).front() == network.index(), load);
  while (auto order = network.receive_until_farewell(0, {Topic::Kind::kOrders, crew})) {
    follower.obey(wire::Reader(*std::move(order)));
  }
}

}  // namespace sapwood

#include "sim/simulation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "sim/random.h"
#include "sim/require.h"
#include "sim/rig.h"

namespace sapwood::sim {
namespace {

constexpr int kRequests = 32;
constexpr int kLastRestarts = 8;  // each with one more request

void add_group(Scene& scene, Random& random) {
  const int context_pages = ceil_div(scene.limits.context_tokens, scene.layout.page_tokens);
  const int tokens = random.between(2, random.among({8, 40, 150}));
  const Retention retention =
      random.among({kKeepAll, kKeepAll, window_of(tokens), snapshot_every(tokens)});
  const int most_pages = retention.kind == Retention::Kind::kSnapshot
                             ? random.among({3, 12, 60})
                             : context_pages * random.among({1, 1, 2, 6});
  scene.layout.groups.push_back({retention});
  scene.limits.pages.push_back(random.between(1, most_pages));
}

void add_host(Scene& scene, Random& random) {
  for (const int pages : scene.limits.pages) {
    scene.options.host_pages.push_back(random.between(1, pages * random.among({1, 2, 4})));
  }
  scene.options.write_policy = static_cast<WritePolicy>(random.among({0, 0, 1, 2}));
  scene.host_starts_empty = random.one_in(4);
}

Scene draw_scene(Random& random) {
  Scene scene{.layout = {.page_tokens = random.among({1, 16, 64})},
              .limits = {.slots = random.between(1, 10),
                         .step_tokens = random.between(1, random.among({12, 80, 400})),
                         .context_tokens = random.between(40, 330),
                         .max_advance = random.among({1, 1, 2, 5})},
              .options = {.policy = static_cast<SchedulePolicy>(random.between(0, 4)),
                          .seed = static_cast<uint64_t>(random.between(0, 1 << 30)),
                          .pipeline_depth = random.between(1, 2),
                          .prefix_cache = !random.one_in(8),
                          .chunked_prefill = !random.one_in(4),
                          .conservativeness = random.among({0.0F, 0.0F, 0.1F, 1.0F, 3.0F})}};
  for (int groups = random.between(1, 3); groups > 0; --groups) {
    add_group(scene, random);
  }
  scene.layout.lookahead = random.among({0, 0, 1});
  if (scene.options.prefix_cache && !random.one_in(3)) {
    add_host(scene, random);
  }
  return scene;
}

class Simulation {
 public:
  Simulation(uint64_t seed, Coverage& coverage)
      : random_(seed), rig_(draw_scene(random_)), coverage_(coverage) {}

  void run() {
    const int steps_per_arrival = random_.among({2, 20, 100});
    const int steps_per_interrupt = random_.among({20, 200});
    const bool has_tiers = !rig_.scene().options.host_pages.empty();
    if (has_tiers) {
      change_storage();
    }
    while (rig_.requests() < kRequests || !rig_.scheduler().idle()) {
      if (has_storage_ && rig_.scheduler().idle() && random_.one_in(2)) {
        return_after_restart();
      }
      if (rig_.scheduler().idle() || random_.one_in(steps_per_arrival)) {
        submit_burst();
      }
      if (random_.one_in(steps_per_interrupt)) {
        interrupt();
      }
      if (has_tiers) {
        advance_tiers();
      }
      advance();
    }
    for (int restart = 0; restart < kLastRestarts && has_storage_; ++restart) {
      return_after_restart();
      while (!rig_.scheduler().idle()) {
        advance_tiers();
        advance();
      }
      coverage_.storage_hits += rig_.told(rig_.requests() - 1).tier_hits.storage_tokens > 0 ? 1 : 0;
    }
    rig_.run();
    require(rig_.replays_exactly(), "the log replays exactly");
    for (int request = 0; request < kRequests; ++request) {
      coverage_.hits += rig_.told(request).cached_tokens > 0 ? 1 : 0;
      coverage_.host_hits += rig_.told(request).tier_hits.host_tokens > 0 ? 1 : 0;
      coverage_.storage_hits += rig_.told(request).tier_hits.storage_tokens > 0 ? 1 : 0;
      coverage_.retractions += rig_.told(request).retractions;
      coverage_.aborts += rig_.told(request).finish == FinishReason::kAbort ? 1 : 0;
    }
    coverage_.requests += kRequests;
  }

 private:
  // Mostly a part of an earlier conversation, and then something new.
  std::vector<TokenId> draw_prompt(int capacity) {
    std::vector<TokenId> prompt;
    if (!requests_.empty() && !random_.one_in(4)) {
      const int earlier = random_.between(0, rig_.requests() - 1);
      const std::vector<TokenId>& output = rig_.told(earlier).tokens;
      prompt = requests_[earlier].prompt;
      prompt.insert(prompt.end(), output.begin(), output.end());
      const int whole = static_cast<int>(prompt.size());
      prompt.resize(random_.among({whole, random_.between(0, whole)}));
    }
    int fresh = random_.between(prompt.empty() ? 1 : 0, random_.among({1, 20, 20, capacity}));
    for (; fresh > 0; --fresh) {
      prompt.push_back(random_.between(0, kVocabulary - 1));
    }
    prompt.resize(std::min<size_t>(prompt.size(), capacity));
    return prompt;
  }

  Request draw_request() {
    if (!requests_.empty() && random_.one_in(6)) {
      return requests_.back();
    }
    if (!requests_.empty() && random_.one_in(5)) {
      return requests_[random_.between(0, rig_.requests() - 1)];
    }
    const int capacity = rig_.scheduler().max_sequence_tokens();
    Request request{.prompt = draw_prompt(capacity)};
    const int length = static_cast<int>(request.prompt.size());
    const int room = capacity + 1 - length;
    request.max_new_tokens = std::min(room, random_.among({0, 1, 7, 30, 60, 120, room}));
    coverage_.requests_at_capacity += request.max_new_tokens == room ? 1 : 0;
    for (int stops = random_.among({0, 0, 0, 1, 3}); stops > 0; --stops) {
      request.stop_tokens.push_back(random_.between(0, kVocabulary - 1));
    }
    request.sampling.seed = random_.between(0, 2);
    request.logprobs = {.output = random_.one_in(3),
                        .top_count = random_.between(0, 2),
                        .prompt_start = random_.one_in(4) ? random_.between(0, length) : -1};
    request.cache_salt = random_.among({"", "", "", "other"});
    if (random_.one_in(3)) {
      draw_extras(request);
    }
    return request;
  }

  void draw_extras(Request& request) {
    request.priority = random_.among({-20, 0, 1, 15, 40});
    request.sampling.penalties.frequency = random_.among({0.0F, 1.0F});
    request.min_new_tokens = random_.among({0, random_.between(0, request.max_new_tokens)});
    request.adapter_identity = random_.among({"", "", "adapter"});
    if (const int start = random_.among({0, 16, 40, 400}); start + 9 < std::ssize(request.prompt)) {
      request.content_spans = {{start, 9, sha256(random_.among({"cat", "dog"}))}};
    }
    request.masked = random_.one_in(3);
    request.wants_states = random_.one_in(3);
    for (TokenId token = 0; token < kVocabulary; token += random_.between(1, kVocabulary)) {
      request.biases.push_back({token, 1});
      request.logprobs.watched.push_back(token);
    }
  }

  void submit_burst() {
    for (int left = random_.among({1, 1, 8}); left > 0 && rig_.requests() < kRequests; --left) {
      const bool has_peer =
          !rig_.scene().options.host_pages.empty() && rig_.scene().options.seed % 3 == 0;
      const auto handoff = static_cast<Handoff>(has_peer ? random_.between(0, 2) : 0);
      rig_.submit(requests_.emplace_back(draw_request()), handoff);
    }
  }

  // Ends one request, which may have ended already, or all of them; then may try a flush.
  void interrupt() {
    const int chosen = random_.between(0, rig_.requests() - 1);
    const bool all = random_.one_in(25);
    for (int request = 0; request < rig_.requests(); ++request) {
      if (all || request == chosen) {
        rig_.end(request, random_.among({FinishReason::kAbort, FinishReason::kStop}));
      }
    }
    if (random_.one_in(10)) {
      rig_.retract_all();
    }
    if (random_.one_in(2)) {
      coverage_.flushes += rig_.flush() ? 1 : 0;
    }
  }

  // An earlier request comes again, to a server that has only its store.
  void return_after_restart() {
    if (!requests_.empty()) {
      rig_.run();
      rig_.flush();
      const Request again = requests_[random_.between(0, rig_.requests() - 1)];
      rig_.submit(requests_.emplace_back(again));
    }
  }

  void change_storage() {
    has_storage_ = !random_.one_in(4);
    if (!has_storage_) {
      rig_.set_storage(std::nullopt);
      return;
    }
    rig_.set_storage(StoragePolicy{.prefetch = static_cast<PrefetchPolicy>(random_.between(0, 2)),
                                   .threshold_tokens = random_.among({0, 0, 30})});
  }

  // Transfers end in any order, at once or many steps later.
  void advance_tiers() {
    const std::map<TransferId, Transfer>& in_flight = rig_.tiers().in_flight();
    while (!in_flight.empty() && random_.between(0, 9) < transfer_haste_) {
      const int chosen = random_.between(0, static_cast<int>(in_flight.size()) - 1);
      const Transfer& transfer = std::next(in_flight.begin(), chosen)->second;
      const int one_in = random_.one_in(4) ? random_.among({1, 3, 30}) : 0;
      coverage_.failed_loads += transfer.kind == Transfer::Kind::kLoad && one_in == 1 ? 1 : 0;
      rig_.finish_transfer(transfer.id, {static_cast<uint64_t>(random_.between(0, 999)), one_in});
    }
    if (random_.one_in(10)) {
      rig_.tick(now_seconds_ += random_.among({0.1, 1.0}));
    }
    if (rig_.scene().host_starts_empty && pinned_quarters_ < 4 && random_.one_in(20)) {
      ++pinned_quarters_;
      std::vector<int> usable_pages = rig_.scene().options.host_pages;
      for (int& pages : usable_pages) {
        pages = pages * pinned_quarters_ / 4;
      }
      rig_.grow_host(usable_pages);
    }
    if (random_.one_in(300)) {
      random_.one_in(2) ? change_storage() : rig_.tiers().clear_store();
    }
  }

  // Usually fills the pipeline before it completes a step, as an engine does.
  void advance() {
    const std::optional<StepPlan> plan = rig_.launch();
    if (plan) {
      coverage_.restored_snapshots += static_cast<int>(plan->copies_before.size());
      coverage_.awaited_backups += plan->after_backup.valid() ? 1 : 0;
    }
    if (rig_.scheduler().steps_in_flight() > 0 && (!plan || random_.one_in(8))) {
      rig_.complete();
    }
  }

  Random random_;
  Rig rig_;
  Coverage& coverage_;
  std::vector<Request> requests_;
  int transfer_haste_ = random_.among({1, 5, 9});
  bool has_storage_ = false;
  double now_seconds_ = 0;
  int pinned_quarters_ = 0;
};

}  // namespace

void simulate(uint64_t seed, Coverage& coverage) {
  Simulation(seed, coverage).run();
}

}  // namespace sapwood::sim

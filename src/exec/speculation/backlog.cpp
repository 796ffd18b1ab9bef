#include "exec/speculation/backlog.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "layers/relay.h"

namespace sapwood {
namespace {

// The time of a shorter pass says little about a token's.
constexpr int kLeastTimedTokens = 128;

// Notes go into the draft's last claim, which a pass writes last.
int row_bytes_of(const Assembly& assembly) {
  const Assembly::Claim& claim = assembly.claims.back();
  const Plane& plane = assembly.layout.groups[claim.group].planes[claim.plane];
  return static_cast<int>(plane.page_bytes / claim.heads / assembly.layout.page_tokens);
}

}  // namespace

std::unique_ptr<Backlog> Backlog::make(Backend& backend, const SpeculationPasses& passes,
                                       const Runner& runner, const StepResources& resources,
                                       MemoryPlan& memory) {
  const Assembly& assembly = resources.assembly;
  const Mesh& mesh = assembly.mesh;
  const auto claims = std::span(assembly.claims).subspan(passes.drafter().target_claims);
  const auto keeps_rows = [&](const Assembly::Claim& claim) {
    const CacheGroup& group = assembly.layout.groups[claim.group];
    return group.retention == Retention{} && claim.heads > 0 &&
           group.planes[claim.plane].array_row_bytes.empty();
  };
  if (!passes.drafter().model || passes.has_head() || mesh.stages > 1 ||
      mesh.attention_groups > 1 || mesh.context_ranks > 1 || claims.empty() ||
      runner.limits().step_tokens < assembly.layout.page_tokens ||
      !std::ranges::all_of(claims, keeps_rows) || row_bytes_of(assembly) < sizeof(UnreadNote)) {
    return nullptr;
  }
  return std::make_unique<Backlog>(backend, passes, runner, resources, memory);
}

Backlog::Lists::Lists(Arena arena, const RunnerLimits& limits)
    : runs(arena.allocate<UnreadRun>(limits.step_rows)),
      rows(arena.allocate<BatchRow>(limits.step_rows)),
      tokens(arena.allocate<TokenId>(limits.step_tokens)),
      bytes(arena.used_bytes()) {}

Backlog::Backlog(Backend& backend, const SpeculationPasses& passes, const Runner& runner,
                 const StepResources& resources, MemoryPlan& memory)
    : backend_(backend),
      passes_(passes),
      runner_(runner),
      resources_(resources),
      memory_(memory.allocate("unread tokens", Lists(Arena(), runner.limits()).bytes)),
      staging_{backend.allocate_staging(memory_.bytes), memory_.bytes},
      device_(memory_.arena(), runner.limits()),
      staged_(staging_.arena(), runner.limits()),
      fence_(backend.make_fence()),
      tenants_(runner.limits().slots) {}

void Backlog::track(const StepPlan& plan, bool is_asleep) {
  for (const StepRow& row : plan.rows) {
    Tenant& tenant = tenants_[row.slot.value];
    if (tenant.generation != row.generation) {
      tenant = {.generation = row.generation};
    }
    tenant.start = row.start;
    tenant.may_have_notes |= is_asleep;
    tenant.noted_tokens += is_asleep ? std::max(row.token_count, 1) : 0;
  }
  // A page that is bound behind its row has been computed by another sequence.
  const Assembly& assembly = resources_.assembly;
  for (const PageBinding& binding : plan.bindings) {
    Tenant& tenant = tenants_[binding.slot.value];
    tenant.may_have_notes |= binding.group == assembly.claims.back().group &&
                             binding.index * assembly.layout.page_tokens < tenant.start;
  }
  step_may_follow_notes_ = std::ranges::any_of(
      plan.rows, [&](const StepRow& row) { return tenants_[row.slot.value].may_have_notes; });
}

void Backlog::note(const Batch& step, bool is_asleep) const {
  if (step_may_follow_notes_) {
    passes_.drafter().op->run(NoteUnread{step, plane(), /*was_followed=*/!is_asleep});
  }
}

double Backlog::waking_seconds(const StepPlan& plan) const {
  int64_t tokens = 0;
  for (const StepRow& row : plan.rows) {
    tokens += tenants_[row.slot.value].noted_tokens;
  }
  return tokens * seconds_per_token_;
}

bool Backlog::catch_up(const StepPlan& plan) {
  std::vector<SlotId> slots;
  for (const StepRow& row : plan.rows) {
    if (tenants_[row.slot.value].may_have_notes) {
      slots.push_back(row.slot);
    }
  }
  if (slots.empty()) {
    return true;
  }
  std::vector<UnreadRun> runs = find_unread(slots);
  const Clock::time_point start = Clock::now();
  const int page_tokens = resources_.assembly.layout.page_tokens;
  for (int spare_tokens = runner_.limits().step_tokens;
       !runs.empty() && spare_tokens >= page_tokens;) {
    const int tokens = read(runs, spare_tokens);
    spare_tokens -= tokens;
    read_tokens_ += tokens;
    runs = find_unread(slots);
  }
  spent_seconds_ += std::chrono::duration<double>(Clock::now() - start).count();
  if (!runs.empty()) {
    return false;
  }
  for (const SlotId slot : slots) {
    Tenant& tenant = tenants_[slot.value];
    tenant = {.generation = tenant.generation};
  }
  return true;
}

double Backlog::take_seconds() {
  if (read_tokens_ >= kLeastTimedTokens) {
    seconds_per_token_ = spent_seconds_ / read_tokens_;
  }
  read_tokens_ = 0;
  return std::exchange(spent_seconds_, 0);
}

Batch Backlog::batch_for(const BatchShape& shape) const {
  Batch batch = runner_.batch_for(shape, Upload(Arena(), {}));
  batch.rows = device_.rows;
  batch.fed_tokens = device_.tokens;
  return batch;
}

NotePlane Backlog::plane() const {
  const Assembly& assembly = resources_.assembly;
  return {.state = batch_for({}).state,
          .view = resources_.planes.back(),
          .group = assembly.claims.back().group,
          .heads = assembly.claims.back().heads,
          .row_bytes = row_bytes_of(assembly),
          .page_shift = std::countr_zero<unsigned>(assembly.layout.page_tokens)};
}

// Of slots that share their run, one stands for all. Every rank takes the first one's answer.
std::vector<UnreadRun> Backlog::find_unread(std::span<const SlotId> slots) const {
  const std::span found(staged_.runs, slots.size());
  const auto count = static_cast<int>(found.size());
  const auto bytes = static_cast<int64_t>(found.size_bytes());
  std::ranges::transform(slots, found.begin(), [](SlotId slot) { return UnreadRun{slot.value}; });
  backend_.upload(staged_.runs, device_.runs, bytes);
  passes_.drafter().op->run(FindUnread{device_.runs, count, plane()});
  backend_.download(device_.runs, staged_.runs, bytes);
  fence_->place();
  fence_->wait();
  if (Comm* comm = resources_.assembly.comm) {
    const Peer peer = resources_.assembly.mesh.in_stage();
    relay(comm->on_host(), peer, 0, {1, peer.peers - 1},
          Tensor::dense(staged_.runs, DType::kI32, count, sizeof(UnreadRun) / sizeof(int32_t)));
  }

  std::vector<UnreadRun> runs;
  std::set<int32_t> pages;
  for (const UnreadRun& run : found) {
    if (run.count > 0 && pages.insert(run.page).second) {
      runs.push_back(run);
    }
  }
  return runs;
}

// Enqueues one pass over as much of the runs as fits, and returns its tokens. A run is cut only
// between pages, because a pass may clear the rest of its last page, and the notes with it.
int Backlog::read(std::span<const UnreadRun> runs, int most_tokens) const {
  const int page_tokens = resources_.assembly.layout.page_tokens;
  BatchShape shape;
  for (const UnreadRun& run : runs) {
    const int room = most_tokens - shape.tokens;
    const int count = run.count <= room ? run.count : room - (run.start + room) % page_tokens;
    if (count > 0) {
      staged_.rows[shape.rows] = {.slot = run.slot, .token_count = count, .start = run.start};
      shape.add_row(count);
    }
  }
  const std::span rows(staged_.rows, shape.rows);
  std::ranges::partition(rows, [](const BatchRow& row) { return row.token_count == 1; });
  for (int first_token = 0; BatchRow & row : rows) {
    row.first_token = std::exchange(first_token, first_token + row.token_count);
  }
  backend_.upload(staged_.rows, device_.rows, static_cast<int64_t>(rows.size_bytes()));
  passes_.drafter().op->run(RecallUnread{device_.rows, shape.rows, device_.tokens, plane(),
                                         runner_.model().vocabulary()});
  passes_.read(batch_for(shape));
  return shape.tokens;
}

}  // namespace sapwood

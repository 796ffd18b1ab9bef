#include "sim/fake_tiers.h"

#include "sim/require.h"

namespace sapwood::sim {

using enum Transfer::Kind;

FakeTiers::FakeTiers(FakeExecutor& executor, const std::vector<int>& host_pages)
    : executor_(executor) {
  for (const int pages : host_pages) {
    host_.emplace_back(pages);
  }
}

void FakeTiers::start(const Transfer& transfer) {
  require(!transfer.pages.empty() || transfer.request.valid(), "a transfer has pages");
  require(in_flight_.emplace(transfer.id, transfer).second, "a transfer starts once");
  if (transfer.kind == kBackup || transfer.kind == kLoad || transfer.kind == kReceive) {
    for (const TransferPage& page : transfer.pages) {
      HostPage& target = host_[page.group].at(page.host.value);
      require(target.read_in <= executor_.collected(), "a host page outlasts its restores");
      target.cells.clear();
    }
  }
}

void FakeTiers::prepare(const StepPlan& plan) {
  require(!plan.after_backup.valid() || in_flight_.contains(plan.after_backup),
          "a step follows a backup that has started");
  run_backups(plan.after_backup);
  for (const auto& [group, source, target] : plan.restores) {
    HostPage& page = host_[group].at(source.value);
    require(!page.cells.empty(), "a restored page is in place");
    page.read_in = plan.id;
    executor_.restore(group, target, page.cells);
  }
}

TransferResult FakeTiers::finish(TransferId id, const Faults& faults) {
  const Transfer& transfer = in_flight_.at(id);
  if (transfer.kind == kBackup) {
    run_backups(id);
  } else if (transfer.kind == kOffer) {
    run_backups(in_flight_.rbegin()->first);
  }
  Random random(faults.seed);
  TransferResult result{.id = id};
  for (const TransferPage& page : transfer.pages) {
    const bool fails = faults.one_in > 0 && random.one_in(faults.one_in);
    result.succeeded.push_back(transfer.kind == kBackup || move_page(transfer.kind, page, fails));
  }
  in_flight_.erase(id);
  return result;
}

void FakeTiers::run_backups(TransferId last) {
  for (const auto& [id, transfer] : in_flight_) {
    if (transfer.kind == kBackup && last_run_backup_ < id && id <= last) {
      for (const TransferPage& page : transfer.pages) {
        host_[page.group][page.host.value].cells = executor_.confirmed(page.group, page.device);
      }
      last_run_backup_ = id;
    }
  }
}

bool FakeTiers::move_page(Transfer::Kind kind, const TransferPage& page, bool fails) {
  const std::pair key(page.hash, page.group);
  if (kind == kLookup) {
    return store_.contains(key) != fails;  // a hint may err either way
  }
  Cells& cells = host_[page.group].at(page.host.value).cells;
  const bool comes_in = kind == kLoad || kind == kReceive;
  if (fails || (comes_in && !store_.contains(key))) {
    return false;
  }
  if (comes_in) {
    cells = store_.at(key);
  } else {
    require(!cells.empty(), "a stored page is in place");
    require(store_.try_emplace(key, cells).first->second == cells, "a hash names one content");
  }
  return true;
}

}  // namespace sapwood::sim

// The host's pages and a store, which stands for peers too, behind the fake executor. Each transfer
// touches its pages at the worst moment that its contract allows, so that a missing fence leaves
// wrong stamps.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "sim/fake_executor.h"
#include "step/transfer.h"

namespace sapwood::sim {

class FakeTiers {
 public:
  // A seed that decides which pages of a transfer fail, and how often.
  struct Faults {
    uint64_t seed = 0;
    int one_in = 0;  // 0: never
  };

  FakeTiers(FakeExecutor& executor, const std::vector<int>& host_pages);

  void start(const Transfer& transfer);
  // Precedes the executor's launch.
  void prepare(const StepPlan& plan);
  TransferResult finish(TransferId id, const Faults& faults);

  const std::map<TransferId, Transfer>& in_flight() const { return in_flight_; }
  int stored_pages() const { return static_cast<int>(store_.size()); }
  void clear_store() { store_.clear(); }

 private:
  using Cells = std::vector<FakeExecutor::Cell>;

  struct HostPage {
    Cells cells;
    StepId read_in;
  };

  void run_backups(TransferId last);
  bool move_page(Transfer::Kind kind, const TransferPage& page, bool fails);

  FakeExecutor& executor_;
  std::vector<std::vector<HostPage>> host_;
  std::map<std::pair<Digest, int>, Cells> store_;  // by hash and group
  std::map<TransferId, Transfer> in_flight_;
  TransferId last_run_backup_;
};

}  // namespace sapwood::sim

// Runs plans on the fake model. It stamps every cached position in every group, checks the stamps
// on each read, and knows a sequence's prefix from nothing else. It also watches who uses each page
// when, so a breach of sharing or fencing shows even where it happens to leave the right stamps.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "sim/fake_model.h"
#include "sim/random.h"
#include "step/plan.h"

namespace sapwood::sim {

class FakeExecutor {
 public:
  // One position of a page, or one recurrent state.
  struct Cell {
    int position = -1;
    Stamp before = 0;
    Stamp after = 0;
    TokenId next = -1;  // with a lookahead

    bool operator==(const Cell&) const = default;
  };

  // The seed decides how many speculated tokens are accepted.
  FakeExecutor(const CacheLayout& layout, const StepLimits& limits, uint64_t seed);

  void launch(const StepPlan& plan);
  StepResult collect();

  // For the tiers.
  StepId collected() const { return collected_; }
  const std::vector<Cell>& confirmed(int group, PageId id) const;
  void restore(int group, PageId id, const std::vector<Cell>& cells);

 private:
  // Tenants are numbered as they come: one for each generation of each slot.
  struct Page {
    std::vector<Cell> cells;
    int writer = -1;
    int writers = 0;  // how often the writer has changed
    StepId written_in;
    int user = -1;
    StepId used_in;
    StepId used_by_another_in;
  };

  struct Entry {
    PageId page;
    int writers = 0;  // the page's, as the slot last saw it
    StepId bound_in;
  };

  struct Slot {
    int tenant = -1;
    uint32_t generation = 0;
    StepId used_in;
    int length = -1;
    TokenId last_token = -1;
    Stamp tallies = 0;
    std::vector<std::vector<Entry>> tables;  // [groups, table pages]
  };

  // A plan's lists, or one row's share of them.
  struct Lists {
    std::span<const TokenId> fed;
    std::span<const TokenId> watched;
    std::span<const TokenBias> biases;
    std::span<const TokenId> history;
  };

  bool is_recurrent(int group) const;
  void seat(const StepRow& row);
  void bind(const PageBinding& binding);
  Page& use(int tenant, int group, PageId id, bool writes);
  Cell& cell(Slot& slot, int group, int position, bool writes);
  Slot& owner_of_state(const StepPlan& plan, int group, PageId page);
  Stamp read_prefix(Slot& slot, int group, int length, TokenId next);
  void write(Slot& slot, const Cell& written, bool accepted);
  void restart_tallies(const StepRow& row, std::span<const TokenId> history);
  int draw_advance(int start);
  void run_row(const StepRow& row, const Lists& lists, StepResult& result);

  CacheLayout layout_;
  StepLimits limits_;
  Random random_;
  std::vector<std::vector<Page>> pools_;
  std::vector<Slot> slots_;
  int tenants_ = 0;
  StepId running_;
  StepId collected_;
  std::deque<StepResult> results_;
};

}  // namespace sapwood::sim

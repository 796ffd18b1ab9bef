#include "sim/fake_executor.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "format/snapshot_interval.h"
#include "sim/require.h"

namespace sapwood::sim {
namespace {

template <class T>
std::span<T> take(std::span<T>& list, int count) {
  require(count <= std::ssize(list), "a plan has all that its rows name");
  return std::exchange(list, list.subspan(count)).first(count);
}

}  // namespace

FakeExecutor::FakeExecutor(const CacheLayout& layout, const StepLimits& limits, uint64_t seed)
    : layout_(layout), limits_(limits), random_(seed), slots_(limits.slots) {
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    const int cells = is_recurrent(group) ? 1 : layout.page_tokens;
    pools_.emplace_back(limits.pages[group], Page{.cells = std::vector<Cell>(cells)});
  }
}

void FakeExecutor::launch(const StepPlan& plan) {
  require(plan.id.value == ++running_.value, "steps are numbered in order");
  int fed_tokens = 0;
  for (const StepRow& row : plan.rows) {
    seat(row);
    fed_tokens += std::max(row.token_count, 1);
  }
  require(fed_tokens > 0 && fed_tokens <= limits_.step_tokens, "a step keeps to its budget");
  for (const PageBinding& binding : plan.bindings) {
    bind(binding);
  }
  for (const auto& [group, source, target] : plan.copies_before) {
    Slot& slot = owner_of_state(plan, group, target);
    cell(slot, group, 0, true) = use(slot.tenant, group, source, false).cells[0];
  }
  StepResult& result = results_.emplace_back(StepResult{.id = plan.id});
  auto [fed, watched, biases, history] =
      Lists{plan.tokens, plan.watched, plan.biases, plan.histories};
  for (const StepRow& row : plan.rows) {
    run_row(row,
            {take(fed, row.token_count), take(watched, row.watched_count),
             take(biases, row.bias_count), take(history, row.history_count)},
            result);
  }
  require(fed.empty() && watched.empty() && biases.empty() && history.empty(),
          "a plan has no more");
  for (const auto& [group, source, target] : plan.copies_after) {
    Slot& slot = owner_of_state(plan, group, source);
    use(slot.tenant, group, target, true).cells[0] = cell(slot, group, 0, false);
  }
}

StepResult FakeExecutor::collect() {
  StepResult result = std::move(results_.front());
  results_.pop_front();
  collected_ = result.id;
  return result;
}

const std::vector<FakeExecutor::Cell>& FakeExecutor::confirmed(int group, PageId id) const {
  const Page& page = pools_[group].at(id.value);
  require(page.written_in <= collected_, "a page is backed up only while it is confirmed");
  return page.cells;
}

void FakeExecutor::restore(int group, PageId id, const std::vector<Cell>& cells) {
  Page& page = pools_[group].at(id.value);
  require(page.used_in <= collected_, "a page is restored only after its fence");
  page = {.cells = cells, .writers = page.writers + 1};
}

bool FakeExecutor::is_recurrent(int group) const {
  return layout_.groups[group].retention.kind == Retention::Kind::kSnapshot;
}

void FakeExecutor::seat(const StepRow& row) {
  Slot& slot = slots_.at(row.slot.value);
  require(slot.used_in != running_, "a slot has one row in a step");
  if (slot.tenant < 0 || slot.generation != row.generation) {
    require(slot.used_in <= collected_, "a slot changes hands only after its fence");
    const std::vector<Entry> table(ceil_div(limits_.context_tokens, layout_.page_tokens));
    slot = {.tenant = tenants_++,
            .generation = row.generation,
            .tables = std::vector(layout_.groups.size(), table)};
  }
  slot.used_in = running_;
}

void FakeExecutor::bind(const PageBinding& binding) {
  Entry& entry = slots_.at(binding.slot.value).tables.at(binding.group).at(binding.index);
  require(entry.bound_in != running_, "a plan binds an entry once");
  entry = {binding.page, pools_[binding.group].at(binding.page.value).writers, running_};
}

FakeExecutor::Page& FakeExecutor::use(int tenant, int group, PageId id, bool writes) {
  Page& page = pools_[group].at(id.value);
  if (page.user != tenant) {
    page.used_by_another_in = page.used_in;
    page.user = tenant;
  }
  page.used_in = running_;
  if (writes) {
    require(page.used_by_another_in <= collected_, "a page changes hands only after its fence");
    page.writers += page.writer == tenant ? 0 : 1;
    page.writer = tenant;
    page.written_in = running_;
  }
  require(page.writer == tenant || page.written_in <= collected_, "shared pages are confirmed");
  return page;
}

FakeExecutor::Cell& FakeExecutor::cell(Slot& slot, int group, int position, bool writes) {
  Entry& entry = slot.tables[group].at(position / layout_.page_tokens);
  require(entry.page.valid(), "a row's pages are bound");
  require(entry.writers == pools_[group][entry.page.value].writers, "no shared page is written");
  Page& page = use(slot.tenant, group, entry.page, writes);
  entry.writers = page.writers;
  return page.cells[position % layout_.page_tokens];
}

FakeExecutor::Slot& FakeExecutor::owner_of_state(const StepPlan& plan, int group, PageId page) {
  const auto row = std::find_if(plan.rows.begin(), plan.rows.end(), [&](const StepRow& candidate) {
    return slots_[candidate.slot.value].tables[group][0].page == page;
  });
  require(is_recurrent(group) && row != plan.rows.end(), "one end of a copy is a row's live state");
  return slots_[row->slot.value];
}

// Reads all that the token at position `length` would, and gives the stamp of what precedes it.
Stamp FakeExecutor::read_prefix(Slot& slot, int group, int length, TokenId next) {
  const Retention& retention = layout_.groups[group].retention;
  const int span = retention.kind == Retention::Kind::kAll ? length
                   : is_recurrent(group)                   ? 1
                                                           : retention.tokens - 1;
  const int first = std::max(length - span, 0);
  Stamp prefix = 0;
  for (int position = first; position < length; ++position) {
    const Cell& read = cell(slot, group, is_recurrent(group) ? 0 : position, false);
    require(read.position == position, "a cell holds the position that is read");
    require(position == first || read.before == prefix, "cells belong to one prefix");
    require(layout_.lookahead == 0 || position + 1 < length || read.next == next,
            "a cell that looks ahead has seen the right token");
    prefix = read.after;
  }
  return prefix;
}

// A rejected draft spoils its place in a page, and leaves recurrent state alone.
void FakeExecutor::write(Slot& slot, const Cell& written, bool accepted) {
  require(written.position < limits_.context_tokens, "a row stays inside the context");
  for (int group = 0; group < std::ssize(pools_); ++group) {
    if (!is_recurrent(group)) {
      cell(slot, group, written.position, true) = accepted ? written : Cell{};
    } else if (accepted) {
      cell(slot, group, 0, true) = written;
    }
  }
}

void FakeExecutor::restart_tallies(const StepRow& row, std::span<const TokenId> history) {
  Stamp& tallies = slots_[row.slot.value].tallies;
  require(history.empty() || tallies == 0, "a tenant's history is sent once");
  for (int position = 0; position < std::ssize(history); ++position) {
    tallies += tally(history[position], position < row.history_prompt_count);
  }
}

int FakeExecutor::draw_advance(int start) {
  const int advance = random_.between(1, limits_.max_advance);
  const int interval = snapshot_interval(layout_);
  return interval > 0 ? std::min(advance, interval - start % interval) : advance;
}

void FakeExecutor::run_row(const StepRow& row, const Lists& lists, StepResult& result) {
  const auto& [fed, watched, biases, history] = lists;
  restart_tallies(row, history);
  Slot& slot = slots_[row.slot.value];
  const bool continues = fed.empty();
  require(!continues || (row.samples && slot.last_token >= 0 && slot.length <= row.start),
          "a row continues from a sample, at or before its bound");
  require(continues || slot.length < 0 || slot.length == row.start, "chunks follow each other");
  const int start = continues ? slot.length : row.start;
  const TokenId first = continues ? slot.last_token : fed[0];
  Stamp prefix = read_prefix(slot, 0, start, first);
  for (int group = 1; group < std::ssize(pools_); ++group) {
    require(read_prefix(slot, group, start, first) == prefix, "all groups hold the same prefix");
  }

  RowResult answer{.slot = row.slot, .generation = row.generation};
  const int count = continues ? draw_advance(start) : row.token_count;
  const int scored_end = row.samples ? count - 1 : count;
  require(row.scored_count <= scored_end, "a row scores only what it feeds");
  for (int index = 0; index < count; ++index) {
    const Stamp before =
        std::exchange(prefix, extend(prefix, continues ? slot.last_token : fed[index]));
    TokenId next = index + 1 < row.token_count ? fed[index + 1] : row.next_prompt_token;
    slot.last_token = -1;
    if (continues || index == scored_end) {
      slot.last_token =
          result.tokens.emplace_back(sample(prefix, row.sampling, slot.tallies, biases));
      slot.tallies += tally(slot.last_token, false);
      next = slot.last_token;
      ++answer.token_count;
      if (row.wants_state) {
        answer.states.push_back(static_cast<float>(slot.last_token));
      }
      if (row.wants_logprob) {
        answer.output.push_back(score(prefix, slot.last_token, row.top_count, watched));
      }
    } else if (index >= scored_end - row.scored_count) {
      answer.prompt.push_back(score(prefix, next, row.top_count, watched));
    }
    write(slot, {start + index, before, prefix, layout_.lookahead > 0 ? next : -1}, true);
  }
  for (int index = count; continues && index < limits_.max_advance; ++index) {
    write(slot, {.position = start + index}, false);
  }
  slot.length = start + count;
  result.rows.push_back(std::move(answer));
}

}  // namespace sapwood::sim

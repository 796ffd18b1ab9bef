// The tasks that keep the tokens which a sleeping draft has not read.
//
// A note of each token lies where the draft would have cached it. So it is shared and moved between
// tiers with its page, takes no memory, and is gone as soon as the draft reads the token.
#pragma once

#include "ops/attention.h"
#include "ops/speculation/round.h"

namespace sapwood {

struct UnreadNote {
  static constexpr uint32_t kLowSeal = 0x2d6e3a75;
  static constexpr uint32_t kHighSeal = 0x31642f72;

  static constexpr UnreadNote of(TokenId token) { return {kLowSeal, kHighSeal, token}; }
  constexpr bool is_sealed() const { return low == kLowSeal && high == kHighSeal; }

  uint32_t low = 0;
  uint32_t high = 0;
  TokenId token = 0;
};

// One layer's share of a plane of the draft, whose page is [heads, page_tokens] equal rows. Every
// head has the note, since another server's ranks may divide them otherwise.
struct NotePlane {
  constexpr int32_t page(int slot, int position) const {
    return state.page_table(group, slot)[position >> page_shift];
  }

  SAPWOOD_TASK UnreadNote& at(int slot, int position, int head = 0) const {
    const int row = (head << page_shift) + (position & ((1 << page_shift) - 1));
    return *reinterpret_cast<UnreadNote*>(view.data + page(slot, position) * view.page_bytes +
                                          row * row_bytes);
  }

  // The first position of [first, end) that has a note, or that has none. Failing that, `end`.
  SAPWOOD_TASK int find(const auto& team, int slot, int first, int end, bool noted) const {
    return end - static_cast<int>(team.largest(end - first, [&](int offset) -> uint64_t {
             return at(slot, first + offset).is_sealed() == noted ? end - first - offset : 0;
           }));
  }

  SlotState state;
  PlaneView view;
  int group = 0;
  int heads = 0;
  int row_bytes = 0;
  int page_shift = 0;
};

// Notes the tokens of a step. If the draft has followed it, that was in vain only for rows that
// have earlier notes, and the others get none.
struct NoteUnread {
  constexpr int blocks() const { return step.shape.rows; }

  SAPWOOD_TASK void operator()(const auto& team, int index) const {
    const BatchRow row = step.rows[index];
    const int start = step.positions[row.first_token];
    if (was_followed && plane.find(team, row.slot, 0, start, /*noted=*/true) == start) {
      return;
    }
    team.each(row.token_count * plane.heads, [&](int place) {
      const int offset = place / plane.heads;
      plane.at(row.slot, start + offset, place % plane.heads) =
          UnreadNote::of(step.tokens[row.first_token + offset]);
    });
  }

  Batch step;
  NotePlane plane;
  bool was_followed = false;
};

// The first positions in a row of a slot that have notes.
struct UnreadRun {
  int32_t slot = 0;
  int32_t start = 0;
  int32_t count = 0;
  int32_t page = 0;  // of the first, which slots with a common prefix share
};

// Completes runs that name only their slots.
struct FindUnread {
  constexpr int blocks() const { return count; }

  SAPWOOD_TASK void operator()(const auto& team, int index) const {
    const int slot = runs[index].slot;
    const int length = plane.state.lengths[slot];
    const int start = plane.find(team, slot, 0, length, /*noted=*/true);
    const int end = plane.find(team, slot, start, length, /*noted=*/false);
    team.each(end > start ? 1 : 0,
              [&](int) { runs[index] = {slot, start, end - start, plane.page(slot, start)}; });
  }

  UnreadRun* runs = nullptr;
  int count = 0;
  NotePlane plane;
};

// Fetches the tokens of a pass from their notes. A page may have come from elsewhere, so whatever a
// note holds becomes a valid token.
struct RecallUnread {
  constexpr int blocks() const { return count; }

  SAPWOOD_TASK void operator()(const auto& team, int index) const {
    const BatchRow row = rows[index];
    team.each(row.token_count, [&](int offset) {
      const TokenId token = plane.at(row.slot, row.start + offset).token;
      tokens[row.first_token + offset] = token >= 0 && token < vocabulary ? token : 0;
    });
  }

  const BatchRow* rows = nullptr;
  int count = 0;
  TokenId* tokens = nullptr;
  NotePlane plane;
  int vocabulary = 0;
};

}  // namespace sapwood

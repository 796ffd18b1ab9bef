// The task that compacts accepted paths in planes whose positions are dealt out to several ranks;
// see ops/stripe.h. A token that moves may change its rank, so it goes by way of a mailbox.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "ops/attention.h"
#include "ops/speculation/round.h"
#include "ops/stripe.h"

namespace sapwood {

// One layer's share of a plane whose page has a row for each of the stripe's positions.
struct StripedPlane {
  PlaneView view;
  int32_t group = 0;
  int32_t first_word = 0;  // of its row, among those that a token has in all planes
  int32_t words = 0;
};

// Runs twice, with an exchange between: to post the rows that leave this rank's positions, and to
// take those that come to them. A mailbox is [ranks, rows, letters, token_words].
struct MailPaths : Round {
  // How many of a path's drafts can end up on one rank.
  static constexpr int letters(const RoundShape& shape, int ranks) {
    return ceil_div(shape.longest_path() - 1, ranks);
  }

  constexpr int blocks() const { return step.shape.rows * plane_count; }

  SAPWOOD_TASK void operator()(const auto& team, int block) const {
    const int row = block / plane_count;
    const StripedPlane plane = planes[block % plane_count];
    const int32_t* path = paths + row * shape.width;
    team.each((shape.longest_path() - 1) * plane.words, [&](int index) {
      const int offset = 1 + index / plane.words;
      const int word = index % plane.words;
      if (path[offset] <= offset) {  // it stays, or the path has ended
        return;
      }
      const int source = starts[row] + path[offset];
      const int target = starts[row] + offset;
      if (posts && stripe.holds(source)) {
        uint32_t* mailbox = stripe.holds(target) ? incoming : outgoing;
        letter(mailbox, target, row, offset)[plane.first_word + word] =
            cached(plane, row, source)[word];
      } else if (!posts && stripe.holds(target)) {
        cached(plane, row, target)[word] =
            letter(incoming, source, row, offset)[plane.first_word + word];
      }
    });
  }

  // To or from the rank that holds `position`.
  SAPWOOD_TASK uint32_t* letter(uint32_t* mailbox, int position, int row, int offset) const {
    const int64_t batch = int64_t{position % stripe.ranks} * step.shape.rows + row;
    return mailbox +
           (batch * letters(shape, stripe.ranks) + (offset - 1) / stripe.ranks) * token_words;
  }

  SAPWOOD_TASK uint32_t* cached(const StripedPlane& plane, int row, int position) const {
    const int32_t page = step.state.page_table(plane.group, slot(row))[position / page_tokens];
    return reinterpret_cast<uint32_t*>(plane.view.data + page * plane.view.page_bytes) +
           position % page_tokens / stripe.ranks * plane.words;
  }

  const int32_t* paths = nullptr;  // as in AcceptPaths
  const StripedPlane* planes = nullptr;
  int plane_count = 0;
  int page_tokens = 0;
  int token_words = 0;
  Stripe stripe;
  uint32_t* outgoing = nullptr;
  uint32_t* incoming = nullptr;
  bool posts = true;
};

}  // namespace sapwood

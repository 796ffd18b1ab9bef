// What a retention rule means in pages.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "base/arithmetic.h"
#include "format/cache_layout.h"

namespace sapwood {

inline bool keeps_snapshots(const Retention& retention) {
  return retention.kind == Retention::Kind::kSnapshot;
}

// A sequence resumes at `position` from the cached pages between this index and that position. For
// a snapshot group that is a single one: the state after the page before.
inline int first_needed_page(const Retention& retention, int position, int page_tokens) {
  switch (retention.kind) {
    case Retention::Kind::kWindow:
      return std::max(position - retention.tokens + 1, 0) / page_tokens;
    case Retention::Kind::kSnapshot:
      return std::max(position / page_tokens - 1, 0);
    case Retention::Kind::kAll:
      break;
  }
  return 0;
}

// The most pages, up to `most_pages`, after which every group can resume, given whether it
// `has(page, group)`.
int longest_hit(const CacheLayout& layout, int most_pages, const auto& has) {
  int hit_pages = 0;
  std::vector<int> unbroken_from(layout.groups.size());
  for (int pages = 1; pages <= most_pages; ++pages) {
    bool resumable = true;
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      if (!has(pages - 1, group)) {
        unbroken_from[group] = pages;
      }
      resumable &=
          unbroken_from[group] <= first_needed_page(layout.groups[group].retention,
                                                    pages * layout.page_tokens, layout.page_tokens);
    }
    hit_pages = resumable ? pages : hit_pages;
  }
  return hit_pages;
}

// The most pages that a sequence of any length needs at once to feed `fed_tokens`.
inline int most_needed_pages(const Retention& retention, int fed_tokens, int page_tokens) {
  switch (retention.kind) {
    case Retention::Kind::kWindow:
      return static_cast<int>(ceil_div(int64_t{retention.tokens} + fed_tokens - 2, page_tokens)) +
             1;
    case Retention::Kind::kSnapshot:
      return 1;
    case Retention::Kind::kAll:
      break;
  }
  return std::numeric_limits<int>::max();
}

}  // namespace sapwood

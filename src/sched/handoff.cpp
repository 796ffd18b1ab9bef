// How a prefill server's scheduler offers a prompt's pages to a decode server.
#include <algorithm>

#include "sched/paged_cache.h"
#include "sched/retention.h"

namespace sapwood {

// The decode server resumes at the last page boundary that leaves it a token to feed.
void PagedCache::hand_off(const Lease& lease, Sequence& sequence) {
  const int end = std::min(lease.published_pages, lease.repeat_position / page_tokens_);
  const int first = sequence.offered_pages;
  if (first >= end) {
    return;
  }
  std::vector<NodeId> nodes(lease.published_pages - first, lease.tip);
  for (auto index = std::ssize(nodes) - 1; index > 0; --index) {
    nodes[index - 1] = tree_.parent(nodes[index]);
  }
  for (int page = first; page < end; ++page) {
    for (int group = 0; group < group_count(); ++group) {
      if (page >=
          first_needed_page(groups_[group].retention, lease.repeat_position, page_tokens_)) {
        host_.offer(sequence.request.id, nodes[page - first], group);
      }
    }
  }
  sequence.offered_pages = end;
}

}  // namespace sapwood

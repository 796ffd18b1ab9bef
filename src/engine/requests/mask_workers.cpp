#include "engine/requests/mask_workers.h"

#include <algorithm>

#include "backend/ref/host_limits.h"
#include "base/log.h"

namespace sapwood {
namespace {

constexpr int kMaxThreads = 8;

// A draft that the grammar forbids is never accepted, so its mask may be anything.
Status fill_tree(Matcher& matcher, std::span<const DraftedToken> tree, std::span<uint32_t> masks) {
  const size_t words = masks.size() / std::max<size_t>(tree.size(), 1);
  Status status = matcher.fill_mask(masks.first(words));
  std::vector<TokenId> path;
  for (int node = 1; status && node < std::ssize(tree); ++node) {
    path.clear();
    for (int above = node; above > 0; above = tree[above].parent) {
      path.insert(path.begin(), tree[above].token);
    }
    status = matcher.fill_mask_after(path, masks.subspan(node * words, words));
  }
  return status;
}

}  // namespace

std::vector<RequestId> MaskWorkers::fill(std::span<const MaskedRow> rows,
                                         std::span<const DraftedToken> trees,
                                         std::span<uint32_t> masks) {
  if (!pool_) {
    pool_ = std::make_unique<cpu::ThreadPool>(std::clamp(ref::usable_cores(), 1, kMaxThreads));
  }
  const size_t words = masks.size() / rows.size();
  const size_t width = trees.size() / rows.size();
  std::vector<Status> outcomes(rows.size(), Ok{});
  pool_->run(static_cast<int>(rows.size()), [&](int index, int /*thread*/) {
    if (Matcher* matcher = rows[index].matcher) {
      outcomes[index] = fill_tree(*matcher, trees.subspan(index * width, width),
                                  masks.subspan(index * words, words));
    }
  });
  std::vector<RequestId> failed;
  for (size_t index = 0; index < rows.size(); ++index) {
    if (!outcomes[index]) {
      log_warning("a request is aborted: {}", outcomes[index].error().message);
      failed.push_back(rows[index].request);
    }
  }
  return failed;
}

}  // namespace sapwood

#include "exec/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "exec/pool.h"

namespace sapwood {
namespace {

// A GPU's driver takes memory of its own for graphs and for kernels as they are first used.
constexpr int64_t kUsualDriverBytes = int64_t{1} << 30;
constexpr int64_t kLeastDriverBytes = int64_t{256} << 20;

constexpr int64_t kUsualHostCacheBytes = int64_t{2} << 30;

// The scheduler keeps a record of each page. Only a toy model has pages small enough to get here.
constexpr int kMaxPages = 1 << 24;

// Recurrent states: one that is live and one snapshot at the least, and a snapshot for every so
// many cached tokens, since prompts end and branch far more often than the interval comes round.
constexpr int64_t kLeastStates = 2;
constexpr int kTokensPerSnapshot = 2048;

// The ranks and replicas on a host each get an equal part of its memory.
DeviceMemory own_part(DeviceMemory memory, const ExecutorOptions& options, bool is_host) {
  const int parts = is_host ? options.mesh.devices() / options.machines : 1;
  memory.total_bytes /= parts;
  memory.free_bytes = (memory.free_bytes + memory.allocated_bytes) / parts - memory.allocated_bytes;
  return memory;
}

int64_t spare_bytes(const ExecutorOptions& options, const DeviceMemory& whole, bool is_host) {
  const DeviceMemory memory = own_part(whole, options, is_host);
  if (!options.memory_fraction) {
    return memory.free_bytes - (is_host ? 0 : kUsualDriverBytes);
  }
  const auto share_bytes = static_cast<int64_t>(*options.memory_fraction * memory.total_bytes);
  return std::min(share_bytes - memory.allocated_bytes,
                  memory.free_bytes - (is_host ? 0 : kLeastDriverBytes));
}

[[noreturn]] void refuse(std::string_view purpose, int64_t bytes, int64_t spare,
                         const DeviceMemory& memory) {
  throw StartupError(
      "not enough memory for {}: {} are needed and {} are left, with {} of {} taken by the model "
      "and its buffers. Lower --chunked-prefill-size, --max-running-requests or --context-length, "
      "raise --mem-fraction-static, or use a smaller model",
      purpose, format_bytes(bytes), format_bytes(std::max<int64_t>(spare, 0)),
      format_bytes(memory.allocated_bytes), format_bytes(memory.total_bytes));
}

// Sizes every group's pool from one number: the pages of a group that keeps all positions. A
// recurrent state can outweigh thousands of tokens, so states get at most half of the budget.
class PoolSizes {
 public:
  PoolSizes(const CacheLayout& layout, const BackendOptions& limits, int64_t budget_bytes)
      : layout_(layout), limits_(limits), budget_bytes_(budget_bytes) {
    int64_t state_bytes = 0;
    for (const CacheGroup& group : layout.groups) {
      state_bytes += group.retention.kind == Retention::Kind::kSnapshot ? group.page_bytes() : 0;
    }
    most_states_ = std::clamp<int64_t>(budget_bytes / 2 / std::max<int64_t>(state_bytes, 1),
                                       kLeastStates, kMaxPages);
  }

  std::vector<int> pages(int full_pages) const {
    std::vector<int> pages(layout_.groups.size());
    std::ranges::transform(layout_.groups, pages.begin(), [&](const CacheGroup& group) {
      return group_pages(group.retention, full_pages);
    });
    return pages;
  }

  int64_t bytes(int full_pages) const {
    int64_t total = 0;
    for (const CacheGroup& group : layout_.groups) {
      total += Pool::bytes(group, group_pages(group.retention, full_pages));
    }
    return total;
  }

  // 0 if not even one page fits.
  int most_that_fit(int most_pages) const {
    int fits = 0;
    for (int too_many = most_pages + 1; too_many - fits > 1;) {
      const int middle = fits + (too_many - fits) / 2;
      (bytes(middle) <= budget_bytes_ ? fits : too_many) = middle;
    }
    return fits;
  }

 private:
  int group_pages(const Retention& retention, int full_pages) const {
    const int64_t slots = limits_.max_rows;
    const int64_t page_tokens = layout_.page_tokens;
    switch (retention.kind) {
      case Retention::Kind::kAll:
        return full_pages;
      case Retention::Kind::kWindow: {
        if (layout_.groups.size() == 1) {
          return full_pages;
        }
        // Each slot's window, the steps in flight, and the ends of some cached prefixes.
        const int64_t running =
            slots * (ceil_div(retention.tokens, page_tokens) + 2) +
            Executor::kMaxStepsInFlight * ceil_div(limits_.max_tokens, page_tokens);
        return std::min<int64_t>(full_pages, running + full_pages / 4);
      }
      case Retention::Kind::kSnapshot:
        // Each slot's live state and the end of its prompt. Neither is of use without a page.
        return std::min({most_states_, kLeastStates * full_pages,
                         2 * slots + full_pages * page_tokens / kTokensPerSnapshot});
    }
    SAPWOOD_UNREACHABLE();
  }

  const CacheLayout& layout_;
  const BackendOptions& limits_;
  int64_t budget_bytes_;
  int64_t most_states_ = 0;
};

}  // namespace

MemoryPlan::MemoryPlan(Backend& backend, const ExecutorOptions& options)
    : backend_(backend),
      options_(options),
      weight_bytes_(backend.memory().allocated_bytes),
      uses_(backend.memory().workspaces) {
  for (const MemoryUse& workspace : uses_) {
    weight_bytes_ -= workspace.bytes;
  }
}

Allocation MemoryPlan::allocate(std::string_view purpose, int64_t bytes) {
  const DeviceMemory memory = backend_.memory();
  const int64_t spare = spare_bytes(options_, memory, backend_.is_host());
  if (bytes > spare && !options_.backend.only_plans()) {
    refuse(purpose, bytes, spare, memory);
  }
  uses_.push_back({std::string(purpose), bytes});
  return {backend_.allocate(bytes), bytes};
}

std::string MemoryPlan::summary() const {
  std::string text = "weights " + format_bytes(weight_bytes_);
  for (const auto& [purpose, bytes] : uses_) {
    text += format(", {} {}", purpose, format_bytes(bytes));
  }
  return text;
}

std::vector<int> plan_cache(const CacheLayout& layout, const ExecutorOptions& options,
                            const DeviceMemory& memory, bool is_host) {
  const int64_t spare = spare_bytes(options, memory, is_host);
  int64_t budget_bytes = spare;
  int wanted_pages = kMaxPages;
  if (options.max_cache_tokens) {
    if (*options.max_cache_tokens < layout.page_tokens) {
      throw StartupError("--max-total-tokens is {}, which is less than one page of {} tokens",
                         *options.max_cache_tokens, layout.page_tokens);
    }
    wanted_pages = std::min<int64_t>(*options.max_cache_tokens / layout.page_tokens, kMaxPages);
  } else if (is_host && !options.memory_fraction) {
    // The host is shared with other programs, so it gives only what one full context needs.
    const int context_pages = ceil_div(options.backend.context_tokens, layout.page_tokens);
    const int64_t most_bytes = std::min(spare, own_part(memory, options, is_host).total_bytes / 4);
    const int64_t context_bytes =
        PoolSizes(layout, options.backend, most_bytes).bytes(context_pages);
    budget_bytes = std::min(std::max(kUsualHostCacheBytes, context_bytes), most_bytes);
  }

  const PoolSizes sizes(layout, options.backend, budget_bytes);
  const int pages = sizes.most_that_fit(wanted_pages);
  if (pages == 0) {
    refuse("the cache", sizes.bytes(1), spare, memory);
  }
  if (options.max_cache_tokens && pages < wanted_pages && !options.backend.only_plans()) {
    log_warning("--max-total-tokens is {}, but memory holds only {}", *options.max_cache_tokens,
                int64_t{pages} * layout.page_tokens);
  }
  return sizes.pages(pages);
}

int usable_slots(const CacheLayout& layout, const std::vector<int>& pages, int slots) {
  for (size_t group = 0; group < pages.size(); ++group) {
    if (layout.groups[group].retention.kind == Retention::Kind::kSnapshot) {
      slots = std::min(slots, pages[group] - ceil_div(pages[group], 4));
    }
  }
  return slots;
}

int64_t missing_cache_bytes(const CacheLayout& layout, const ExecutorOptions& options,
                            const DeviceMemory& memory, bool is_host) {
  const int64_t least_bytes = PoolSizes(layout, options.backend, 0).bytes(1);
  return std::max<int64_t>(least_bytes - spare_bytes(options, memory, is_host), 0);
}

}  // namespace sapwood

// Attention for drafts, in a cache whose unwritten parts hold NaN. The truth for each token of a
// tree is the reference's ordinary causal attention over the path that leads to it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/stripes.h"
#include "ops/tree_mask.h"
#include "ops/trees.h"

namespace sapwood {
namespace {

const Parents kChain = {-1, 0, 1, 2};

Parents bushy_tree() {
  Parents parents = {-1};
  for (int node = 1; node < 64; ++node) {
    parents.push_back((node - 1) / 3);
  }
  return parents;
}

struct DraftCase {
  std::string name;
  int query_heads;
  int kv_heads;
  int head_size;
  Parents parents;
  std::vector<int> trunks;  // the positions that each row has cached
  int window = 0;
  int page_tokens = 16;
  bool sinks = false;
  CacheCode code = CacheCode::kNone;
  int stripes = 1;
  DualChunk chunks{};  // nothing rotates without them

  int qkv_size() const { return (query_heads + 2 * kv_heads) * head_size; }
  int width() const { return static_cast<int>(parents.size()); }
};

const std::vector<DraftCase> kDraftCases = {
    {"chain", 8, 2, 128, kChain, {0, 1, 14, 16, 130}},
    {"chain_of_one_head", 2, 2, 64, {-1, 0}, {31}},
    {"long_chain", 4, 1, 128, kChain, {2500, 3}},
    {"many_wide_chains", 32, 4, 64, kChain, std::vector<int>(36, 19)},
    {"tree", 7, 1, 80, kTree, {0, 13, 200}},
    {"long_tree", 4, 2, 64, kTree, {1700}, 0, 1, /*sinks=*/true},
    {"bushy_tree", 3, 1, 256, bushy_tree(), {5, 70}, 0, 64},
    {"window_inside_a_tree", 4, 2, 64, kTree, {1, 40}, 2, 4},
    {"long_window", 4, 2, 64, kTree, {1500, 20}, 900},
    {"coded_tree", 4, 2, 128, kTree, {500, 9}, 0, 16, false, CacheCode::kE4M3},
    {"striped_chain", 8, 1, 128, kChain, {0, 1, 14, 900}, 0, 16, true, {}, 2},
    {"striped_tree", 4, 1, 64, kTree, {0, 2, 13, 200}, 0, 8, false, {}, 8},
    {"striped_window", 3, 1, 64, bushy_tree(), {5, 70}, 3, 4, true, CacheCode::kE4M3, 4},
    {"dual_chunk_chain", 4, 2, 128, kChain, {30, 63, 100}, 0, 16, false, {}, 1, {32, 40, 50}},
    {"dual_chunk_tree", 4, 2, 64, kTree, {0, 18, 39, 61}, 0, 16, false, {}, 1, {21, 30, 40}},
    {"dual_chunk_window", 2, 1, 64, bushy_tree(), {3, 20}, 6, 4, false, {}, 1, {2, 5}},
};

class DraftRun {
 public:
  DraftRun(const DraftCase& test, const Target& target)
      : test_(test), options_(options_for(test)), device_(target, options_) {
    AttentionSpec spec = {test.query_heads, test.kv_heads, test.head_size};
    spec.scale = 1 / std::sqrt(static_cast<float>(test.head_size));
    spec.sinks = test.sinks ? device_->load_floats(noise(1, test.query_heads, 4, 4)) : nullptr;
    if (test.chunks) {
      spec.rotary_size = test.head_size;
      spec.chunks = test.chunks;
      rotary_ = device_->bind_rotary({noise(2, test.head_size / 2), 1, test.chunks});
    }
    Ops fillers;
    for (int rank = 0; rank < test.stripes; ++rank) {
      spec.stripe = {rank, test.stripes};
      spec.window = test.window;
      attentions_.push_back(device_->bind_attention(spec));
      spec.window = 1;
      fillers.push_back(device_->bind_attention(spec));
      spec.sinks = nullptr;
    }
    step_ops_ = device_->bind_step_ops({.vocabulary = 32, .max_logit_rows = 1});
    device_->finish_loading();
    batch_.emplace(device_, options_);
    cache_trunks(fillers);
  }

  Floats all_at_once() {
    Step step;
    Floats qkv;
    std::vector<uint64_t> skipped;
    std::vector<int32_t> depths;
    for (int slot = 0; slot < std::ssize(test_.trunks); ++slot) {
      step.rows.push_back({slot, 0, test_.width(), test_.trunks[slot]});
      for (int node = 0; node < test_.width(); ++node) {
        append_draft(slot, node, qkv);
        skipped.push_back(skipped_by(test_.parents, node));
        depths.push_back(TreeMask{test_.trunks[slot] + node, skipped.back()}.depth());
      }
    }
    Batch batch = batch_->upload(step);
    batch.shape.tentative = true;
    batch.skipped = std::ranges::max(skipped) > 0 ? device_.put(skipped) : nullptr;
    return run(attentions_, batch, qkv, device_.put(depths));
  }

  Floats path_by_path() {
    Floats outputs;
    for (int slot = 0; slot < std::ssize(test_.trunks); ++slot) {
      for (int node = 0; node < test_.width(); ++node) {
        std::vector<int> path;
        for (int above = node; above >= 0; above = test_.parents[above]) {
          path.insert(path.begin(), above);
        }
        Floats qkv;
        for (const int member : path) {
          append_draft(slot, member, qkv);
        }
        const BatchRow row{slot, 0, static_cast<int>(path.size()), test_.trunks[slot]};
        const Floats all = run(attentions_, batch_->upload({{row}}), qkv);
        outputs.insert(outputs.end(), all.end() - all.size() / path.size(), all.end());
      }
    }
    return outputs;
  }

 private:
  using Ops = std::vector<std::unique_ptr<AttentionOp>>;  // one for each stripe

  static BackendOptions options_for(const DraftCase& test) {
    const int rows = static_cast<int>(test.trunks.size());
    const int context = std::ranges::max(test.trunks) + test.width();
    return {.page_tokens = test.page_tokens,
            .max_rows = rows,
            .max_tokens = std::max(context, rows * test.width()),
            .context_tokens = context,
            .cache_code = test.code};
  }

  void append_draft(int slot, int node, Floats& qkv) const {
    std::ranges::copy(noise(1000 + 64 * slot + node, test_.qkv_size(), 1.75F), back_inserter(qkv));
  }

  void cache_trunks(const Ops& fillers) {
    const int pages = (*batch_)->state.table_pages;
    const int rows = options_.max_rows;
    for (const auto& attention : attentions_) {
      for (const Plane& plane : attention->planes()) {
        const std::vector<uint8_t> nans(rows * pages * plane.page_bytes, 0xff);
        planes_.push_back({reinterpret_cast<std::byte*>(device_.put(nans)), plane.page_bytes});
      }
    }
    for (int slot = 0; slot < rows; ++slot) {
      const int tokens = std::max(test_.trunks[slot], 1);
      Step step{{{slot, 0, tokens, 0}}};
      for (int index = 0; index < pages; ++index) {
        step.bindings.push_back(
            {0, SlotId(slot), index, PageId((pages - 1 - index) * rows + slot)});
      }
      run(fillers, batch_->upload(step),
          noise(2 + slot, int64_t{tokens} * test_.qkv_size(), 1.75F));
    }
  }

  // Tokens rotate by `depths`, if there are any.
  Floats run(const Ops& ops, const Batch& batch, const Floats& qkv, int32_t* depths = nullptr) {
    const int tokens = batch.shape.tokens;
    const StripeResults results(device_, test_.stripes, tokens, test_.query_heads, test_.head_size);
    step_ops_->begin(batch);
    Tensor angles;
    if (rotary_) {
      angles =
          device_.blank_tensor(DType::kF32, tokens, test_.head_size * test_.chunks.rotations());
      Batch rotated = batch;
      rotated.positions = depths != nullptr ? depths : batch.positions;
      rotary_->run(rotated, angles);
    }
    for (int rank = 0; rank < test_.stripes; ++rank) {
      const Tensor input = device_.put_tensor(qkv, device_->activation_dtype(), test_.qkv_size());
      ops[rank]->run({batch, 0, planes_[2 * rank], planes_[2 * rank + 1], angles, input,
                      results.output(rank), results.log_totals(rank)});
    }
    return results.merged();
  }

  const DraftCase& test_;
  BackendOptions options_;
  Device device_;
  Ops attentions_;
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<StepOps> step_ops_;
  std::optional<DeviceBatch> batch_;
  std::vector<PlaneView> planes_;
};

Floats attend_to_paths(const DraftCase& test, const Target& target) {
  return DraftRun(test, target).path_by_path();
}

using DraftAttention = CaseTest<DraftCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(DraftAttention, kDraftCases);

TEST_P(DraftAttention, GivesEachTokenWhatItsOwnPathWould) {
  EXPECT_TRUE(all_close(DraftRun(test_case(), target()).all_at_once(),
                        reference_result(on_one_rank<attend_to_paths, DraftCase>),
                        test_case().query_heads * test_case().head_size,
                        target().dtype == DType::kF32 ? 1e-4 : 3e-2));
}

}  // namespace
}  // namespace sapwood

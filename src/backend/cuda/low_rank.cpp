#include "backend/cuda/low_rank.h"

#include "backend/cuda/kernels/low_rank.h"

namespace sapwood::cuda {
namespace {

class LowRank final : public LowRankOp {
 public:
  LowRank(Context& context, const LowRankSpec& spec)
      : context_(context),
        sizes_{.adapters = spec.adapters, .rank_steps = spec.max_rank / LowRankTerm::kRankStep} {
    const int tokens = context.options.max_tokens;
    const ItemTiling step({}, tokens, spec.adapters);
    step_tiles_.require(step.tiles() * sizeof(ItemTile));
    places_.require(step.groups * sizeof(int32_t));
    for (const LowRankSite& site : spec.sites) {
      const ItemTiling tiling(site, tokens, spec.adapters);
      const int64_t tiles = tiling.tiles();
      site_tiles_.require(tiles * sizeof(ItemTile));
      places_.require(tiling.groups * sizeof(int32_t));
      shrunk_.require(tiles * tiling.uses * sizes_.tile_sums(site) * sizeof(float));
      if (site.kind == LowRankSite::Kind::kExpertsDown) {
        pair_terms_.require(int64_t{2} * tiling.items * site.outputs(0));
      }
    }
  }

  std::string kernels() const override { return "shrink and expand with mma"; }

  void begin(const Batch& batch, const AdapterBank& bank) const override {
    const LowRankArguments step{{.input = {.rows = batch.shape.tokens}}, batch, bank};
    tile_items(context_.queue(), step, work(step));
  }

  void run(const LowRankArguments& arguments) const override {
    const Queue& queue = context_.queue();
    if (arguments.bank) {
      if (has_own_tiles(arguments)) {
        tile_items(queue, arguments, work(arguments));
      }
      shrink(queue, arguments, work(arguments));
    }
    expand(queue, arguments, work(arguments));
  }

 private:
  static bool has_own_tiles(const LowRankArguments& arguments) {
    return arguments.site.is_routed() || arguments.tokens != nullptr;
  }

  LowRankWork work(const LowRankArguments& arguments) const {
    return {sizes_.adapters,
            sizes_.rank_steps,
            (has_own_tiles(arguments) ? site_tiles_ : step_tiles_).data<ItemTile>(),
            places_.data<int32_t>(),
            shrunk_.data<float>(),
            pair_terms_.data()};
  }

  Context& context_;
  LowRankWork sizes_;
  Scratch& step_tiles_ = context_.scratch["adapter tiles"];
  Scratch& site_tiles_ = context_.scratch["adapter tiles of a site"];
  Scratch& places_ = context_.scratch["adapter groups"];
  Scratch& shrunk_ = context_.scratch["adapter sums"];
  Scratch& pair_terms_ = context_.scratch["experts' outer rows"];  // which they are done with
};

}  // namespace

std::unique_ptr<LowRankOp> bind_low_rank(Context& context, const LowRankSpec& spec) {
  return std::make_unique<LowRank>(context, spec);
}

}  // namespace sapwood::cuda

#include "backend/cuda/low_rank.h"

#include "backend/cuda/kernels/low_rank.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

constexpr int kMaxTiles = 65535;  // a grid's second and third dimension

class LowRank final : public LowRankOp {
 public:
  LowRank(Context& context, const LowRankSpec& spec)
      : context_(context),
        sizes_{.adapters = spec.adapters, .rank_steps = spec.max_rank / LowRankTerm::kRankStep} {
    const int64_t tiles = sizes_.tile_count(context.options.max_tokens);
    if (tiles > kMaxTiles) {
      throw StartupError("--enable-lora needs a smaller --chunked-prefill-size");
    }
    tiles_.require(tiles * sizeof(TokenTile));
    for (const LowRankSite& site : spec.sites) {
      shrunk_.require(tiles * sizes_.tile_sums(site) * sizeof(float));
    }
  }

  std::string kernels() const override { return "shrink and expand with mma"; }

  void begin(const Batch& batch, const AdapterBank& bank) const override {
    tile_by_adapter(context_.queue(), batch, bank, work());
  }
  void run(const LowRankArguments& arguments) const override {
    add_low_rank(context_.queue(), arguments, work());
  }

 private:
  LowRankWork work() const {
    return {sizes_.adapters, sizes_.rank_steps, tiles_.data<TokenTile>(), shrunk_.data<float>()};
  }

  Context& context_;
  LowRankWork sizes_;
  Scratch& tiles_ = context_.scratch["adapter tiles"];
  Scratch& shrunk_ = context_.scratch["adapter sums"];
};

}  // namespace

std::unique_ptr<LowRankOp> bind_low_rank(Context& context, const LowRankSpec& spec) {
  return std::make_unique<LowRank>(context, spec);
}

}  // namespace sapwood::cuda

#include "exec/mesh/encoder_ranks.h"

#include <utility>

#include "exec/mesh/rank_threads.h"

namespace sapwood {
namespace {

class EncoderRanks final : public EncoderExecutor {
 public:
  EncoderRanks(std::span<const Seat> seats, const EncoderRecipe& recipe)
      : ranks_(seats.size()), threads_(static_cast<int>(seats.size())) {
    auto backends = take_seats(seats, threads_, recipe.make_backend, recipe.options.backend);
    threads_.run([&](int rank) {
      const ExecutorOptions options = seats[rank].complete(recipe.options, *backends[rank]);
      ranks_[rank] = EncoderExecutor::load(std::move(backends[rank]), recipe.checkpoint,
                                           recipe.build, recipe.poolings, options);
    });
  }

  const Backend& backend() const override { return ranks_.front()->backend(); }

  void launch(std::span<const EncoderRow> rows) override {
    threads_.run([&](int rank) noexcept { ranks_[rank]->launch(rows); });
  }

  std::vector<std::vector<float>> collect() override {
    for (const std::unique_ptr<EncoderExecutor>& rank : std::span(ranks_).subspan(1)) {
      rank->collect();
    }
    return ranks_.front()->collect();
  }

 private:
  std::vector<std::unique_ptr<EncoderExecutor>> ranks_;
  RankThreads threads_;
};

}  // namespace

std::unique_ptr<EncoderExecutor> load_encoder_ranks(std::span<const Seat> seats,
                                                    const EncoderRecipe& recipe) {
  return std::make_unique<EncoderRanks>(seats, recipe);
}

}  // namespace sapwood

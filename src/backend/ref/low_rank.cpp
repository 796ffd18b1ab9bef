#include "backend/ref/low_rank.h"

#include <numeric>
#include <vector>

#include "backend/ref/ops.h"

namespace sapwood::ref {
namespace {

class LowRank final : public LowRankOp {
 public:
  std::string kernels() const override { return "scalar"; }

  void run(const LowRankArguments& arguments) const override {
    const LowRankSite& site = arguments.site;
    for (int token = 0; token < arguments.input.rows; ++token) {
      auto* sums = arguments.sums.row<float>(token);
      for (int part = 0; part < site.parts; ++part) {
        add({arguments, token, part}, {arguments.input.row<float>(token), size_t(site.inputs)},
            {sums + site.starts[part], size_t(site.outputs(part))});
      }
      for (int column = 0; site.gate != Gate::kNone && column < site.outputs(0); ++column) {
        arguments.gated.row<float>(token)[column] =
            static_cast<float>(activate(site.gate, sums[column]) * sums[site.starts[1] + column]);
      }
    }
  }

 private:
  static void add(const HostTerm& term, std::span<const float> input, std::span<float> sums) {
    std::vector<double> shrunk(term.rank);
    for (size_t row = 0; row < shrunk.size(); ++row) {
      shrunk[row] =
          std::inner_product(input.begin(), input.end(), term.down + row * input.size(), 0.0);
    }
    for (size_t row = 0; row < sums.size(); ++row) {
      const double sum =
          std::inner_product(shrunk.begin(), shrunk.end(), term.up + row * shrunk.size(), 0.0);
      sums[row] = static_cast<float>(sums[row] + term.scale * sum);
    }
  }
};

}  // namespace

HostTerm::HostTerm(const LowRankArguments& arguments, int token, int part) {
  const AdapterBank& bank = arguments.bank;
  const int adapter =
      bank ? bank.slot_adapters[arguments.batch.token_slots[token]] : AdapterBank::kNone;
  if (adapter == AdapterBank::kNone) {
    return;
  }
  const std::byte* image = bank.images + adapter * bank.image_bytes;
  const LowRankTerm& term =
      reinterpret_cast<const LowRankTerm*>(image)[arguments.site.first_term + part];
  down = reinterpret_cast<const float*>(image + term.down_offset);
  up = reinterpret_cast<const float*>(image + term.up_offset);
  rank = term.rank;
  scale = term.scale;
}

std::unique_ptr<LowRankOp> make_low_rank() {
  return std::make_unique<LowRank>();
}

}  // namespace sapwood::ref

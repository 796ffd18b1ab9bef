#include "backend/ref/low_rank.h"

#include <algorithm>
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
    for (int row = 0; row < arguments.input.rows; ++row) {
      auto* sums = arguments.sums.row<float>(row);
      if (site.kind == LowRankSite::Kind::kExpertsUp) {
        std::fill_n(sums, arguments.sums.columns, 0.0F);
      }
      for (int visit = 0; visit < site.visits; ++visit) {
        for (int part = 0; part < site.parts; ++part) {
          add({arguments, row, visit, part}, site.outputs(part));
        }
      }
      for (int column = 0; site.gate != Gate::kNone && column < site.outputs(0); ++column) {
        arguments.gated.row<float>(row)[column] =
            static_cast<float>(activate(site.gate, sums[column]) * sums[site.starts[1] + column]);
      }
    }
  }

 private:
  static void add(const HostTerm& term, int outputs) {
    std::vector<double> shrunk(term.rank);
    for (int index = 0; index < term.rank; ++index) {
      shrunk[index] = term.entry != nullptr
                          ? term.look_up(index)
                          : std::inner_product(term.input, term.input + term.inputs,
                                               term.down + int64_t{index} * term.inputs, 0.0);
    }
    for (int64_t output = 0; output < outputs; ++output) {
      const double sum =
          std::inner_product(shrunk.begin(), shrunk.end(), term.up + output * term.rank, 0.0);
      term.sums[output] = static_cast<float>(term.sums[output] + term.scale * sum);
    }
  }
};

}  // namespace

HostTerm::HostTerm(const LowRankArguments& arguments, int row, int visit, int part)
    : inputs(arguments.site.inputs) {
  const LowRankSite& site = arguments.site;
  if (site.kind == LowRankSite::Kind::kTable) {
    entry = arguments.input.row<int32_t>(row);
  } else {
    input = arguments.input.row<float>(row) + site.first_input(visit);
  }
  sums = arguments.sums.row<float>(row) + site.first_sum(visit) + site.starts[part];

  const AdapterBank& bank = arguments.bank;
  const int token = arguments.tokens != nullptr ? arguments.tokens[row] : row;
  const int adapter =
      bank ? bank.slot_adapters[arguments.batch.token_slots[token]] : AdapterBank::kNone;
  if (adapter == AdapterBank::kNone) {
    return;
  }
  const int pair = row * site.visits + visit;
  const int member = site.is_routed() ? arguments.routing.experts[pair] : visit;
  const std::byte* image = bank.images + adapter * bank.image_bytes;
  const LowRankTerm& term = reinterpret_cast<const LowRankTerm*>(image)[site.term(member, part)];
  down = reinterpret_cast<const float*>(image + term.down_offset);
  up = reinterpret_cast<const float*>(image + term.up_offset);
  rank = term.rank;
  const bool is_weighted = site.kind == LowRankSite::Kind::kExpertsDown;
  scale = term.scale * (is_weighted ? arguments.routing.weights[pair] : 1);
}

std::unique_ptr<LowRankOp> make_low_rank() {
  return std::make_unique<LowRank>();
}

}  // namespace sapwood::ref

// A task is some rows of a factor for a few tokens, so that neighbours with the same adapter find
// those rows in the cache.
#include "backend/cpu/low_rank.h"

#include <algorithm>

#include "backend/ref/low_rank.h"

namespace sapwood::cpu {
namespace {

constexpr int kTaskTokens = 16;
constexpr int kTaskColumns = 512;

class LowRank final : public LowRankOp {
 public:
  LowRank(Workers& workers, int max_rank) : workers_(workers), max_rank_(max_rank) {}

  std::string kernels() const override { return "AVX2"; }

  void run(const LowRankArguments& arguments) const override {
    const LowRankSite& site = arguments.site;
    const int tokens = arguments.input.rows;
    if (arguments.bank) {
      const int blocks = max_rank_ / kLowRankRows;
      for_each(tokens, site.parts * blocks, [&](int token, int piece) {
        shrink(arguments, token, piece / blocks, piece % blocks * kLowRankRows);
      });
    }
    for_each(tokens, ceil_div(site.starts[site.gate == Gate::kNone ? site.parts : 1], kTaskColumns),
             [&](int token, int piece) { finish(arguments, token, piece * kTaskColumns); });
  }

 private:
  template <class Body>
  void for_each(int tokens, int pieces, const Body& body) const {
    workers_.pool.run(ceil_div(tokens, kTaskTokens) * pieces, [&](int task, int /*thread*/) {
      const int first = task / pieces * kTaskTokens;
      for (int token = first; token < std::min(tokens, first + kTaskTokens); ++token) {
        body(token, task % pieces);
      }
    });
  }

  float* shrunk(const LowRankSite& site, int token, int part) const {
    return reinterpret_cast<float*>(workers_.shared.memory.get()) +
           (int64_t{token} * site.parts + part) * max_rank_;
  }

  void shrink(const LowRankArguments& arguments, int token, int part, int first_row) const {
    const ref::HostTerm term(arguments, token, part);
    if (first_row < term.rank) {
      const int inputs = arguments.site.inputs;
      float* sums = shrunk(arguments.site, token, part) + first_row;
      std::fill_n(sums, kLowRankRows, 0.0F);
      add_row_products(term.down + int64_t{first_row} * inputs, kLowRankRows,
                       arguments.input.row<float>(token), inputs, 1, sums);
    }
  }

  void finish(const LowRankArguments& arguments, int token, int column) const {
    const LowRankSite& site = arguments.site;
    if (site.gate == Gate::kNone) {
      // Each part is cut at multiples of kLowRankRows, which its padding relies on.
      for (int part = 0; part < site.parts; ++part) {
        const auto cut = [&](int at) {
          return round_up(std::max(at - site.starts[part], 0), kLowRankRows);
        };
        expand(arguments, token, part, cut(column), cut(column + kTaskColumns));
      }
      return;
    }
    expand(arguments, token, 0, column, column + kTaskColumns);
    expand(arguments, token, 1, column, column + kTaskColumns);
    const float* gates = arguments.sums.row<float>(token) + column;
    apply_gate(site.gate, gates, gates + site.starts[1],
               std::min(kTaskColumns, site.outputs(0) - column),
               arguments.gated.row<float>(token) + column);
  }

  void expand(const LowRankArguments& arguments, int token, int part, int first, int end) const {
    const LowRankSite& site = arguments.site;
    const int count = std::min(end, site.outputs(part)) - first;
    if (const ref::HostTerm term(arguments, token, part); count > 0 && term.rank > 0) {
      add_row_products(term.up + int64_t{first} * term.rank, count, shrunk(site, token, part),
                       term.rank, term.scale,
                       arguments.sums.row<float>(token) + site.starts[part] + first);
    }
  }

  Workers& workers_;
  int max_rank_;
};

}  // namespace

std::unique_ptr<LowRankOp> make_low_rank(Workers& workers, const LowRankSpec& spec,
                                         int max_tokens) {
  for (const LowRankSite& site : spec.sites) {
    workers.shared.reserve(int64_t{max_tokens} * site.parts * spec.max_rank * sizeof(float));
  }
  return std::make_unique<LowRank>(workers, spec.max_rank);
}

}  // namespace sapwood::cpu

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
    if (arguments.bank) {
      const int blocks = max_rank_ / kLowRankRows;
      for_each(arguments, site.parts * blocks, [&](Visit visit, int piece) {
        shrink(visit, piece / blocks, piece % blocks * kLowRankRows);
      });
    }
    const int columns = site.starts[site.gate == Gate::kNone ? site.parts : 1];
    for_each(arguments, ceil_div(columns, kTaskColumns),
             [&](Visit visit, int piece) { finish(visit, piece * kTaskColumns); });
  }

 private:
  struct Visit {
    ref::HostTerm term(int part) const { return {arguments, row, index, part}; }

    const LowRankArguments& arguments;
    int row;
    int index;
  };

  // One task has all visits of a row, in order, because they may add to the same sums.
  template <class Body>
  void for_each(const LowRankArguments& arguments, int pieces, const Body& body) const {
    const int rows = arguments.input.rows;
    workers_.pool.run(ceil_div(rows, kTaskTokens) * pieces, [&](int task, int /*thread*/) {
      const int first = task / pieces * kTaskTokens;
      for (int index = 0; index < arguments.site.visits; ++index) {
        for (int row = first; row < std::min(rows, first + kTaskTokens); ++row) {
          body(Visit{arguments, row, index}, task % pieces);
        }
      }
    });
  }

  float* shrunk(Visit visit, int part) const {
    const LowRankSite& site = visit.arguments.site;
    return reinterpret_cast<float*>(workers_.shared.memory.get()) +
           ((int64_t{visit.row} * site.visits + visit.index) * site.parts + part) * max_rank_;
  }

  void shrink(Visit visit, int part, int first_row) const {
    const ref::HostTerm term = visit.term(part);
    if (first_row >= term.rank) {
      return;
    }
    float* sums = shrunk(visit, part) + first_row;
    for (int row = 0; row < kLowRankRows; ++row) {
      sums[row] = term.entry != nullptr ? term.look_up(first_row + row) : 0;
    }
    if (term.input != nullptr) {
      add_row_products(term.down + int64_t{first_row} * term.inputs, kLowRankRows, term.input,
                       term.inputs, 1, sums);
    }
  }

  void finish(Visit visit, int column) const {
    const LowRankArguments& arguments = visit.arguments;
    const LowRankSite& site = arguments.site;
    if (site.gate == Gate::kNone) {
      // Each part is cut at multiples of kLowRankRows, which its padding relies on.
      for (int part = 0; part < site.parts; ++part) {
        const auto cut = [&](int at) {
          return round_up(std::max(at - site.starts[part], 0), kLowRankRows);
        };
        expand(visit, part, cut(column), cut(column + kTaskColumns));
      }
      return;
    }
    expand(visit, 0, column, column + kTaskColumns);
    expand(visit, 1, column, column + kTaskColumns);
    const float* gates = arguments.sums.row<float>(visit.row) + column;
    apply_gate(site.gate, gates, gates + site.starts[1],
               std::min(kTaskColumns, site.outputs(0) - column),
               arguments.gated.row<float>(visit.row) + column);
  }

  void expand(Visit visit, int part, int first, int end) const {
    const LowRankSite& site = visit.arguments.site;
    const int count = std::min(end, site.outputs(part)) - first;
    if (count <= 0) {
      return;
    }
    const ref::HostTerm term = visit.term(part);
    if (site.kind == LowRankSite::Kind::kExpertsUp) {
      std::fill_n(term.sums + first, count, 0.0F);
    }
    if (term.rank > 0) {
      add_row_products(term.up + int64_t{first} * term.rank, count, shrunk(visit, part), term.rank,
                       term.scale, term.sums + first);
    }
  }

  Workers& workers_;
  int max_rank_;
};

}  // namespace

std::unique_ptr<LowRankOp> make_low_rank(Workers& workers, const LowRankSpec& spec,
                                         int max_tokens) {
  for (const LowRankSite& site : spec.sites) {
    workers.shared.reserve(int64_t{max_tokens} * site.visits * site.parts * spec.max_rank *
                           sizeof(float));
  }
  return std::make_unique<LowRank>(workers, spec.max_rank);
}

}  // namespace sapwood::cpu

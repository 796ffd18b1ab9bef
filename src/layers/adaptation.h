// The projections that adapters may change, gathered while a model is built.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "format/mesh.h"
#include "ops/low_rank.h"

namespace sapwood {

struct AdaptationOptions {
  int max_rank = 0;
  int device_adapters = 0;
  std::set<std::string> targets;  // as `target_of` gives them; empty: all that can be adapted
  bool must_exist = false;        // each of the targets
};

// What --lora-target-modules calls a module: the last part of its name, or that of the module in
// which some families stack it with others.
std::string target_of(std::string_view module);

// Some outputs of a module of the checkpoint: `runs` equal runs of rows, evenly spaced.
struct Projection {
  std::string module;  // "layers.3.self_attn.q_proj"
  int inputs = 0;
  int module_outputs = 0;
  int outputs = 0;
  int first_row = 0;
  int runs = 1;
  // What this rank has of those inputs and outputs.
  Portion own_inputs{0, inputs};
  Portion own_outputs{0, outputs};

  int module_row(int output) const {
    const int run_rows = outputs / runs;
    return first_row + output / run_rows * (module_outputs / runs) + output % run_rows;
  }
  bool operator==(const Projection&) const = default;
};

class Adaptation {
 public:
  // Only parts that begin and end at multiples of `alignment_columns` can be adapted.
  Adaptation(AdaptationOptions options, int alignment_columns);

  // Takes the parts of one product. Gives nothing unless one of them is a target.
  std::optional<LowRankSite> add(std::vector<Projection> parts, Gate gate);

  // Once the model is built. Throws a StartupError for a target that it lacks.
  LowRankSpec spec() const;

  const AdaptationOptions& options() const { return options_; }
  const std::vector<Projection>& projections() const { return projections_; }  // by term

 private:
  AdaptationOptions options_;
  int alignment_columns_;
  std::vector<Projection> projections_;
  std::vector<LowRankSite> sites_;
  std::set<std::string> possible_targets_;
};

}  // namespace sapwood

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
  static constexpr const char* kAll = "all";
  // Adapters on experts take much memory and another way of running them, so `kAll` leaves out
  // these two.
  static constexpr const char* kRoutedExperts = "experts";
  static constexpr const char* kSharedExperts = "shared_experts";

  int max_rank = 0;
  int device_adapters = 0;
  std::set<std::string> targets;  // as `targets_of` gives them; empty: kAll
  bool must_exist = false;        // each of the targets
};

// What --lora-target-modules calls a module: the last part of its name, or that of the module in
// which some families stack it with others.
std::string target_of(std::string_view module);
// The targets that an adapter on the module needs.
std::vector<std::string> targets_of(std::string_view module);

// Some outputs of a module of the checkpoint: `runs` equal runs of rows, evenly spaced, or a list.
struct Projection {
  // The place of an expert's projection in an adapter that has one module for all experts.
  struct Stacked {
    std::string module;  // "layers.3.mlp.experts.gate_up_proj"; empty: there is none
    int member = 0;
    int members = 0;
    int part = 0;
    int parts = 1;
    bool interleaved = false;  // the rows of the parts take turns

    bool operator==(const Stacked&) const = default;
  };

  std::string module;  // "layers.3.self_attn.q_proj"
  int inputs = 0;
  int module_outputs = 0;
  int outputs = 0;
  int first_row = 0;
  int runs = 1;
  std::vector<int> listed_rows{};
  bool transposed = false;  // those rows are its inputs, and the module's inputs are its outputs
  float scale = 1;
  Stacked stacked{};
  // What this rank has of those inputs and outputs.
  Portion own_inputs{0, inputs};
  Portion own_outputs{0, outputs};

  int module_inputs() const { return transposed ? outputs : inputs; }
  int module_row(int index) const {
    if (!listed_rows.empty()) {
      return listed_rows[index];
    }
    const int run_rows = (transposed ? inputs : outputs) / runs;
    return first_row + index / run_rows * (module_outputs / runs) + index % run_rows;
  }
  bool is_elsewhere() const { return own_inputs.count == 0 || own_outputs.count == 0; }
  bool operator==(const Projection&) const = default;
};

class Adaptation {
 public:
  explicit Adaptation(AdaptationOptions options);

  // Whether the options name these experts, which the model has.
  bool opts_in(const std::string& experts);

  // Takes the parts of one product, member by member, and completes `site`, which need only say
  // what they do not. Gives nothing unless one of them is a target, and this rank runs it.
  std::optional<LowRankSite> add(std::vector<Projection> parts, LowRankSite site);

  // Once the model is built. Throws a StartupError for a target that it lacks.
  LowRankSpec spec() const;

  const AdaptationOptions& options() const { return options_; }
  const std::vector<Projection>& projections() const { return projections_; }  // by term

 private:
  bool wants(const Projection& part);

  AdaptationOptions options_;
  std::vector<Projection> projections_;
  std::vector<LowRankSite> sites_;
  std::set<std::string> possible_targets_;
};

}  // namespace sapwood

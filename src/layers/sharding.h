// How the ranks of a replica divide weights and heads. A single rank holds everything.
#pragma once

#include <cstdint>
#include <string_view>

#include "format/mesh.h"
#include "format/weight.h"

namespace sapwood {

struct Sharding {
  enum class Axis : uint8_t {
    kNone,
    kOutputs,  // the first dimension: each rank computes some of the outputs
    kInputs,   // the last dimension: each rank computes a partial sum of all outputs
    kTerms,    // each rank holds all of it, and turns its partial sum into another
  };

  static Sharding replicated() { return {}; }
  static Sharding by_outputs(int unit = 1) { return {Axis::kOutputs, unit}; }
  static Sharding by_inputs(int unit = 1) { return {Axis::kInputs, unit}; }
  static Sharding by_terms() { return {Axis::kTerms}; }

  bool gives_partial_sums() const { return axis == Axis::kInputs || axis == Axis::kTerms; }

  Axis axis = Axis::kNone;
  int unit = 1;  // elements along the axis that stay together, such as a head
};

// The peer's part. See `cut` for the quantized matrices that stay so.
WeightSource shard(const WeightSource& whole, Sharding sharding, Peer peer);

// The rest throw a StartupError for what cannot be divided.

// A unit for a matrix whose inputs can be cut anywhere. It keeps blocks of scales whole.
int input_unit(const WeightSource& matrix, Peer peer);

// How many of them each rank gets. `what` names them: "attention heads".
int heads_per_rank(int heads, std::string_view what, const Mesh& mesh);
// The same, but several ranks may each keep a copy of one head.
int kv_heads_per_rank(int heads, const Mesh& mesh);

}  // namespace sapwood

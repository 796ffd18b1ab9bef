// The tasks and kernels of hybrid models. All work on float32.
//
//   state page  [head][strip][key channel][32 value columns]
//
// Value columns do not depend on each other, so a strip is a task, and stays in the first-level
// cache for all of a row's tokens.
#pragma once

#include <array>

#include "ops/output_gate.h"
#include "ops/recurrence.h"
#include "ops/streams.h"

namespace sapwood::cpu {

constexpr int kStripColumns = 32;

// One strip of one head, for the tokens of one row.
struct ScanTask {
  const RecurrenceSpec& spec;
  int head = 0;
  int first_column = 0;  // within the head
  float* strip = nullptr;
  Tensor qkv;        // convolved
  Tensor decays;     // [tokens, step_width]
  Tensor strengths;  // [tokens, value_heads] the factor of an update
  Tensor output;
};

// One token's streams.
struct MixTask {
  std::array<const float*, StreamWeightsSpec::kMaxStreams + 1> sources{};
  int source_count = 0;
  const float* weights = nullptr;
  float* output = nullptr;
  int output_count = 0;
  int width = 0;
};

using FilterInputs = std::array<const float*, RecurrenceSpec::kTaps>;

struct RecurrenceKernels {
  // Also sets the lengths of queries and keys.
  void (*convolve)(const RecurrenceSpec& spec, const FilterInputs& inputs, float* output);
  // All of a token's decays, in a spec that has a floor.
  void (*floored_decays)(const RecurrenceSpec& spec, const float* steps, float* decays);
  void (*scan)(const ScanTask& task);
  void (*gate)(const OutputGateSpec& spec, float* values, const float* gates, int count);
  void (*mix)(const MixTask& task);
};

}  // namespace sapwood::cpu

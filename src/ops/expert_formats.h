// Which of an expert's projections a back end can stack into one matrix.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/moe.h"

namespace sapwood {

// Whether the gates must run as a product of their own, since they differ from the ups in format
// or in the order of their inputs. Such experts have no projection bias.
inline bool has_separate_gates(const ExpertsSpec& spec) {
  return std::ranges::any_of(spec.experts, [](const ExpertWeights& expert) {
    const auto& gate = expert.projections.front().quantized;
    const auto& up = expert.projections.back().quantized;
    return gate && up ? gate->format != up->format || gate->input_order != up->input_order
                      : gate != up;
  });
}

// The parts of each of an expert's first products, whose outputs lie side by side.
inline std::vector<std::vector<WeightSource>> first_products(const ExpertWeights& expert,
                                                             bool separate_gates) {
  if (separate_gates) {
    return {{expert.projections.front()}, {expert.projections.back()}};
  }
  return {expert.projections};
}

}  // namespace sapwood

// A back end runs experts of one format, but a checkpoint may give each its own. A layer then
// becomes several ops, each of which holds a run of experts that agree.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ops/open_experts.h"

namespace sapwood {

// Whether one op can hold both. They may differ in the orders of their inputs.
bool formats_agree(const ExpertWeights& first, const ExpertWeights& second);

// If so, their op takes its input after the norm, since one run's output may be the next's input.
bool are_mixed(std::span<const ExpertWeights> experts);

// `bind` is one of the back end's own functions. It gets weights with one description.
template <class Op>
using ExpertsBinder = std::function<std::unique_ptr<Op>(const ExpertsSpec& spec)>;

template <class Op>
std::unique_ptr<Op> bind_mixed_experts(const ExpertsSpec& spec, const ExpertsBinder<Op>& bind);

}  // namespace sapwood

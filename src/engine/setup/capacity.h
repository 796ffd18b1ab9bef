// Whether a model fits a device, found from its config alone by loading it on a back end that only
// counts. Everything here throws a StartupError.
#pragma once

#include <string>

#include "engine/setup/options.h"
#include "engine/setup/setup.h"
#include "exec/footprint.h"
#include "models/registry.h"

namespace sapwood {

struct Embedder;

struct CapacityPlan {
  // What stands in the way and what to change; empty if the model fits.
  std::string obstacle() const;

  Setup setup;  // ready for a real back end
  Footprint footprint;
};

CapacityPlan plan_capacity(const EngineOptions& options, const ModelDescription& model,
                           const PlannedDevice& device);

// The same for a model that reads each text in one step.
CapacityPlan plan_capacity(const EngineOptions& options, const Embedder& embedder,
                           const PlannedDevice& device);
// Its steps have room for the longest text.
ExecutorOptions encoder_options(const Setup& setup);

// The setup for this machine. Refuses a model that does not fit.
Setup choose_fitting_setup(const EngineOptions& options, const ModelDescription& model);

}  // namespace sapwood

#include "engine/weights/weights_room.h"

#include <algorithm>
#include <utility>

#include "engine/setup/backends.h"
#include "engine/setup/crews.h"

namespace sapwood {
namespace {

bool have_equal_pages(const CacheLayout& one, const CacheLayout& other) {
  const auto planes_agree = [](const Plane& left, const Plane& right) {
    return left.name == right.name && left.format == right.format &&
           left.page_bytes == right.page_bytes && left.layers == right.layers;
  };
  return std::ranges::equal(one.groups, other.groups, [&](const auto& left, const auto& right) {
    return left.retention == right.retention &&
           std::ranges::equal(left.planes, right.planes, planes_agree);
  });
}

}  // namespace

WeightsRoom::WeightsRoom(const ComputeParts& parts, ModelDescription model,
                         const Checkpoint& checkpoint)
    : setup_(parts.setup),
      first_rank_(parts.crews->ranks().first_of(parts.crew)),
      model_(std::move(model)),
      footprint_(setup_.executor.mesh.stages > 1
                     ? plan(model_, checkpoint)
                     : Footprint{.weight_bytes = parts.executor->weight_bytes(),
                                 .layout = parts.executor->layout()}) {}

void WeightsRoom::check(const ModelDescription& model, const Checkpoint& checkpoint) const {
  if (model.model_type != model_.model_type || model.vocabulary != model_.vocabulary) {
    throw StartupError("it is a {} with a vocabulary of {}, and the server runs a {} with {}",
                       model.model_type, model.vocabulary, model_.model_type, model_.vocabulary);
  }
  const BackendOptions& limits = setup_.executor.backend;
  const int context_tokens = std::max(model.context_tokens, model.extended_context_tokens);
  if (context_tokens < limits.context_tokens) {
    throw StartupError("its context of {} tokens is less than the server's {}", context_tokens,
                       limits.context_tokens);
  }
  const Footprint footprint = plan(model, checkpoint);
  const bool has_stages = setup_.executor.mesh.stages > 1;
  if (!have_equal_pages(footprint.layout, footprint_.layout) ||
      (has_stages &&
       footprint.outline.shared_selection_columns != footprint_.outline.shared_selection_columns)) {
    throw StartupError("its layers or heads need another cache than the server has");
  }
  if (footprint.weight_bytes > footprint_.weight_bytes) {
    throw StartupError("its weights take {}, and the server has room for {}",
                       format_bytes(footprint.weight_bytes), format_bytes(footprint_.weight_bytes));
  }
}

// Builds the model on a back end that only plans, which finds any tensor that is missing or odd. It
// counts the crew's first rank, with the layers of all stages.
Footprint WeightsRoom::plan(const ModelDescription& model, const Checkpoint& checkpoint) const {
  ExecutorOptions options = setup_.executor;
  options.backend.planned_device = BackendOptions::kLocalDevice;
  options.mesh = first_rank_;
  options.mesh.stages = 1;
  options.machines = 1;
  options.outline = {};
  return Executor::plan(backend_for(setup_.device).make(options.backend), checkpoint, model.build,
                        options);
}

}  // namespace sapwood

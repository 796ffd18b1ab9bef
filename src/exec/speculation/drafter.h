// What speculation loads beside the target: a draft model, or else a plane for looking drafts up.
// Its cache joins the target's groups, so whatever happens to a page happens to the draft's too.
#pragma once

#include <memory>

#include "exec/executor.h"
#include "layers/builder.h"
#include "ops/speculation/tasks.h"

namespace sapwood {

struct Drafter {
  // `builder` has just built the target. Throws a StartupError that says why, if the draft does not
  // fit it.
  Drafter(Backend& backend, const Builder& builder, Assembly& assembly, const Model& target,
          const ExecutorOptions& options);

  bool drafts;        // only on the last stage of a pipeline; the others have nothing but the op
  int target_claims;  // the assembly's first
  std::unique_ptr<SpeculationOp> op;
  std::unique_ptr<DraftModel> model;
  DraftTraits traits;
  bool is_recurrent = false;  // some layer of the model is
  ClaimId token_claim;        // valid if it drafts with no model
};

}  // namespace sapwood

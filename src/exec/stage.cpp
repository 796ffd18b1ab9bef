#include "exec/stage.h"

#include "base/trace.h"
#include "layers/relay.h"
#include "ops/speculation/tasks.h"

namespace sapwood {

Stage::Stage(Backend& backend, const Model& model, const StepResources& resources,
             const Batch& largest, int width, MemoryPlan& memory)
    : backend_(backend), model_(model), resources_(resources), state_(largest.state) {
  const bool is_last = resources.assembly.mesh.is_last_stage();
  const auto lay_out = [&](Arena arena) {
    lengths_ = arena.allocate<int32_t>(state_.slots);
    hidden_ = arena.allocate(DType::kF32, is_last ? largest.shape.tokens : 0, width);
    return arena.used_bytes();
  };
  memory_ = memory.allocate("micro-batches", lay_out(Arena()));
  lay_out(memory_.arena());
}

Tensor Stage::forward(const Batch& whole, const StepSizes& sizes, const Upload& upload,
                      Arena activations, std::span<const JointPass> joint_passes) const {
  backend_.copy(state_.lengths, lengths_, sizeof(int32_t) * state_.slots);
  for (size_t index = 0; index < sizes.micro_batches.size(); ++index) {
    const MicroBatch& part = sizes.micro_batches[index];
    run(part_of(whole, part, upload.pieces + part.first_row, lengths_), part.first_token,
        activations, joint_passes.empty() ? nullptr : &joint_passes[index], /*ledger=*/nullptr);
  }
  return collected(whole);
}

// What a pass defers is done for all rows, so only the first notes it.
Tensor Stage::verify(const Batch& whole, const StepSizes& sizes, const Upload& upload,
                     Arena activations, const SpeculationOp& op, Ledger& ledger) const {
  for (const MicroBatch& part : sizes.micro_batches) {
    BatchRow* rows = upload.pieces + part.first_row;
    op.run(DetachRows{whole.rows + part.first_row, part.shape.rows, rows});
    run(part_of(whole, part, rows, lengths_), part.first_token, activations, /*joint=*/nullptr,
        part.first_row == 0 ? &ledger : nullptr);
  }
  return collected(whole);
}

void Stage::run(const Batch& batch, int first_token, Arena arena, const JointPass* joint,
                Ledger* ledger) const {
  const trace::Span span("micro-batch");
  Step step(resources_, batch, arena, ledger, first_token);
  if (joint != nullptr) {
    step.join(*joint);
  }
  const Tensor hidden = model_.forward(step);
  if (step.mesh().is_last_stage()) {
    step.copy(hidden, hidden_.row_range(first_token, hidden.rows));
  }
}

Tensor Stage::collected(const Batch& whole) const {
  return hidden_.row_range(0, resources_.assembly.mesh.is_last_stage() ? whole.shape.tokens : 0);
}

void Stage::share_result(const StepSizes& sizes, const Download& download) const {
  const Mesh& mesh = resources_.assembly.mesh;
  const int last = mesh.stages - 1;
  const auto send_back = [&](int stages, int32_t* words, int64_t count) {
    relay(resources_.assembly.comm->among(mesh.pipeline()), mesh.among_stages(), last, {0, stages},
          Tensor::dense(words, DType::kI32, 1, static_cast<int>(count)));
  };
  send_back(last, download.tokens, download.bytes / sizeof(int32_t));  // the tokens come first
  if (sizes.shape.sampled_rows > 0) {
    send_back(1, state_.last_tokens, state_.slots);
  }
}

}  // namespace sapwood

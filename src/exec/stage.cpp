#include "exec/stage.h"

#include "base/trace.h"
#include "layers/relay.h"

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
                      Arena activations) const {
  const bool is_last = resources_.assembly.mesh.is_last_stage();
  backend_.copy(state_.lengths, lengths_, sizeof(int32_t) * state_.slots);
  for (const auto& [shape, first_row, first_token] : sizes.micro_batches) {
    const trace::Span span("micro-batch");
    Batch batch = whole;
    batch.shape = shape;
    batch.state.lengths = lengths_;
    batch.rows = upload.pieces + first_row;
    batch.fed_tokens += first_token;
    Arena arena = activations;
    Step step(resources_, batch, arena, /*ledger=*/nullptr, first_token);
    const Tensor hidden = model_.forward(step);
    if (is_last) {
      step.copy(hidden, hidden_.row_range(first_token, shape.tokens));
    }
  }
  return hidden_.row_range(0, is_last ? whole.shape.tokens : 0);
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

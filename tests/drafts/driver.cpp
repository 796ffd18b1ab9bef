// Generates as the server does, with its flags, and prints what the draft's head computes.
//
// Standard input is {"prompts", "new_tokens", "temperature"}. The prompts run one after another.
// Each line of output is one of the draft's passes, or the tokens that a step has given.
#include <iostream>
#include <iterator>

#include "checkpoint/quantization.h"
#include "cli/parser.h"
#include "cli/settings.h"
#include "engine/setup/assembly.h"
#include "engine/setup/backends.h"
#include "engine/setup/capacity.h"
#include "engine/setup/speculation.h"
#include "layers/step.h"

namespace sapwood {
namespace {

template <class T>
Json download(Backend& backend, const T* source, int64_t count) {
  const Buffer staging = backend.allocate_staging(count * sizeof(T));
  backend.download(source, staging.get(), count * sizeof(T));
  const std::unique_ptr<Fence> fence = backend.make_fence();
  fence->place();
  fence->wait();
  const auto* values = reinterpret_cast<const T*>(staging.get());
  return Json::Array(values, values + count);
}

class Spy final : public DraftModel {
 public:
  Spy(std::unique_ptr<DraftModel> model, Backend& backend)
      : model_(std::move(model)), backend_(backend) {}

  DraftTraits traits() const override { return model_->traits(); }
  void observe(Step& step, int layer, Tensor rows, Tensor notes, Tensor states) const override {
    model_->observe(step, layer, rows, notes, states);
  }
  Tensor forward(Step& step, Tensor states) const override { return model_->forward(step, states); }
  void cache(Step& step, Tensor states) const override { model_->cache(step, states); }

  void head(Step& step, Tensor hidden, Tensor logits) const override {
    model_->head(step, hidden, logits);
    if (step.arena().only_measures()) {
      return;
    }
    const Batch& batch = step.batch();
    const auto* skipped = reinterpret_cast<const int64_t*>(batch.skipped);
    const int first = batch.shape.tokens - logits.rows;  // a recurrent draft replays those before
    const int64_t count = int64_t{logits.rows} * logits.columns;
    const Json pass = Json::object(
        {{"fed", download(backend_, batch.tokens + first, logits.rows)},
         {"skipped",
          skipped != nullptr ? download(backend_, skipped + first, logits.rows) : Json()},
         {"logits", download(backend_, logits.row<float>(0), count)}});
    std::cout << pass.dump() << '\n';
  }

 private:
  std::unique_ptr<DraftModel> model_;
  Backend& backend_;
};

std::unique_ptr<Executor> load_with_spy(const EngineOptions& options, Setup& setup) {
  const ModelFiles files = ModelFiles::open(options);
  setup = choose_fitting_setup(options, files.description);
  setup.executor.max_graph_rows = 0;
  open_draft_weights(options, setup.executor.speculation);
  std::unique_ptr<Backend> backend = backend_for(setup.device).make(setup.executor.backend);
  DraftFactory& build = setup.executor.speculation->build;
  build = [build, &device = *backend](const Builder& builder, const Decoder& target) {
    return std::make_unique<Spy>(build(builder, target), device);
  };
  const auto weights = Quantization(files.description.quantization, "", /*dummy_weights=*/false)
                           .open_checkpoint(files.folder);
  return Executor::load(std::move(backend), *weights, files.description.build, setup.executor);
}

void generate(const EngineOptions& options, const Json& job) {
  Setup setup;
  const std::unique_ptr<Executor> executor = load_with_spy(options, setup);
  Scheduler scheduler(executor->layout(), executor->limits(), setup.scheduler);
  Request request{.id = RequestId(0),
                  .max_new_tokens = static_cast<int>(job["new_tokens"].as_integer()),
                  .sampling = {.temperature = static_cast<float>(job["temperature"].as_number())}};
  for (const Json& prompt : job["prompts"].as_array()) {
    request.prompt.clear();
    for (const Json& token : prompt.as_array()) {
      request.prompt.push_back(static_cast<TokenId>(token.as_integer()));
    }
    scheduler.submit(request);
    while (const std::optional<StepPlan> plan = scheduler.plan()) {
      executor->launch(*plan);
      scheduler.complete(executor->collect());
      for (const Progress& progress : scheduler.take_progress()) {
        const Json gained =
            Json::object({{"tokens", Json::Array(progress.tokens.begin(), progress.tokens.end())},
                          {"cached", progress.cached_tokens},
                          {"finished", progress.finish.has_value()}});
        std::cout << gained.dump() << '\n';
      }
    }
  }
}

}  // namespace
}  // namespace sapwood

int main(int count, char** arguments) {
  using namespace sapwood::cli;
  Settings settings;
  const std::vector<FlagGroup> groups = {source_flags(settings),     loading_flags(settings),
                                         device_flags(settings),     mesh_flags(settings),
                                         cache_flags(settings),      scheduling_flags(settings),
                                         speculation_flags(settings)};
  const std::vector<std::string_view> words(arguments + 1, arguments + count);
  SAPWOOD_CHECK(parse_arguments(words, groups));
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  sapwood::generate(settings.engine, *sapwood::Json::parse(input));
}

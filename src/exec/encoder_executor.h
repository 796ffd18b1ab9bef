// Runs an encoder on whole texts, packed end to end with no padding, and pools each to one vector.
// Nothing outlives a step. One thread at a time may use it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "exec/executor.h"
#include "layers/encoder.h"

namespace sapwood {

struct EncoderRow {
  std::span<const TokenId> tokens;
  std::span<const uint8_t> types;  // empty: all 0
};

class EncoderExecutor {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  // Builds the model and allocates all memory. Throws a StartupError.
  static std::unique_ptr<EncoderExecutor> load(std::unique_ptr<Backend> backend,
                                               const Checkpoint& checkpoint,
                                               const EncoderFactory& build,
                                               const std::vector<Pooling>& poolings,
                                               const ExecutorOptions& options);

  // Takes the same steps on a back end that only plans. The result has no layout, since no page
  // outlives a step.
  static Footprint plan(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                        const EncoderFactory& build, const std::vector<Pooling>& poolings,
                        const ExecutorOptions& options);

  // Every step must have been collected.
  virtual ~EncoderExecutor() = default;

  virtual const Backend& backend() const = 0;

  // Queues a step within the back end's limits on rows and tokens, and keeps no reference to it.
  // Rows of one token come first.
  virtual void launch(std::span<const EncoderRow> rows) = 0;

  // Waits for the oldest step in flight, and returns each row's poolings side by side.
  virtual std::vector<std::vector<float>> collect() = 0;
};

}  // namespace sapwood

// Keeps the adapters that steps need in a fixed number of places on the device. The back end's
// queue is ordered, so a place can be refilled while a step that reads it is still in flight.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "exec/adapters/adapter.h"
#include "exec/memory_plan.h"

namespace sapwood {

class DeviceAdapters {
 public:
  using AdapterOf = std::function<const Adapter*(RequestId)>;

  // `slots` includes the spare one. Steps find their adapters in `step_bank`. A stage is given
  // the projections of the `whole` model, for which adapters are read.
  static std::unique_ptr<DeviceAdapters> make(Backend& backend, const Adaptation& adaptation,
                                              const std::vector<Projection>& whole, int slots,
                                              AdapterBank& step_bank, MemoryPlan& memory);
  virtual ~DeviceAdapters() = default;

  virtual const AdapterShape& shape() const = 0;

  // Precedes the plan's launch. Its rows may have as many different adapters as there are places.
  virtual void prepare(const StepPlan& plan, const AdapterOf& adapter_of) = 0;
};

}  // namespace sapwood

// Keeps the adapters that steps need in a fixed number of places on the device. The back end's
// queue is ordered, so a place can be refilled while a step that reads it is still in flight.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "exec/adapters/adapter.h"
#include "exec/memory_plan.h"

namespace sapwood {

class DeviceAdapters {
 public:
  // `slots` includes the spare one. Steps find their adapters in `step_bank`.
  DeviceAdapters(Backend& backend, const Adaptation& adaptation, int slots, AdapterBank& step_bank,
                 MemoryPlan& memory);

  const AdapterShape& shape() const { return shape_; }

  // Precedes the plan's launch. Its rows may have as many different adapters as there are places.
  void prepare(const StepPlan& plan, const std::function<const Adapter*(RequestId)>& adapter_of);

 private:
  struct Place {
    std::string identity;  // empty: none yet
    bool pinned = false;
    int64_t last_step = -1;
  };

  // Host memory on its way to the device.
  struct Stage {
    Buffer memory;
    std::unique_ptr<Fence> emptied;
  };

  int find(const Adapter& adapter);  // marks it as in use; kNone if it is absent
  int bring(const Adapter& adapter);
  void send(std::span<const std::byte> bytes, std::byte* target);

  Backend& backend_;
  AdapterShape shape_;
  AdapterBank& step_bank_;
  int64_t image_bytes_;
  Allocation images_;
  Allocation table_;
  std::vector<Place> places_;
  std::vector<int32_t> slot_adapters_;  // as on the device, after the first step
  std::array<Stage, 4> stages_;
  int64_t sends_ = 0;
  int64_t step_ = 0;
};

}  // namespace sapwood

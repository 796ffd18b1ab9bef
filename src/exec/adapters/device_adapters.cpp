#include "exec/adapters/device_adapters.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace sapwood {
namespace {

constexpr size_t kStageBytes = 4 << 20;

}  // namespace

DeviceAdapters::DeviceAdapters(Backend& backend, const Adaptation& adaptation, int slots,
                               AdapterBank& step_bank, MemoryPlan& memory)
    : backend_(backend),
      shape_{adaptation.projections(), adaptation.options().max_rank, backend.activation_dtype()},
      step_bank_(step_bank),
      image_bytes_(shape_.largest_image_bytes()),
      images_(memory.allocate("adapters", image_bytes_ * adaptation.options().device_adapters)),
      table_(memory.allocate("adapter table", slots * int64_t{sizeof(int32_t)})),
      places_(adaptation.options().device_adapters),
      slot_adapters_(slots, AdapterBank::kNone) {
  for (Stage& stage : stages_) {
    stage = {backend.allocate_staging(kStageBytes), backend.make_fence()};
  }
}

void DeviceAdapters::prepare(const StepPlan& plan,
                             const std::function<const Adapter*(RequestId)>& adapter_of) {
  bool has_changed = step_++ == 0;
  bool has_any = false;
  const auto assign = [&](SlotId slot, int place) {
    has_changed |= std::exchange(slot_adapters_[slot.value], place) != place;
  };
  // Those that are present come first, so that none of them gives way to another.
  std::vector<std::pair<SlotId, const Adapter*>> absent;
  for (const StepRow& row : plan.rows) {
    const Adapter* adapter = adapter_of(row.request);
    const int place = adapter != nullptr ? find(*adapter) : AdapterBank::kNone;
    has_any |= adapter != nullptr;
    assign(row.slot, place);
    if (adapter != nullptr && place == AdapterBank::kNone) {
      absent.emplace_back(row.slot, adapter);
    }
  }
  for (const auto& [slot, adapter] : absent) {
    const int place = find(*adapter);
    assign(slot, place != AdapterBank::kNone ? place : bring(*adapter));
  }
  if (has_changed) {
    send(std::as_bytes(std::span(slot_adapters_)), table_.buffer.get());
  }
  step_bank_ = {has_any ? images_.buffer.get() : nullptr, image_bytes_,
                reinterpret_cast<const int32_t*>(table_.buffer.get())};
}

int DeviceAdapters::find(const Adapter& adapter) {
  const auto place = std::ranges::find(places_, adapter.identity, &Place::identity);
  if (place == places_.end()) {
    return AdapterBank::kNone;
  }
  place->pinned = adapter.pinned;
  place->last_step = step_;
  return static_cast<int>(place - places_.begin());
}

int DeviceAdapters::bring(const Adapter& adapter) {
  const auto place = std::ranges::min_element(places_, {}, [this](const Place& each) {
    return std::tuple(each.last_step == step_, each.pinned, each.last_step);
  });
  SAPWOOD_CHECK(place->last_step != step_ && std::ssize(adapter.image) <= image_bytes_);
  *place = {adapter.identity, adapter.pinned, step_};
  const auto index = static_cast<int>(place - places_.begin());
  send(adapter.image, images_.buffer.get() + index * image_bytes_);
  return index;
}

void DeviceAdapters::send(std::span<const std::byte> bytes, std::byte* target) {
  for (size_t offset = 0; offset < bytes.size(); offset += kStageBytes) {
    const std::span piece = bytes.subspan(offset, std::min(kStageBytes, bytes.size() - offset));
    const Stage& stage = stages_[sends_++ % stages_.size()];
    if (sends_ > std::ssize(stages_)) {
      stage.emptied->wait();
    }
    std::ranges::copy(piece, stage.memory.get());
    backend_.upload(stage.memory.get(), target + offset, std::ssize(piece));
    stage.emptied->place();
  }
}

}  // namespace sapwood

#include "exec/adapters/device_adapters.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "exec/staging_ring.h"

namespace sapwood {
namespace {

constexpr int kStagingBuffers = 4;
constexpr size_t kPieceBytes = 4 << 20;  // that one of them holds

class Bank final : public DeviceAdapters {
 public:
  Bank(Backend& backend, const Adaptation& adaptation, const std::vector<Projection>& whole,
       int slots, AdapterBank& step_bank, MemoryPlan& memory);

  const AdapterShape& shape() const override { return whole_; }
  void prepare(const StepPlan& plan, const AdapterOf& adapter_of) override;

 private:
  struct Place {
    std::string identity;  // empty: none yet
    bool pinned = false;
    int64_t last_step = -1;
  };

  int find(const Adapter& adapter);  // marks it as in use; kNone if it is absent
  int bring(const Adapter& adapter);
  void send(std::span<const std::byte> bytes, std::byte* target);

  AdapterShape shape_;
  AdapterShape whole_;
  std::vector<int> terms_;  // of the whole, for each of this rank's
  AdapterBank& step_bank_;
  int64_t image_bytes_;
  Allocation images_;
  Allocation table_;
  std::vector<Place> places_;
  std::vector<int32_t> slot_adapters_;  // as on the device, after the first step
  StagingRing staging_;
  int64_t step_ = 0;
};

Bank::Bank(Backend& backend, const Adaptation& adaptation, const std::vector<Projection>& whole,
           int slots, AdapterBank& step_bank, MemoryPlan& memory)
    : shape_{adaptation.projections(), adaptation.options().max_rank, backend.activation_dtype()},
      whole_{whole.empty() ? shape_.projections : whole, shape_.max_rank, shape_.dtype},
      terms_(shape_.terms_in(whole_)),
      step_bank_(step_bank),
      image_bytes_(shape_.largest_image_bytes()),
      images_(memory.allocate("adapters", image_bytes_ * adaptation.options().device_adapters)),
      table_(memory.allocate("adapter table", slots * int64_t{sizeof(int32_t)})),
      places_(adaptation.options().device_adapters),
      slot_adapters_(slots, AdapterBank::kNone),
      staging_(backend, kStagingBuffers, kPieceBytes) {}

void Bank::prepare(const StepPlan& plan, const AdapterOf& adapter_of) {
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

int Bank::find(const Adapter& adapter) {
  const auto place = std::ranges::find(places_, adapter.identity, &Place::identity);
  if (place == places_.end()) {
    return AdapterBank::kNone;
  }
  place->pinned = adapter.pinned;
  place->last_step = step_;
  return static_cast<int>(place - places_.begin());
}

int Bank::bring(const Adapter& adapter) {
  const auto place = std::ranges::min_element(places_, {}, [this](const Place& each) {
    return std::tuple(each.last_step == step_, each.pinned, each.last_step);
  });
  const bool is_whole = !shape_.is_divided() && terms_.size() == whole_.projections.size();
  const std::vector<std::byte> part =
      is_whole ? std::vector<std::byte>() : shape_.own_part_of(adapter.image, terms_);
  const std::vector<std::byte>& image = is_whole ? adapter.image : part;
  SAPWOOD_CHECK(place->last_step != step_ && std::ssize(image) <= image_bytes_);
  *place = {adapter.identity, adapter.pinned, step_};
  const auto index = static_cast<int>(place - places_.begin());
  send(image, images_.buffer.get() + index * image_bytes_);
  return index;
}

void Bank::send(std::span<const std::byte> bytes, std::byte* target) {
  for (size_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
    const std::span piece = bytes.subspan(offset, std::min(kPieceBytes, bytes.size() - offset));
    std::ranges::copy(piece, staging_.open().buffer.get());
    staging_.send(target + offset, std::ssize(piece));
  }
}

}  // namespace

std::unique_ptr<DeviceAdapters> DeviceAdapters::make(Backend& backend, const Adaptation& adaptation,
                                                     const std::vector<Projection>& whole,
                                                     int slots, AdapterBank& step_bank,
                                                     MemoryPlan& memory) {
  return std::make_unique<Bank>(backend, adaptation, whole, slots, step_bank, memory);
}

}  // namespace sapwood

#include "tiers/page_mover.h"

#include <utility>

#include "ops/backend.h"

namespace sapwood {

PageMover::PageMover(DeviceCache device, const HostPool& host, const Methods& methods,
                     std::function<void(TransferResult)> on_done)
    : device_(std::move(device)),
      host_(host),
      on_done_(std::move(on_done)),
      backups_(device_.backend->make_copy_queue(methods.backup)),
      restores_(device_.backend->make_copy_queue(methods.restore)) {
  // Restores go by the list of layers, so one that it lacked would be left behind.
  int layers = 0;
  for (const std::vector<PlaneMemory>& group : device_.planes) {
    for (const PlaneMemory& plane : group) {
      layers += plane.layers;
    }
  }
  SAPWOOD_CHECK(layers == std::ssize(device_.layers));
  while (std::ssize(layer_marks_) < layers) {
    layer_marks_.push_back(restores_->make_mark());
  }
}

void PageMover::back_up(const Transfer& backup) {
  std::vector<std::vector<PagePair>> pairs(device_.planes.size());
  for (const TransferPage& page : backup.pages) {
    pairs[page.group].push_back({page.device.value, page.host.value});
  }
  for (int group = 0; group < std::ssize(pairs); ++group) {
    for (size_t plane = 0; plane < device_.planes[group].size(); ++plane) {
      const PlaneMemory& source = device_.planes[group][plane];
      backups_->copy({source, host_.planes(group)[plane], 0, source.layers, pairs[group]});
    }
  }
  const std::shared_ptr<CopyMark>& mark = backup_marks_[backup.id] = backups_->make_mark();
  mark->place();
  waiter_.post([this, mark, id = backup.id, pages = backup.pages.size()] {
    mark->wait();
    on_done_({id, std::vector<bool>(pages, true)});
  });
}

void PageMover::prepare(const StepPlan& plan) {
  if (plan.after_backup.valid()) {
    const CopyMark& mark = *backup_marks_.at(plan.after_backup);
    mark.hold_steps();
    restores_->await(mark);
  }
  if (plan.restores.empty()) {
    return;
  }
  std::vector<std::vector<PagePair>> pairs(device_.planes.size());
  for (const auto& [group, source, target] : plan.restores) {
    pairs[group].push_back({source.value, target.value});
  }
  for (int index = 0; index < std::ssize(device_.layers); ++index) {
    const auto [group, plane, layer] = device_.layers[index];
    if (!pairs[group].empty()) {
      restores_->copy(
          {host_.planes(group)[plane], device_.planes[group][plane], layer, 1, pairs[group]});
      layer_marks_[index]->place();
      device_.arrivals->expect(index, *layer_marks_[index]);
    }
  }
}

}  // namespace sapwood

#include "layers/ferry.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "layers/joint_pass.h"

namespace sapwood {
namespace {

// No slice shrinks as tokens are added, so the largest step needs the most memory on every rank.
Portion slice_of(int tokens, Peer peer) {
  const int each = tokens / peer.peers;
  const int longer = tokens % peer.peers;
  return {peer.index * each + std::min(peer.index, longer), each + (peer.index < longer ? 1 : 0)};
}

JointPass pass_of(const Step& step) {
  JointPass pass = step.joint() != nullptr ? *step.joint() : JointPass();
  const BatchShape& shape = step.batch().shape;
  while (std::ssize(pass.tokens) < step.mesh().attention_groups) {
    pass.add_group(shape.tokens, shape.tokens, shape.tentative ? 1 : shape.longest_row);
  }
  return pass;
}

// By rank of the stage.
std::vector<Portion> find_slices(const Mesh& mesh, const JointPass& pass) {
  std::vector<Portion> slices(mesh.tensor_ranks);
  for (int rank = 0; rank < std::ssize(slices); ++rank) {
    const Mesh sender = mesh.at(rank);
    slices[rank] =
        slice_of(pass.tokens[sender.among_attention_groups().index], sender.in_attention_group());
  }
  return slices;
}

// A router that chooses within a few of its own groups also limits the groups of ranks.
int most_groups(const RouteSpec& route, const ParcelSpec& spec) {
  const int size = route.experts / route.groups;
  int widest = 0;
  for (int first = 0; first < route.experts; first += size) {
    int width = 0;
    for (int group = 0; group < spec.groups; ++group) {
      const Portion held = spec.experts_of(group);
      width += held.first < first + size && held.end() > first ? 1 : 0;
    }
    widest = std::max(widest, width);
  }
  return std::min({spec.groups, route.chosen, route.chosen_groups * widest});
}

}  // namespace

Ferry::Ferry(const Builder& builder, int width) : Ferry(builder, width, {}, Element::kNone) {}

// For a gather, all ranks are one group.
Ferry::Ferry(const Builder& builder, int width, const RouteSpec& route, Element code)
    : dispatch_(route.experts > 0 ? builder.mesh().traffic.dispatch : Dispatch::kGather) {
  const int groups = dispatch_ == Dispatch::kGather ? 1 : builder.mesh().expert_groups;
  waybill_.spec = {.format = {width, route.slots(), code},
                   .experts = route.experts,
                   .groups = groups,
                   .group_ranks = builder.mesh().tensor_ranks / groups};
  waybill_.most_groups = groups > 1 ? most_groups(route, waybill_.spec) : 1;
  waybill_.ops = builder.bind_parcels(waybill_.spec);
}

Dispatch Ferry::choose_dispatch(const JointPass& pass) const {
  if (dispatch_ != Dispatch::kByStep) {
    return dispatch_;
  }
  return pass.has_prompts ? Dispatch::kExactCounts : Dispatch::kFixedCapacity;
}

// Padding rows are all alike, so those of idle groups would crowd a few experts.
RoutedTokens Ferry::part_of(const Step& step, const RoutedTokens& tokens, Portion part) const {
  const int skipped = step.is_dry_run() ? 0 : part.first;  // whose pointers are null
  RoutedTokens own{tokens.rows.row_range(part.first, part.count),
                   tokens.routing.from(skipped, waybill_.spec.format.slots)};
  if (step.joint() != nullptr && leaves_gaps(step.mesh())) {
    own.token_slots = step.batch().token_slots + skipped;
    own.spare_slot = step.joint()->spare_slot;
  }
  return own;
}

// Tokens beyond a fixed capacity take further trips. Both halves of a step make the same number, so
// that the second never overtakes the first.
void Ferry::deliver(Step& step, const RoutedTokens& tokens, const Work& work, Tensor output,
                    bool accumulate) const {
  if (!accumulate && !step.is_dry_run()) {
    waybill_.ops->clear(output);
  }
  const JointPass pass = pass_of(step);
  const Dispatch dispatch = choose_dispatch(pass);
  const std::vector<Portion> slices = find_slices(step.mesh(), pass);
  const int longest = ceil_div(pass.most_tokens, step.mesh().attention_ranks());
  const int capacity =
      dispatch == Dispatch::kFixedCapacity ? step.mesh().traffic.capacity_tokens : longest;

  const int64_t kept_bytes = step.arena().used_bytes();
  for (int done = 0; done < longest; done += capacity) {
    std::vector<int> senders(slices.size());
    std::ranges::transform(slices, senders.begin(), [&](Portion slice) {
      return std::clamp(slice.count - done, 0, capacity);
    });
    const int count = senders[step.mesh().rank];
    const int first = count > 0 ? slices[step.mesh().rank].first + done : 0;

    RoundTrip trip(step, waybill_, dispatch, std::move(senders),
                   std::min(capacity, longest - done));
    const RoutedTokens arrived = trip.dispatch(part_of(step, tokens, {first, count}));
    if (arrived.rows.rows > 0) {
      work(arrived, trip.answers());
    }
    trip.combine(output.row_range(first, count));
    step.arena().rewind(kept_bytes);
  }
  if (pass.turns != nullptr) {
    step.resume();
  }
}

}  // namespace sapwood

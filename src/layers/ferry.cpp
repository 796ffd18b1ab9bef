#include "layers/ferry.h"

#include <algorithm>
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

// By rank of the stage. A step that has joined no others takes every group to be like its own.
std::vector<Portion> find_slices(const Step& step) {
  std::vector<Portion> slices(step.mesh().tensor_ranks);
  for (int rank = 0; rank < std::ssize(slices); ++rank) {
    const Mesh sender = step.mesh().at(rank);
    const int tokens = step.joint() != nullptr
                           ? step.joint()->tokens[sender.among_attention_groups().index]
                           : step.batch().shape.tokens;
    slices[rank] = slice_of(tokens, sender.in_attention_group());
  }
  return slices;
}

}  // namespace

Dispatch Ferry::choose_dispatch(const Step& step) const {
  const Dispatch wanted = slots_ > 0 ? step.mesh().traffic.dispatch : Dispatch::kGather;
  if (wanted != Dispatch::kByStep) {
    return wanted;
  }
  const bool has_prompts =
      step.joint() != nullptr ? step.joint()->has_prompts : step.batch().shape.longest_row > 1;
  return has_prompts ? Dispatch::kExactCounts : Dispatch::kFixedCapacity;
}

// Tokens beyond a fixed capacity take further trips. Both halves of a step make the same number, so
// that the second never overtakes the first.
void Ferry::deliver(Step& step, const Tokens& tokens, const Work& work, Tensor output,
                    bool accumulate) const {
  for (int row = 0; !accumulate && !step.is_dry_run() && row < output.rows; ++row) {
    std::fill_n(output.row<float>(row), output.columns, 0);
  }
  const Element plain = tokens.rows.dtype == DType::kF32 ? Element::kF32 : Element::kBF16;
  const ParcelFormat format{output.columns, slots_, code_ != Element::kNone ? code_ : plain};
  const Dispatch dispatch = choose_dispatch(step);
  const std::vector<Portion> slices = find_slices(step);
  const int longest =
      ceil_div(step.joint() != nullptr ? step.joint()->most_tokens : step.batch().shape.tokens,
               step.mesh().attention_ranks());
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

    RoundTrip trip(step, dispatch, format, homes_, std::move(senders));
    const Tokens arrived = trip.dispatch(
        {tokens.rows.row_range(first, count), routing_from(tokens.routing, first, slots_)});
    if (arrived.rows.rows > 0 || step.is_dry_run()) {
      work(arrived, trip.answers());
    }
    trip.combine(output.row_range(first, count));
    step.arena().rewind(kept_bytes);
  }
}

}  // namespace sapwood

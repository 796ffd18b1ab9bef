#include "layers/round_trip.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "layers/joint_pass.h"
#include "layers/turns.h"

namespace sapwood {
namespace {

int sum_of(const std::vector<int>& counts) {
  return std::reduce(counts.begin(), counts.end());
}

// Into messages that lie end to end.
std::vector<Tensor> cut(Tensor whole, const std::vector<int>& rows) {
  std::vector<Tensor> messages(rows.size());
  int end = 0;
  std::ranges::transform(rows, messages.begin(), [&](int count) {
    return whole.row_range(std::exchange(end, end + count), count);
  });
  return messages;
}

}  // namespace

RoundTrip::RoundTrip(Step& step, const Waybill& waybill, Dispatch dispatch,
                     std::vector<int> senders, int longest)
    : step_(step),
      waybill_(waybill),
      spec_(waybill.spec),
      dispatch_(dispatch),
      senders_(std::move(senders)),
      outbox_rows_(own_tokens()),
      inbox_rows_(longest * spec_.ranks()),
      addresses_{.room = own_tokens()},
      leaving_(spec_.ranks(), own_tokens()),
      coming_(senders_) {
  Arena& arena = step.arena();
  if (dispatch != Dispatch::kGather) {
    const int room = std::min(longest, step.mesh().traffic.capacity_tokens);
    outbox_rows_ = std::max(own_tokens() * waybill.most_groups, room * spec_.groups);
    const Tensor counts = arena.allocate(DType::kI32, 2, spec_.ranks());
    arrived_counts_ = counts.row_range(1, 1).row<int32_t>(0);
    addresses_ = {.places = arena.allocate<int32_t>(int64_t{own_tokens()} * spec_.groups),
                  .counts = counts.row<int32_t>(0),
                  .room = dispatch == Dispatch::kFixedCapacity ? room : 0};
  }
  if (dispatch == Dispatch::kFixedCapacity) {
    leaving_ = coming_ = std::vector(spec_.ranks(), addresses_.room);
  }
  answers_ = arena.allocate(DType::kF32, inbox_rows_, spec_.format.width);
}

RoutedTokens RoundTrip::dispatch(const RoutedTokens& own) {
  const ParcelOps& ops = *waybill_.ops;
  Arena& arena = step_.arena();
  const int64_t pairs = int64_t{inbox_rows_} * spec_.format.slots;
  RoutedTokens arrived{step_.activations(inbox_rows_, spec_.format.width),
                       {arena.allocate<int32_t>(pairs), arena.allocate<float>(pairs)}};
  const int64_t kept_bytes = arena.used_bytes();
  const Tensor outbox = allocate_parcels(outbox_rows_);
  const Tensor inbox = allocate_parcels(inbox_rows_);
  if (!step_.is_dry_run()) {
    if (dispatch_ != Dispatch::kGather) {
      ops.address(own, addresses_, outbox);
    }
    ops.pack(own, addresses_, outbox);
  }
  communicate([&](Comm& comm) {
    if (dispatch_ == Dispatch::kExactCounts) {
      exchange_counts(comm);
    }
    exchange(comm, messages_in(outbox), cut(inbox, coming_), addresses_.counts);
  });
  const int count = step_.is_dry_run() ? inbox_rows_ : sum_of(coming_);
  arrived_rows_ = arrived.rows = arrived.rows.row_range(0, count);
  answers_ = answers_.row_range(0, count);
  if (!step_.is_dry_run()) {
    const int room = dispatch_ == Dispatch::kFixedCapacity ? addresses_.room : 0;
    ops.unpack(inbox.row_range(0, count), room, arrived_counts_, arrived);
  }
  arena.rewind(kept_bytes);
  return arrived;
}

// Experts answer in the activation type, to which their kernels have rounded each term already.
void RoundTrip::combine(Tensor output) {
  Tensor answers = answers_;
  if (spec_.format.slots > 0 && arrived_rows_.dtype != DType::kF32) {
    answers = arrived_rows_;
    if (answers.rows > 0) {
      step_.copy(answers_, answers);
    }
  }
  const Tensor returned =
      step_.arena().allocate(answers.dtype, outbox_rows_ * spec_.group_ranks, output.columns);
  communicate([&](Comm& comm) {
    exchange(comm, cut(answers, coming_), cut(returned, leaving_), arrived_counts_);
  });
  if (!step_.is_dry_run()) {
    waybill_.ops->combine(returned, addresses_, output);
  }
}

Tensor RoundTrip::allocate_parcels(int count) const {
  return step_.arena().allocate(DType::kU8, count, spec_.format.bytes());
}

// By rank. Those of a group get the same one.
std::vector<Tensor> RoundTrip::messages_in(Tensor outbox) const {
  std::vector<Tensor> messages;
  for (int rank = 0, first = 0; rank < spec_.ranks(); rank += spec_.group_ranks) {
    messages.insert(messages.end(), spec_.group_ranks, outbox.row_range(first, leaving_[rank]));
    first += leaving_[rank];
  }
  return messages;
}

// In a dry run parcels spread evenly, and as many come from each rank as go to it.
void RoundTrip::exchange_counts(Comm& comm) {
  const int ranks = spec_.ranks();
  const auto one_each = [&](int32_t* counts) {
    return cut(Tensor::dense(counts, DType::kI32, ranks, 1), std::vector(ranks, 1));
  };
  comm.exchange(one_each(addresses_.counts), one_each(arrived_counts_));
  if (step_.is_dry_run()) {
    for (int rank = 0; rank < ranks; ++rank) {
      leaving_[rank] =
          (own_tokens() * waybill_.most_groups + rank / spec_.group_ranks) / spec_.groups;
      coming_[rank] = std::min(leaving_[rank], senders_[rank]);
    }
    return;
  }
  std::vector<int> counts(size_t{2} * ranks);
  waybill_.ops->read_counts(addresses_.counts, counts);
  leaving_.assign(counts.begin(), counts.begin() + ranks);
  coming_.assign(counts.begin() + ranks, counts.end());
}

void RoundTrip::exchange(Comm& comm, const std::vector<Tensor>& sent,
                         const std::vector<Tensor>& received, const int32_t* counts) const {
  if (dispatch_ == Dispatch::kFixedCapacity) {
    comm.exchange_filled(sent, received, counts);
  } else {
    comm.exchange(sent, received);
  }
}

void RoundTrip::communicate(const std::function<void(Comm&)>& work) const {
  Comm* comm = step_.comm(step_.mesh().neighbours(step_.mesh().tensor_ranks));
  if (Turns* turns = step_.joint() != nullptr ? step_.joint()->turns : nullptr) {
    turns->step_aside([&] { work(*comm); });
  } else if (comm != nullptr) {
    work(*comm);
  }
}

}  // namespace sapwood

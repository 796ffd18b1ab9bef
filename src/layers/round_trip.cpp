#include "layers/round_trip.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "layers/joint_pass.h"
#include "layers/turns.h"

namespace sapwood {
namespace {

std::vector<Tensor> cut(Tensor whole, const std::vector<Portion>& portions) {
  std::vector<Tensor> parts(portions.size());
  std::ranges::transform(portions, parts.begin(),
                         [&](Portion rows) { return whole.row_range(rows.first, rows.count); });
  return parts;
}

std::vector<Portion> end_to_end(const std::vector<int>& counts) {
  std::vector<Portion> portions(counts.size());
  int end = 0;
  std::ranges::transform(counts, portions.begin(), [&](int count) {
    return Portion{std::exchange(end, end + count), count};
  });
  return portions;
}

std::vector<Tensor> one_each(std::vector<int>& counts) {
  std::vector<Tensor> messages(counts.size());
  std::ranges::transform(counts, messages.begin(),
                         [](int& count) { return Tensor::dense(&count, DType::kI32, 1, 1); });
  return messages;
}

std::span<float> values_of(Tensor rows, int row) {
  return {rows.row<float>(row), static_cast<size_t>(rows.columns)};
}

}  // namespace

RoundTrip::RoundTrip(Step& step, Dispatch dispatch, const ParcelFormat& format,
                     const ExpertHomes& homes, std::vector<int> senders)
    : step_(step),
      dispatch_(dispatch),
      format_(format),
      homes_(homes),
      senders_(std::move(senders)),
      most_parcels_(own_tokens() * (dispatch == Dispatch::kGather
                                        ? step.mesh().tensor_ranks
                                        : homes.most_groups * step.mesh().group_ranks())),
      arrived_(end_to_end(senders_)),
      inbox_(step.arena().allocate(DType::kU8, arrived_.back().end(), format.bytes())),
      answers_(step.arena().allocate(DType::kF32, inbox_.rows, format.width)) {}

RoundTrip::Tokens RoundTrip::dispatch(const Tokens& own) {
  address(own.routing);
  const int64_t kept_bytes = step_.arena().used_bytes();
  const std::vector<Tensor> messages = pack(own);
  if (dispatch_ == Dispatch::kFixedCapacity) {
    reserve_places();
  }
  communicate([&](Comm& comm) {
    if (dispatch_ == Dispatch::kExactCounts) {
      exchange_counts(comm);
    }
    comm.exchange(messages, cut(inbox_, arrived_));
  });
  step_.arena().rewind(kept_bytes);
  return unpack(own.rows.dtype);
}

void RoundTrip::combine(Tensor output) {
  const Tensor returned = step_.arena().allocate(DType::kF32, most_parcels_, format_.width);
  communicate([&](Comm& comm) { comm.exchange(cut(answers_, arrived_), cut(returned, sent_)); });
  for (int parcel = 0; !step_.is_dry_run() && parcel < std::ssize(sent_tokens_); ++parcel) {
    const std::span sums = values_of(output, sent_tokens_[parcel]);
    std::ranges::transform(sums, values_of(returned, parcel), sums.begin(), std::plus());
  }
}

bool RoundTrip::needs(Routing routing, int token, int rank) const {
  if (dispatch_ == Dispatch::kGather) {
    return true;
  }
  const Mesh& mesh = step_.mesh();
  const int group = rank / mesh.group_ranks();
  if (step_.is_dry_run()) {
    return (group + token * homes_.most_groups) % mesh.expert_groups < homes_.most_groups;
  }
  return std::ranges::any_of(std::span(routing.experts + token * format_.slots, format_.slots),
                             [&](int32_t expert) { return homes_.groups[expert] == group; });
}

// A token goes to a rank once, however many of its experts are there.
void RoundTrip::address(Routing routing) {
  for (int rank = 0; rank < std::ssize(senders_); ++rank) {
    const auto first = static_cast<int>(sent_tokens_.size());
    for (int token = 0; token < own_tokens(); ++token) {
      if (needs(routing, token, rank)) {
        sent_tokens_.push_back(token);
      }
    }
    sent_.push_back({first, static_cast<int>(sent_tokens_.size()) - first});
  }
  SAPWOOD_CHECK(std::ssize(sent_tokens_) <= most_parcels_);
}

// Returns the message for each rank.
std::vector<Tensor> RoundTrip::pack(const Tokens& own) {
  const bool is_real = !step_.is_dry_run();
  const auto allocate = [&](int parcels) {
    return step_.arena().allocate(DType::kU8, parcels, format_.bytes());
  };
  const Tensor parcels = allocate(own_tokens());
  for (int token = 0; is_real && token < parcels.rows; ++token) {
    format_.pack(values_of(own.rows, token), routing_from(own.routing, token, format_.slots),
                 parcels.row(token));
  }
  if (dispatch_ == Dispatch::kGather) {
    return std::vector(senders_.size(), parcels);
  }
  const Tensor outbox = allocate(most_parcels_);
  const Tensor blank = allocate(1);
  if (is_real) {
    for (int parcel = 0; parcel < std::ssize(sent_tokens_); ++parcel) {
      std::memcpy(outbox.row(parcel), parcels.row(sent_tokens_[parcel]), format_.bytes());
    }
    ParcelFormat::make_blank(blank.row(0));
  }
  std::vector<Tensor> messages = cut(outbox, sent_);
  if (dispatch_ == Dispatch::kFixedCapacity && own_tokens() > 0) {  // all wait for a message
    std::ranges::replace_if(
        messages, [](const Tensor& message) { return message.rows == 0; }, blank);
  }
  return messages;
}

// In a dry run, as many come from each rank as go to it.
void RoundTrip::exchange_counts(Comm& comm) {
  std::vector<int> leaving(sent_.size());
  std::ranges::transform(sent_, leaving.begin(), &Portion::count);
  std::vector<int> coming(sent_.size());
  std::ranges::transform(leaving, senders_, coming.begin(), std::ranges::min);
  comm.exchange(one_each(leaving), one_each(coming));
  arrived_ = end_to_end(coming);
  inbox_ = inbox_.row_range(0, arrived_.back().end());
}

// Each rank has room for all its tokens, and fills that from the start.
void RoundTrip::reserve_places() {
  for (int place = 0; !step_.is_dry_run() && place < inbox_.rows; ++place) {
    ParcelFormat::make_blank(inbox_.row(place));
  }
}

// Also cuts each rank's portion of the inbox to the parcels that it sent.
RoundTrip::Tokens RoundTrip::unpack(DType dtype) {
  Arena& arena = step_.arena();
  const int slots = format_.slots;
  const Tokens tokens{arena.allocate(dtype, answers_.rows, format_.width).row_range(0, inbox_.rows),
                      {arena.allocate<int32_t>(int64_t{answers_.rows} * slots),
                       arena.allocate<float>(int64_t{answers_.rows} * slots)}};
  answers_ = answers_.row_range(0, inbox_.rows);
  for (int rank = 0; rank < std::ssize(arrived_); ++rank) {
    const Portion places = arrived_[rank];
    if (step_.is_dry_run()) {
      arrived_[rank].count = std::min(places.count, sent_[rank].count);
      continue;
    }
    for (int place = places.first; place < places.end(); ++place) {
      const Routing routing = routing_from(tokens.routing, place, slots);
      if (dispatch_ == Dispatch::kFixedCapacity && ParcelFormat::is_blank(inbox_.row(place))) {
        std::fill_n(routing.experts, slots, homes_.nobody());
        --arrived_[rank].count;
      } else {
        format_.unpack(inbox_.row(place), values_of(tokens.rows, place), routing);
      }
    }
  }
  return tokens;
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

#include "exec/speculation/path_exchange.h"

#include <algorithm>

namespace sapwood {
namespace {

// For one rank, in any round that is no larger than this.
int most_letters(const RoundShape& largest, int round_tokens, int ranks) {
  int most = 0;
  for (RoundShape shape = largest; shape.width > 1; --shape.width) {
    most = std::max(most, round_tokens / shape.width * MailPaths::letters(shape, ranks));
  }
  return most;
}

}  // namespace

PathExchange::PathExchange(const StepResources& resources, const Drafter& drafter,
                           const RoundShape& largest, int round_tokens, MemoryPlan& memory)
    : resources_(resources),
      op_(*drafter.op),
      stripe_{resources.assembly.mesh.in_context().index, resources.assembly.mesh.context_ranks} {
  for (int index = 0; largest.is_tree() && index < drafter.target_claims; ++index) {
    if (const Assembly::Claim& claim = resources.assembly.claims[index]; claim.is_striped()) {
      claims_.push_back(index);
      token_words_ += row_words(claim);
    }
  }
  if (claims_.empty()) {
    return;
  }
  const int64_t mailbox_words =
      int64_t{stripe_.ranks} * most_letters(largest, round_tokens, stripe_.ranks) * token_words_;
  const auto lay_out = [&](Arena arena) {
    planes_ = arena.allocate<StripedPlane>(std::ssize(claims_));
    outgoing_ = arena.allocate<uint32_t>(mailbox_words);
    incoming_ = arena.allocate<uint32_t>(mailbox_words);
    return arena.used_bytes();
  };
  memory_ = memory.allocate("paths between stripes", lay_out(Arena()));
  lay_out(memory_.arena());
}

int PathExchange::row_words(const Assembly::Claim& claim) const {
  const CacheLayout& layout = resources_.assembly.layout;
  const int64_t page_bytes = layout.groups[claim.group].planes[claim.plane].page_bytes;
  return static_cast<int>(page_bytes / sizeof(uint32_t) / (layout.page_tokens / stripe_.ranks));
}

std::vector<StripedPlane> PathExchange::list_planes() const {
  std::vector<StripedPlane> planes;
  int first_word = 0;
  for (const int index : claims_) {
    const Assembly::Claim& claim = resources_.assembly.claims[index];
    planes.push_back({resources_.planes[index], claim.group, first_word, row_words(claim)});
    first_word += planes.back().words;
  }
  return planes;
}

void PathExchange::compact(const Round& round, const int32_t* paths) const {
  if (claims_.empty() || !round.shape.is_tree()) {
    return;
  }
  const Assembly& assembly = resources_.assembly;
  MailPaths task{round,
                 paths,
                 planes_,
                 static_cast<int>(claims_.size()),
                 assembly.layout.page_tokens,
                 token_words_,
                 stripe_,
                 outgoing_,
                 incoming_};
  op_.run(task);

  const int letters = round.blocks() * MailPaths::letters(round.shape, stripe_.ranks);
  const auto messages_in = [&](uint32_t* mailbox) {
    const Tensor all = Tensor::dense(mailbox, DType::kI32, stripe_.ranks * letters, token_words_);
    std::vector<Tensor> messages(stripe_.ranks);
    for (int rank = 0; rank < stripe_.ranks; ++rank) {
      messages[rank] = all.row_range(rank * letters, rank == stripe_.index ? 0 : letters);
    }
    return messages;
  };
  assembly.comm->among(assembly.mesh.neighbours(stripe_.ranks))
      .exchange(messages_in(outgoing_), messages_in(incoming_));

  task.posts = false;
  op_.run(task);
}

}  // namespace sapwood

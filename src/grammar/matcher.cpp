#include "grammar/matcher.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <utility>

#include "grammar/budget.h"
#include "grammar/grammar.h"

namespace sapwood {
namespace {

// Every request in the batch waits for the slowest mask. Most take well under a millisecond.
constexpr std::chrono::milliseconds kMaskTime(2000);
constexpr int64_t kMaskBytes = int64_t{256} << 20;

Status within_budget(const auto& work) {
  try {
    const Budget budget(kMaskTime, kMaskBytes);
    return work();
  } catch (const std::exception& error) {
    return invalid("the constraint cannot be followed: {}", error.what());
  }
}

}  // namespace

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, bool allows_special_tokens)
    : grammar_(std::move(grammar)), allows_special_tokens_(allows_special_tokens) {}

Matcher::~Matcher() = default;

void Matcher::append(std::span<const TokenId> tokens) {
  unread_.insert(unread_.end(), tokens.begin(), tokens.end());
}

Status Matcher::fill_mask(std::span<uint32_t> mask) {
  return within_budget([&]() -> Status {
    Status advanced = advance();
    if (advanced && !fill(mask)) {
      return invalid("no token of the vocabulary can continue the constraint");
    }
    return advanced;
  });
}

Status Matcher::fill_mask_after(std::span<const TokenId> drafts, std::span<uint32_t> mask) {
  return within_budget([&]() -> Status {
    if (Status advanced = advance(); !advanced) {
      return advanced;
    }
    int accepted = 0;
    while (accepted < std::ssize(drafts) && !state_->IsTerminated() &&
           accept_draft(drafts[accepted])) {
      ++accepted;
    }
    if (accepted == std::ssize(drafts) && !state_->IsTerminated()) {
      if (std::vector<uint32_t> filled(mask.size()); fill(filled)) {
        std::ranges::copy(filled, mask.begin());
      }
    }
    state_->Rollback(accepted);
    return Ok{};
  });
}

bool Matcher::accept_draft(TokenId token) {
  return (allows_special_tokens_ || std::ranges::count(grammar_->special_tokens, token) == 0) &&
         state_->AcceptToken(token);
}

Status Matcher::advance() {
  if (!state_) {
    state_ = std::make_unique<xgrammar::GrammarMatcher>(grammar_->compiled);
  }
  for (const TokenId token : unread_) {
    if (!state_->AcceptToken(token)) {
      return invalid("the constraint does not allow token {}", token);
    }
  }
  unread_.clear();
  return Ok{};
}

bool Matcher::fill(std::span<uint32_t> mask) {
  auto words = static_cast<int64_t>(mask.size());
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  state_->FillNextTokenBitmask(&tensor);
  if (!allows_special_tokens_) {
    for (const TokenId token : grammar_->special_tokens) {
      mask[token / 32] &= ~(1U << token % 32);
    }
  }
  // XGrammar may leave bits set past the vocabulary.
  if (const int used_bits = grammar_->compiled.GetTokenizerInfo().GetVocabSize() % 32) {
    mask.back() &= (1U << used_bits) - 1;
  }
  return std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
}

}  // namespace sapwood

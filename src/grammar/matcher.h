// Follows one output through a grammar, and says which tokens may come next.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/id.h"

namespace xgrammar {
class GrammarMatcher;
}

namespace sapwood {

struct Grammar;

// One thread at a time may use it. All of the work is left to `fill_mask`.
class Matcher {
 public:
  // A special token stands for its name. Where the text will not show it, it must not be allowed.
  Matcher(std::shared_ptr<const Grammar> grammar, bool allows_special_tokens);
  ~Matcher();

  void append(std::span<const TokenId> tokens);

  // Sets bit t % 32 of word t / 32 for each token t that may follow. Fails if none may, or if that
  // takes too long to find out; the matcher is then of no more use.
  Status fill_mask(std::span<uint32_t> mask);

  // The same as if `drafts` had been appended, which they are not. If one of them is not allowed or
  // ends the output, or nothing can follow them, the mask stays as it is.
  Status fill_mask_after(std::span<const TokenId> drafts, std::span<uint32_t> mask);

 private:
  Status advance();
  bool accept_draft(TokenId token);
  bool fill(std::span<uint32_t> mask);  // false if no token may follow

  std::shared_ptr<const Grammar> grammar_;
  bool allows_special_tokens_;
  std::unique_ptr<xgrammar::GrammarMatcher> state_;
  std::vector<TokenId> unread_;
};

}  // namespace sapwood

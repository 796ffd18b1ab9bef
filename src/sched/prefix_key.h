// What identifies a cached page, in the tree and in storage: the space of its request, and the
// label of each page up to it. The hashes are part of the stored format.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/sha256.h"
#include "step/request.h"

namespace sapwood {

// Tells a page from the others that may follow the same prefix.
struct PageLabel {
  std::span<const TokenId> tokens;
  std::vector<int32_t> content;  // start, length and hash of each content span that the page meets
};

// The identity of a sequence's first `positions` positions. It owns nothing.
struct PrefixKey {
  // With a lookahead, what is cached at a position depends on so many later tokens too. Labels then
  // run that far ahead of their pages, and the first tokens belong to the space.
  static std::string space_of(const Request& request, std::span<const TokenId> first_tokens);

  PageLabel label(int page, int page_tokens) const;

  std::string_view space;
  std::span<const TokenId> tokens;
  std::span<const ContentSpan> content_spans;
  int lookahead = 0;
  int positions = 0;
};

Digest hash_space(std::string_view space);
Digest hash_page(const Digest& before, const PageLabel& label);

}  // namespace sapwood

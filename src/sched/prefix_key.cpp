#include "sched/prefix_key.h"

#include <algorithm>
#include <array>
#include <bit>

namespace sapwood {

static_assert(std::endian::native == std::endian::little, "hashes cover integers as they lie");

std::string PrefixKey::space_of(const Request& request, std::span<const TokenId> first_tokens) {
  std::string space;
  for (const std::string* part : {&request.cache_salt, &request.adapter_identity}) {
    space += std::to_string(part->size()) + ':' + *part;
  }
  for (const TokenId token : first_tokens) {
    space += ',' + std::to_string(token);
  }
  return space;
}

PageLabel PrefixKey::label(int page, int page_tokens) const {
  const int start = page * page_tokens;
  PageLabel label{.tokens = tokens.subspan(start + lookahead, page_tokens)};
  auto span = std::partition_point(
      content_spans.begin(), content_spans.end(),
      [&](const ContentSpan& earlier) { return earlier.start + earlier.length <= start; });
  for (; span != content_spans.end() && span->start < start + page_tokens + lookahead; ++span) {
    const auto words = std::bit_cast<std::array<int32_t, 8>>(span->hash);
    label.content.insert(label.content.end(), {span->start, span->length});
    label.content.insert(label.content.end(), words.begin(), words.end());
  }
  return label;
}

Digest hash_space(std::string_view space) {
  return sha256("sapwood prefix 1\n" + std::string(space));
}

Digest hash_page(const Digest& before, const PageLabel& label) {
  return sha256({std::as_bytes(std::span(before)), std::as_bytes(label.tokens),
                 std::as_bytes(std::span(label.content))});
}

}  // namespace sapwood

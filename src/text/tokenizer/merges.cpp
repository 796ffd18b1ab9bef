#include "text/tokenizer/merges.h"

#include <algorithm>
#include <array>
#include <functional>
#include <queue>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sapwood::tokenization {
namespace {

// Up to this many symbols, looking at every pair for each merge beats keeping a heap.
constexpr size_t kMaxScannedSymbols = 64;

uint64_t pack(uint32_t high, uint32_t low) {
  return uint64_t{high} << 32 | low;
}

// The upper half of `hash`, as an index below `size`.
size_t scaled(uint64_t hash, size_t size) {
  return (hash >> 32) * size >> 32;
}

uint64_t filter_bits(uint64_t hash) {
  return uint64_t{1} << (hash & 63) | uint64_t{1} << (hash >> 6 & 63);
}

// The left part, right part and result of every merge, in one list.
std::vector<TokenId> resolve(const StringList& parts, const Vocabulary& vocabulary) {
  const auto spellings_at = [&](size_t index) {
    return std::array{parts[index], parts[index + 1], parts.joined(index, 2)};
  };
  std::vector<TokenId> tokens;
  tokens.reserve(parts.size() / 2 * 3);
  for (size_t index = 0; index < parts.size(); index += 2) {
    for (const auto spelling : spellings_at(std::min(index + 2 * kLookAhead, parts.size() - 2))) {
      vocabulary.prefetch(spelling);
    }
    for (const std::string_view spelling : spellings_at(index)) {
      tokens.push_back(vocabulary.find(spelling));
      if (tokens.back() == kNoToken || spelling.empty()) {
        throw StartupError("the merge of \"{}\" and \"{}\" needs \"{}\", which is not a token",
                           parts[index], parts[index + 1], spelling);
      }
    }
  }
  return tokens;
}

}  // namespace

Merges::Merges(const StringList& parts, MergeRanking ranking, const Vocabulary& vocabulary)
    : slots_(parts.size() + 1), filter_(parts.size() / 16 + 1), is_part_(vocabulary.id_limit()) {
  const std::vector<TokenId> tokens = resolve(parts, vocabulary);
  const size_t count = tokens.size() / 3;
  const auto pair_of = [&](size_t rank) { return pack(tokens[3 * rank], tokens[3 * rank + 1]); };
  for (uint32_t rank = 0; rank < count; ++rank) {
    const uint64_t later = mix_bits(pair_of(std::min(rank + kLookAhead, count - 1)));
    __builtin_prefetch(&slots_[scaled(later, slots_.size())]);
    const uint64_t pair = pair_of(rank);
    const uint64_t hash = mix_bits(pair);
    const TokenId result = tokens[3 * rank + 2];
    const Merge merge{ranking == MergeRanking::kByResult ? static_cast<uint32_t>(result) : rank,
                      result};
    slots_[slot_of(pair, hash)] = {pair, merge};  // of repeats, the last
    filter_[scaled(hash, filter_.size())] |= filter_bits(hash);
    is_part_[tokens[3 * rank]] = true;
    is_part_[tokens[3 * rank + 1]] = true;
  }
}

size_t Merges::slot_of(uint64_t pair, uint64_t hash) const {
  size_t index = scaled(hash, slots_.size());
  while (slots_[index].pair != pair && slots_[index].merge.rank != kNoRank) {
    index = index + 1 < slots_.size() ? index + 1 : 0;
  }
  return index;
}

Merges::Merge Merges::find(TokenId left, TokenId right) const {
  const uint64_t pair = pack(left, right);
  const uint64_t hash = mix_bits(pair);
  const bool may_exist = (filter_bits(hash) & ~filter_[scaled(hash, filter_.size())]) == 0;
  return may_exist ? slots_[slot_of(pair, hash)].merge : Merge{};
}

size_t Merges::apply(std::span<TokenId> symbols) const {
  if (symbols.size() < 2) {
    return symbols.size();
  }
  return symbols.size() <= kMaxScannedSymbols ? apply_by_scanning(symbols) : apply_by_heap(symbols);
}

size_t Merges::apply_by_scanning(std::span<TokenId> symbols) const {
  std::array<Merge, kMaxScannedSymbols> merges;  // [i]: of symbols i and i + 1
  size_t count = symbols.size();
  for (size_t index = 0; index + 1 < count; ++index) {
    merges[index] = find(symbols[index], symbols[index + 1]);
  }
  while (count > 1) {
    uint64_t best = pack(kNoRank, 0);
    for (size_t index = 0; index + 1 < count; ++index) {
      best = std::min(best, pack(merges[index].rank, index));
    }
    if (best >> 32 == kNoRank) {
      break;
    }
    const size_t place = static_cast<uint32_t>(best);
    symbols[place] = merges[place].result;
    --count;
    for (size_t index = place + 1; index < count; ++index) {
      symbols[index] = symbols[index + 1];
      merges[index] = merges[index + 1];
    }
    if (place > 0) {
      merges[place - 1] = find(symbols[place - 1], symbols[place]);
    }
    if (place + 1 < count) {
      merges[place] = find(symbols[place], symbols[place + 1]);
    }
  }
  return count;
}

// The symbols form a linked list. An entry of the heap is a rank and a place, and is stale unless
// the pair at that place still has that rank.
size_t Merges::apply_by_heap(std::span<TokenId> symbols) const {
  struct Link {
    int previous;
    int next;
    Merge merge;  // with the next symbol
  };
  const int end = static_cast<int>(symbols.size());
  std::vector<Link> links(end);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> heap;
  const auto look_up = [&](int place) {
    Link& link = links[place];
    link.merge = link.next < end ? find(symbols[place], symbols[link.next]) : Merge{};
    if (link.merge.rank != kNoRank) {
      heap.push(pack(link.merge.rank, place));
    }
  };
  for (int place = 0; place < end; ++place) {
    links[place] = {.previous = place - 1, .next = place + 1};
    look_up(place);
  }
  while (!heap.empty()) {
    const uint64_t best = heap.top();
    heap.pop();
    const int place = static_cast<int>(static_cast<uint32_t>(best));
    Link& link = links[place];
    if (link.merge.rank != best >> 32) {
      continue;
    }
    symbols[place] = link.merge.result;
    links[link.next].merge = {};
    link.next = links[link.next].next;
    if (link.next < end) {
      links[link.next].previous = place;
    }
    look_up(place);
    if (link.previous >= 0) {
      look_up(link.previous);
    }
  }
  size_t count = 0;
  for (int place = 0; place < end; place = links[place].next) {
    symbols[count++] = symbols[place];
  }
  return count;
}

}  // namespace sapwood::tokenization

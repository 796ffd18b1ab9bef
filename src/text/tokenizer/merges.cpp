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

}  // namespace

Merges::Merges(const StringList& parts, const Vocabulary& vocabulary)
    : slots_(parts.size() + 1), is_part_(vocabulary.id_limit()) {
  for (size_t index = 0; index < parts.size(); index += 2) {
    const auto token_of = [&](std::string_view spelling) {
      const TokenId token = vocabulary.find(spelling);
      if (token == kNoToken || spelling.empty()) {
        throw StartupError("the merge of \"{}\" and \"{}\" needs \"{}\", which is not a token",
                           parts[index], parts[index + 1], spelling);
      }
      return token;
    };
    const TokenId left = token_of(parts[index]);
    const TokenId right = token_of(parts[index + 1]);
    const Merge merge = {static_cast<uint32_t>(index / 2), token_of(parts.joined(index, 2))};
    slots_[slot_of(pack(left, right))] = {pack(left, right), merge};  // of repeats, the last counts
    is_part_[left] = true;
    is_part_[right] = true;
  }
}

size_t Merges::slot_of(uint64_t pair) const {
  size_t index = (mix_bits(pair) >> 32) * slots_.size() >> 32;
  while (slots_[index].pair != pair && slots_[index].merge.rank != kNoRank) {
    index = index + 1 < slots_.size() ? index + 1 : 0;
  }
  return index;
}

Merges::Merge Merges::find(TokenId left, TokenId right) const {
  return slots_[slot_of(pack(left, right))].merge;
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

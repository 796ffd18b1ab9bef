// Remembers the tokens of recent words, since most words of a text have been seen before.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "text/tokenizer/vocabulary.h"

namespace sapwood::tokenization {

// A word has one slot, which it takes from whatever was there, so no text can slow a lookup down.
// Records fill one array, and all are forgotten when it is full.
class WordCache {
 public:
  static constexpr size_t kMaxWordBytes = 255;

  // Appends the tokens of `word`. If they are not known, `encode_word()` appends them.
  void encode(std::string_view word, std::vector<TokenId>& tokens, const auto& encode_word) {
    if (word.size() > kMaxWordBytes) {
      encode_word();
      return;
    }
    const uint64_t hash = hash_bytes(word);
    Slot& slot = slots_[hash % kSlots];
    const auto tag = static_cast<uint16_t>(hash >> 48);
    if (slot.tag == tag && slot.word_bytes == word.size()) {
      const TokenId* record = records_.data() + slot.offset;
      if (std::memcmp(record + slot.token_count, word.data(), word.size()) == 0) {
        for (const TokenId token : std::span(record, slot.token_count)) {
          tokens.push_back(token);
        }
        return;
      }
    }
    const size_t start = tokens.size();
    encode_word();
    remember(slot, tag, word, std::span(tokens).subspan(start));
  }

  void prefetch(std::string_view word) const {
    __builtin_prefetch(&slots_[hash_bytes(word) % kSlots]);
  }

  void clear() {
    std::fill(slots_.begin(), slots_.end(), Slot{});
    records_.clear();
  }

 private:
  static constexpr size_t kSlots = 1 << 17;
  static constexpr size_t kMaxRecordsBytes = 4 << 20;

  struct Slot {
    uint32_t offset = 0;  // of its record: the tokens, then the word
    uint16_t tag = 0;
    uint8_t word_bytes = 0;   // 0 if the slot is free, as no word is empty
    uint8_t token_count = 0;  // a word has no more tokens than bytes
  };

  void remember(Slot& slot, uint16_t tag, std::string_view word, std::span<const TokenId> tokens) {
    if (records_.size() * sizeof(TokenId) > kMaxRecordsBytes) {
      clear();
    }
    slot = {static_cast<uint32_t>(records_.size()), tag, static_cast<uint8_t>(word.size()),
            static_cast<uint8_t>(tokens.size())};
    records_.resize(records_.size() + tokens.size() + ceil_div(word.size(), sizeof(TokenId)));
    TokenId* const rest = std::copy(tokens.begin(), tokens.end(), records_.data() + slot.offset);
    std::memcpy(rest, word.data(), word.size());
  }

  std::vector<Slot> slots_ = std::vector<Slot>(kSlots);
  std::vector<TokenId> records_;
};

}  // namespace sapwood::tokenization

#include "text/tokenizer/vocabulary.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace sapwood::tokenization {

Vocabulary::Vocabulary(const StringList& spellings, const std::vector<TokenId>& ids)
    : slots_(std::bit_ceil(ids.size() * 3 / 2 + 1)), count_(static_cast<int>(ids.size())) {
  std::vector<int> places(ids.empty() ? 0 : *std::max_element(ids.begin(), ids.end()) + 1, -1);
  for (int place = 0; place < count_; ++place) {
    if (places[ids[place]] >= 0) {
      throw StartupError("the vocabulary uses id {} twice", ids[place]);
    }
    places[ids[place]] = place;
  }
  for (const int place : places) {
    spellings_.push_back(place < 0 ? std::string_view() : spellings[place]);
  }
  for (size_t place = 0; place < ids.size(); ++place) {
    prefetch(spellings[std::min(place + kLookAhead, ids.size() - 1)]);
    const TokenId token = ids[place];
    const uint64_t hash = hash_bytes(spellings_[token]);
    Slot& slot = slots_[slot_of(spellings_[token], hash)];
    if (slot.token != kNoToken) {
      throw StartupError("the vocabulary lists \"{}\" twice", spellings_[token]);
    }
    slot = {.tag = static_cast<uint32_t>(hash >> 32), .token = token};
  }
}

size_t Vocabulary::slot_of(std::string_view spelling, uint64_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.token == kNoToken || (slot.tag == hash >> 32 && spellings_[slot.token] == spelling)) {
      return index;
    }
  }
}

}  // namespace sapwood::tokenization

// Tokens on their way to the experts of other ranks, and the answers on their way back. A parcel is
// one token: its row, which may be quantized, then its experts and their weights.
#pragma once

#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "format/element.h"
#include "format/mesh.h"
#include "ops/moe.h"

namespace sapwood {

// Offsets are in bytes, and the row's codes come first.
struct ParcelFormat {
  static constexpr int kFp8Block = 128;
  static constexpr int kFp4Block = 16;
  static constexpr float kLargestE2M1 = 6;

  int width = 0;
  int slots = 0;
  // kF32 or kBF16: the values themselves.
  // kE4M3: a float32 scale for each 128 codes.
  // kE2M1: as NVFP4, a float32 factor for the row and then an E4M3 scale for each 16 codes.
  Element code = Element::kF32;

  constexpr int scales_offset() const {
    const int bits = code == Element::kF32    ? 32
                     : code == Element::kBF16 ? 16
                     : code == Element::kE4M3 ? 8
                                              : 4;
    return round_up(width, kFp4Block) * bits / 8;
  }
  constexpr int experts_offset() const {
    return scales_offset() + (code == Element::kE4M3   ? 4 * ceil_div(width, kFp8Block)
                              : code == Element::kE2M1 ? 4 + 4 * ceil_div(width, 4 * kFp4Block)
                                                       : 0);
  }
  constexpr int weights_offset() const { return experts_offset() + 4 * slots; }
  // The first place of a room says how many of its places are taken.
  constexpr int count_offset() const { return weights_offset() + 4 * slots; }
  constexpr int bytes() const { return round_up(count_offset() + 4, 16); }
};

// Ranks form equal groups, and each group holds a run of the experts. All ranks of a group get the
// same parcels.
struct ParcelSpec {
  ParcelFormat format;
  int experts = 0;
  int groups = 1;
  int group_ranks = 1;

  constexpr int ranks() const { return groups * group_ranks; }
  constexpr Portion experts_of(int group) const { return Peer{group, groups}.portion(experts); }
};

struct RoutedTokens {
  Tensor rows;  // normed, and of the activation type
  Routing routing;
  // If set, tokens of the spare slot are padding, which leaves with kNoExpert or not at all.
  const int32_t* token_slots = nullptr;
  int32_t spare_slot = 0;

  constexpr int32_t expert_at(int token, int slot, int slots) const {
    const bool is_padding = token_slots != nullptr && token_slots[token] == spare_slot;
    return is_padding ? int32_t{kNoExpert} : routing.experts[int64_t{token} * slots + slot];
  }
};

// Where one rank's tokens go. Its outbox has a message for each group, and the answers that it gets
// back have one for each rank. In both, messages lie end to end and keep the order of the tokens.
struct Addresses {
  static constexpr int32_t kStays = -1;

  int32_t* places = nullptr;  // [tokens, groups] in the message; null: all go to the one group
  int32_t* counts = nullptr;  // [ranks] of the places that are taken
  int room = 0;               // the rows of every message; 0: as many as its count
};

class ParcelOps : public Op {
 public:
  // Fills the addresses. A token goes to a group once, however many of its experts are there. Each
  // room of the outbox, if it has rooms, also gets its count. There may be no tokens.
  virtual void address(const RoutedTokens& tokens, const Addresses& addresses,
                       Tensor outbox) const = 0;
  // A box has a row of bytes for each parcel.
  virtual void pack(const RoutedTokens& tokens, const Addresses& addresses,
                    Tensor outbox) const = 0;
  // If `room` is not 0, the inbox is a room from each rank, whose counts go to `counts`. A place
  // that is not taken gets kNoExpert in every slot, and nothing else.
  virtual void unpack(Tensor inbox, int room, int32_t* counts,
                      const RoutedTokens& tokens) const = 0;

  // `output` is float32, and `answers` that or of the activation type. Each token's are added to
  // its output in the order of the ranks.
  virtual void clear(Tensor output) const = 0;
  virtual void combine(Tensor answers, const Addresses& addresses, Tensor output) const = 0;

  // Waits for the queue, and so cannot be captured. It reads at most two counts for each rank.
  virtual void read_counts(const int32_t* counts, std::span<int> values) const = 0;
};

}  // namespace sapwood

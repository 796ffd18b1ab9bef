#include "backend/ref/parcels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "format/e4m3.h"

namespace sapwood::ref {
namespace {

constexpr size_t kFp8Block = ParcelFormat::kFp8Block;
constexpr size_t kFp4Block = ParcelFormat::kFp4Block;

template <class T>
T* field(uint8_t* parcel, int offset) {
  return reinterpret_cast<T*>(parcel + offset);
}

std::span<float> values_of(Tensor rows, int row) {
  return {rows.row<float>(row), static_cast<size_t>(rows.columns)};
}

std::span<float> block_at(std::span<float> row, size_t first, size_t size) {
  return row.subspan(first, std::min(size, row.size() - first));
}

float largest_size(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::fabs(value));
  }
  return largest;
}

float in_units_of(float scale, float value) {
  return scale > 0 ? value / scale : 0;
}

void write_fp8(std::span<float> row, uint8_t* codes, float* scales) {
  for (size_t first = 0; first < row.size(); first += kFp8Block) {
    const std::span block = block_at(row, first, kFp8Block);
    const float scale = scales[first / kFp8Block] = largest_size(block) / kLargestE4M3;
    std::ranges::transform(block, codes + first,
                           [=](float value) { return float_to_e4m3(in_units_of(scale, value)); });
  }
}

void read_fp8(const uint8_t* codes, const float* scales, std::span<float> row) {
  for (size_t column = 0; column < row.size(); ++column) {
    row[column] = e4m3_to_float(codes[column]) * scales[column / kFp8Block];
  }
}

void write_fp4(std::span<float> row, uint8_t* codes, float* factor) {
  *factor = largest_size(row) / (ParcelFormat::kLargestE2M1 * kLargestE4M3);
  auto* scale_code = reinterpret_cast<uint8_t*>(factor + 1);
  for (size_t first = 0; first < row.size(); first += kFp4Block, ++scale_code) {
    const std::span block = block_at(row, first, kFp4Block);
    *scale_code =
        float_to_e4m3(in_units_of(*factor, largest_size(block) / ParcelFormat::kLargestE2M1));
    const float scale = e4m3_to_float(*scale_code) * *factor;
    std::array<float, kFp4Block> scaled{};
    std::ranges::transform(block, scaled.begin(),
                           [=](float value) { return in_units_of(scale, value); });
    std::array<uint8_t, kFp4Block> nibbles{};
    encode_elements(scaled, Element::kE2M1, nibbles.data());
    for (size_t index = 0; index < kFp4Block; index += 2) {
      *codes++ = static_cast<uint8_t>(nibbles[index] | nibbles[index + 1] << 4);
    }
  }
}

void read_fp4(const uint8_t* codes, const float* factor, std::span<float> row) {
  const std::array<float, 16>& values = code_table(Element::kE2M1);
  const auto* scale_codes = reinterpret_cast<const uint8_t*>(factor + 1);
  for (size_t column = 0; column < row.size(); ++column) {
    const float scale = e4m3_to_float(scale_codes[column / kFp4Block]) * *factor;
    row[column] = values[codes[column / 2] >> (column % 2 * 4) & 15] * scale;
  }
}

class HostParcelOps final : public ParcelOps {
 public:
  HostParcelOps(const ParcelSpec& spec, RowLoop for_each_row)
      : spec_(spec), format_(spec.format), for_each_row_(std::move(for_each_row)) {}

  std::string kernels() const override { return "scalar"; }

  void address(const RoutedTokens& tokens, const Addresses& addresses,
               Tensor outbox) const override {
    for (int group = 0; group < spec_.groups; ++group) {
      const Portion held = spec_.experts_of(group);
      int count = 0;
      for (int token = 0; token < tokens.rows.rows; ++token) {
        bool goes = false;
        for (int slot = 0; slot < format_.slots; ++slot) {
          const int expert = tokens.expert_at(token, slot, format_.slots);
          goes |= expert >= held.first && expert < held.end();
        }
        addresses.places[token * spec_.groups + group] = goes ? count++ : Addresses::kStays;
      }
      std::fill_n(addresses.counts + group * spec_.group_ranks, spec_.group_ranks, count);
      if (addresses.room > 0) {
        count_of(outbox, group * addresses.room) = count;
      }
    }
  }

  void pack(const RoutedTokens& tokens, const Addresses& addresses, Tensor outbox) const override {
    for_each_row_(tokens.rows.rows, [&](int token) {
      const uint8_t* packed = nullptr;
      for_each_message(addresses, token, [&](Portion message, int place) {
        auto* parcel = outbox.row<uint8_t>(message.first + place);
        if (packed != nullptr) {
          std::memcpy(parcel, packed, format_.count_offset());
        } else {
          write(tokens, token, parcel);
          packed = parcel;
        }
      });
    });
  }

  void unpack(Tensor inbox, int room, int32_t* counts, const RoutedTokens& tokens) const override {
    for (int first = 0; room > 0 && first < inbox.rows; first += room) {
      counts[first / room] = count_of(inbox, first);
    }
    for_each_row_(inbox.rows, [&](int place) {
      if (room == 0 || place % room < counts[place / room]) {
        read(inbox.row<uint8_t>(place), tokens, place);
      } else {
        std::fill_n(tokens.routing.from(place, format_.slots).experts, format_.slots, kNoExpert);
      }
    });
  }

  void clear(Tensor output) const override {
    for_each_row_(output.rows, [&](int row) { std::ranges::fill(values_of(output, row), 0); });
  }

  void combine(Tensor answers, const Addresses& addresses, Tensor output) const override {
    for_each_row_(output.rows, [&](int token) {
      const std::span sums = values_of(output, token);
      for_each_message(addresses, token, [&](Portion message, int place) {
        for (int member = 0; member < spec_.group_ranks; ++member) {
          const int row = message.first * spec_.group_ranks + member * message.count + place;
          std::ranges::transform(sums, values_of(answers, row), sums.begin(), std::plus());
        }
      });
    });
  }

  void read_counts(const int32_t* counts, std::span<int> values) const override {
    std::copy_n(counts, values.size(), values.begin());
  }

 private:
  int32_t& count_of(Tensor box, int row) const {
    return *field<int32_t>(box.row<uint8_t>(row), format_.count_offset());
  }

  // Calls `visit(rows of the outbox, place)` for each message that has the token.
  template <class Visit>
  void for_each_message(const Addresses& addresses, int token, const Visit& visit) const {
    Portion message;
    for (int group = 0; group < spec_.groups; ++group) {
      message = {message.end(),
                 addresses.room > 0 ? addresses.room : addresses.counts[group * spec_.group_ranks]};
      const int place =
          addresses.places != nullptr ? addresses.places[token * spec_.groups + group] : token;
      if (place != Addresses::kStays) {
        visit(message, place);
      }
    }
  }

  void write(const RoutedTokens& tokens, int token, uint8_t* parcel) const {
    const std::span row = values_of(tokens.rows, token);
    auto* scales = field<float>(parcel, format_.scales_offset());
    if (format_.code == Element::kE4M3) {
      write_fp8(row, parcel, scales);
    } else if (format_.code == Element::kE2M1) {
      write_fp4(row, parcel, scales);
    } else {
      encode_elements(row, format_.code, parcel);
    }
    const Routing routing = tokens.routing.from(token, format_.slots);
    for (int slot = 0; slot < format_.slots; ++slot) {
      field<int32_t>(parcel, format_.experts_offset())[slot] =
          tokens.expert_at(token, slot, format_.slots);
    }
    std::copy_n(routing.weights, format_.slots, field<float>(parcel, format_.weights_offset()));
  }

  void read(uint8_t* parcel, const RoutedTokens& tokens, int token) const {
    const std::span row = values_of(tokens.rows, token);
    const auto* scales = field<float>(parcel, format_.scales_offset());
    if (format_.code == Element::kE4M3) {
      read_fp8(parcel, scales, row);
    } else if (format_.code == Element::kE2M1) {
      read_fp4(parcel, scales, row);
    } else {
      decode_elements(format_.code, parcel, row);
    }
    const Routing routing = tokens.routing.from(token, format_.slots);
    std::copy_n(field<int32_t>(parcel, format_.experts_offset()), format_.slots, routing.experts);
    std::copy_n(field<float>(parcel, format_.weights_offset()), format_.slots, routing.weights);
  }

  ParcelSpec spec_;
  ParcelFormat format_;
  RowLoop for_each_row_;
};

}  // namespace

void for_each_row_in_turn(int rows, const std::function<void(int row)>& body) {
  for (int row = 0; row < rows; ++row) {
    body(row);
  }
}

std::unique_ptr<ParcelOps> make_parcel_ops(const ParcelSpec& spec, RowLoop for_each_row) {
  return std::make_unique<HostParcelOps>(spec, std::move(for_each_row));
}

}  // namespace sapwood::ref

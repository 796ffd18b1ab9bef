// What images need besides products and an encoder's ops. Each task is written once for the host
// and the GPU, as a function of one row and column that is independent of all others.
//
// A `Machine` has `load(tensor, row, column)` and `store(tensor, row, column, value)` for float32
// and the activation type, and `turn(angle, cosine, sine)`.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <variant>

#include "format/tensor.h"
#include "ops/op.h"

namespace sapwood {

// A position in time, down and across. For text, all three are equal.
using Coordinates = std::array<int32_t, 3>;

// A square of pixels, and the grid of such squares that its picture is.
struct Patch {
  int32_t first_byte = 0;  // of its top left pixel
  int32_t line_bytes = 0;
  int32_t rows = 0;
  int32_t columns = 0;
};

struct PatchFormat {
  static constexpr int kChannels = 3;

  int side = 0;    // in pixels
  int frames = 1;  // a model that also reads video sees a picture as this many equal frames
  // value = byte * scale + offset
  std::array<float, kChannels> scales{};
  std::array<float, kChannels> offsets{};

  constexpr int values() const { return kChannels * frames * side * side; }
};

// Row i becomes patch i as [channel, frame, y, x], and then zeros.
struct CutPatches {
  PatchFormat format;
  const uint8_t* pixels = nullptr;  // RGB
  const Patch* patches = nullptr;
  Tensor output;

  constexpr int rows() const { return output.rows; }
  constexpr int columns() const { return output.columns; }

  constexpr void operator()(const auto& machine, int row, int column) const {
    float value = 0;
    if (column < format.values()) {
      const int side = format.side;
      const int channel = column / (format.frames * side * side);
      const int byte = patches[row].first_byte + column / side % side * patches[row].line_bytes +
                       column % side * PatchFormat::kChannels + channel;
      value = static_cast<float>(pixels[byte]) * format.scales[channel] + format.offsets[channel];
    }
    machine.store(output, row, column, value);
  }
};

// Stretches a learned square of embeddings over each patch's grid, corner to corner and
// bilinearly, and adds each patch's share to its row.
struct AddGridEmbeddings {
  Tensor table;  // [side * side, width]
  int side = 0;
  const Patch* patches = nullptr;
  const Coordinates* coordinates = nullptr;
  Tensor sum;

  constexpr int rows() const { return sum.rows; }
  constexpr int columns() const { return sum.columns; }

  constexpr void operator()(const auto& machine, int row, int column) const {
    const Taps down = taps(coordinates[row][1], patches[row].rows);
    const Taps across = taps(coordinates[row][2], patches[row].columns);
    const auto line = [&](int index) {
      return across.blend(machine.load(table, index * side + across.first, column),
                          machine.load(table, index * side + across.second, column));
    };
    const float embedding = down.blend(line(down.first), line(down.second));
    machine.store(sum, row, column, machine.load(sum, row, column) + embedding);
  }

  struct Taps {
    int first = 0;
    int second = 0;
    float share = 0;  // of the second

    constexpr float blend(float low, float high) const { return low * (1 - share) + high * share; }
  };

  constexpr Taps taps(int index, int count) const {
    const int steps = std::max(count - 1, 1);
    const int first = index * (side - 1) / steps;
    return {first, std::min(first + 1, side - 1),
            static_cast<float>(index * (side - 1) % steps) / static_cast<float>(steps)};
  }
};

// Which coordinate turns each rotary pair. The axes take a run of pairs each, or take turns until
// the two of space have their share, and leave the rest to time.
struct RotaryAxes {
  std::array<int, 3> pairs{};
  bool interleaved = false;

  constexpr int of(int pair) const {
    if (interleaved) {
      return pair / 3 < pairs[pair % 3] ? pair % 3 : 0;
    }
    return pair < pairs[0] ? 0 : pair < pairs[0] + pairs[1] ? 1 : 2;
  }
};

// Writes angles as RotaryOp does, for positions with three axes. A token without coordinates is
// text, at its position in the cache plus its slot's shift.
struct TurnAxes {
  static constexpr int32_t kNoCoordinate = -1;

  RotaryAxes axes;
  const float* frequencies = nullptr;
  float magnitude = 1;
  const Coordinates* coordinates = nullptr;  // [tokens], or null
  const int32_t* positions = nullptr;        // [tokens]
  const int32_t* token_slots = nullptr;      // [tokens]
  const int32_t* slot_shifts = nullptr;      // [slots]
  Tensor angles;

  constexpr int rows() const { return angles.rows; }
  constexpr int columns() const { return angles.columns / 2; }

  constexpr void operator()(const auto& machine, int token, int pair) const {
    int position = coordinates != nullptr ? coordinates[token][axes.of(pair)] : kNoCoordinate;
    if (position == kNoCoordinate) {
      position = positions[token] + slot_shifts[token_slots[token]];
    }
    float cosine = 0;
    float sine = 0;
    machine.turn(static_cast<float>(position) * frequencies[pair], cosine, sine);
    machine.store(angles, token, pair, cosine * magnitude);
    machine.store(angles, token, columns() + pair, sine * magnitude);
  }
};

// Copies or adds `count` rows. Where a list of rows is null, they are the first ones, in order.
struct MoveRows {
  int count = 0;
  Tensor source;
  const int32_t* source_rows = nullptr;
  Tensor target;
  const int32_t* target_rows = nullptr;  // none twice
  bool accumulate = false;

  constexpr int rows() const { return count; }
  constexpr int columns() const { return source.columns; }

  constexpr void operator()(const auto& machine, int row, int column) const {
    const int from = source_rows != nullptr ? source_rows[row] : row;
    const int to = target_rows != nullptr ? target_rows[row] : row;
    const float kept = accumulate ? machine.load(target, to, column) : 0;
    machine.store(target, to, column, kept + machine.load(source, from, column));
  }
};

using VisionTask = std::variant<CutPatches, AddGridEmbeddings, TurnAxes, MoveRows>;

class VisionOp : public Op {
 public:
  virtual void run(const VisionTask& task) const = 0;
};

}  // namespace sapwood

// From the bits of a tile in shared memory to the bfloat16 `a` operands of `multiply_add`.
//
// A line of a tile is cut into vectors of 16 bytes, and word t of a vector has all that lanes
// 4g + t need of its columns: 2t and 2t + 1 of every eight. Those two are a duo, and become one
// register. Each kind of code says where it wants the bits of a word's duos.
//
// Nibbles lie as [vector][line]. Bytes lie as the lines of a swizzled panel, which Hopper's matrix
// instruction can also read directly.
#pragma once

#include "backend/cuda/kernels/load_matrices.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/tiles.h"

namespace sapwood::cuda {

// Half a tile: four slices of 16 lines by 16 columns.
using HalfTile = uint4[4];

__device__ inline int line_of(int row) {
  return row % kBandRows / 2 + row % 2 * 8;
}

__device__ inline int nibble_vector_offset(int line, int vector) {
  return 16 * (kBandRows * vector + line);
}

__device__ inline int byte_vector_offset(int line, int vector) {
  return kStepColumns * line + 16 * (vector ^ line % 8);
}

// Each lane names a vector. Of those of lanes 8m to 8m + 7, lane 4g + t gets word t of vector g.
__device__ inline uint4 load_fragments(uint32_t address) {
  return load_matrices<false>(address);
}

template <class T>
__device__ inline T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Two bfloat16 values in a register.
namespace duo {

__device__ inline __nv_bfloat162 of(uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ inline uint32_t bits_of(__nv_bfloat162 values) {
  return *reinterpret_cast<const uint32_t*>(&values);
}

__device__ inline uint32_t times_power_of_two(uint32_t bits, int exponent) {
  return bits_of(__hmul2(of(bits), of((127 + exponent) * 0x00800080)));
}

// (bits & mask) | rest, which the compiler would spend two instructions on.
__device__ inline uint32_t graft(uint32_t bits, uint32_t mask, uint32_t rest) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
  return result;
}

}  // namespace duo

// For each kind of code, `place` gives the bits of member 0 or 1 of a duo in its word, and `decode`
// takes a whole duo out again.

// Stored plus 8. In the mantissa of 128, a nibble counts whole numbers.
struct Int4Codes {
  static constexpr int kDuos = 4;

  __device__ static uint32_t place(uint32_t code, int index, int member) {
    return code << (4 * index + 16 * member);
  }
  __device__ static uint32_t decode(const TileFormat&, uint32_t word, int index) {
    const uint32_t raised = duo::graft(word >> 4 * index, 0x000f000f, 0x43004300);
    return duo::bits_of(__hsub2(duo::of(raised), duo::of(0x43084308)));
  }
};

// A byte permutation looks up four nibbles at once in half of the table's low or high bytes.
struct Table4Codes {
  static constexpr int kDuos = 4;

  __device__ static uint32_t place(uint32_t code, int index, int member) {
    return code << (8 * index + 4 * member);
  }
  __device__ static uint32_t decode(const TileFormat& format, uint32_t word, int index) {
    const uint32_t within = (word & 0x77777777) >> index / 2 * 16;
    const uint32_t halves = duo::graft(word >> 1, 0x44444444, 0x32103210) >> index / 2 * 16;
    const auto look_up = [&](const uint32_t(&bytes)[4]) {
      return permute(permute(bytes[0], bytes[1], within), permute(bytes[2], bytes[3], within),
                     halves);
    };
    return permute(look_up(format.table[0]), look_up(format.table[1]),
                   index % 2 == 0 ? 0x5140 : 0x7362);
  }

 private:
  __device__ static uint32_t permute(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(choices));
    return bytes;
  }
};

// At bits 15 and 8 to 6, a code is its value times 2^-126, which its scale makes up for. Three
// duos are one shift away from there, and the last takes the bits that remain.
struct E2M1Codes {
  static constexpr int kDuos = 4;

  __device__ static uint32_t place(uint32_t code, int index, int member) {
    const uint32_t bits = index < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * index
                                    : (code & 8) << 11 | (code & 6) << 9 | (code & 1) << 13;
    return bits << 16 * member;
  }
  __device__ static uint32_t decode(const TileFormat&, uint32_t word, int index) {
    if (index < 3) {
      return word << 3 * index & 0x81c081c0;
    }
    return duo::graft(word << 1, 0x80008000,
                      duo::graft(word >> 3, 0x01800180, word >> 7 & 0x00400040));
  }
};

struct ByteCodes {
  static constexpr int kDuos = 2;

  __device__ static uint32_t place(uint32_t code, int index, int member) {
    return (code & 0xff) << (8 * index + 16 * member);
  }
};

// (128 + the low seven bits) - (128 + the sign bit)
struct Int8Codes : ByteCodes {
  __device__ static uint32_t decode(const TileFormat&, uint32_t word, int index) {
    const uint32_t bytes = word >> 8 * index;
    return duo::bits_of(__hsub2(duo::of(duo::graft(bytes, 0x007f007f, 0x43004300)),
                                duo::of(duo::graft(bytes, 0x00800080, 0x43004300))));
  }
};

struct E4M3Codes : ByteCodes {
  __device__ static uint32_t decode(const TileFormat&, uint32_t word, int index) {
    const uint32_t sizes = (index == 0 ? word << 4 : word >> 4) & 0x07f007f0;
    return duo::times_power_of_two(duo::graft(index == 0 ? word << 8 : word, 0x80008000, sizes),
                                   120);
  }
};

// For each kind of scale, `apply` scales slice 0 to 7 of a tile. A slice's x and z belong to an
// even row, and its y and w to the next.

struct NoScales {
  __device__ static void apply(const TileFormat&, uint32_t, int, uint4&) {}
};

// [group][row] pairs. Blocks have only rows 0 and 1.
__device__ inline int pair_offset(const TileFormat& format, int row, int group) {
  return 4 *
         (kBandRows * group + (row & (format.scales == TileScales::kBlocks ? 1 : kBandRows - 1)));
}

template <bool kOneGroup>
struct PairScales {
  __device__ static void apply(const TileFormat& format, uint32_t scales, int slice,
                               uint4& values) {
    const int group = kOneGroup ? 0 : slice >> format.group_shift;
    const auto pairs =
        load_shared<uint2>(scales + pair_offset(format, lane_index() / 4 * 2, group));
    const auto scaled = [](uint32_t codes, uint32_t pair) {
      return duo::bits_of(
          __hfma2(duo::of(codes), __low2bfloat162(duo::of(pair)), __high2bfloat162(duo::of(pair))));
    };
    values = {scaled(values.x, pairs.x), scaled(values.y, pairs.y), scaled(values.z, pairs.x),
              scaled(values.w, pairs.y)};
  }
};

// [slice][t]: the scales of two duos, then their offsets.
struct ColumnScales {
  __device__ static int scale_offset(int column) {
    return 64 * (column / 16) + 16 * (column % 8 / 2) + 4 * (column / 8 % 2) + 2 * (column % 2);
  }
  __device__ static void apply(const TileFormat&, uint32_t scales, int slice, uint4& values) {
    const auto duos = load_shared<uint4>(scales + 64 * slice + 16 * (lane_index() % 4));
    const auto scaled = [](uint32_t codes, uint32_t scale, uint32_t offset) {
      return duo::bits_of(__hfma2(duo::of(codes), duo::of(scale), duo::of(offset)));
    };
    values = {scaled(values.x, duos.x, duos.z), scaled(values.y, duos.x, duos.z),
              scaled(values.z, duos.y, duos.w), scaled(values.w, duos.y, duos.w)};
  }
};

// [pair of rows][pair of groups] words, in which a group's scales for the two rows are a duo.
template <int kStepGroups>
struct ByteScales {
  __device__ static int scale_offset(int row, int group) {
    return 2 * kStepGroups * (row / 2) + 4 * (group / 2) + group % 2 + 2 * (row % 2);
  }

 protected:
  __device__ static uint32_t word_of(uint32_t scales, int group) {
    const auto words =
        load_shared<uint2>(scales + scale_offset(lane_index() / 4 * 2, group / 4 * 4));
    return group % 4 < 2 ? words.x : words.y;
  }
  __device__ static void multiply(uint4& values, uint32_t scales) {
    const __nv_bfloat162 even = __low2bfloat162(duo::of(scales));
    const __nv_bfloat162 odd = __high2bfloat162(duo::of(scales));
    const auto scaled = [](uint32_t codes, __nv_bfloat162 scale) {
      return duo::bits_of(__hmul2(duo::of(codes), scale));
    };
    values = {scaled(values.x, even), scaled(values.y, odd), scaled(values.z, even),
              scaled(values.w, odd)};
  }
};

// A row's largest scale is stored as 2^126.
struct E8M0Scales : ByteScales<4> {
  static constexpr int kLargestByte = 253;

  __device__ static void apply(const TileFormat&, uint32_t scales, int slice, uint4& values) {
    const uint32_t word = word_of(scales, slice / 2);
    multiply(values, (slice / 2 % 2 == 0 ? word << 7 : word >> 1) & 0x7f807f80);
  }
};

// Times 2^126 a scale could overflow, so the row's scale makes up for the last 2^8.
struct E4M3Scales : ByteScales<8> {
  static constexpr float kRowFactor = 0x1p8F;

  __device__ static void apply(const TileFormat& format, uint32_t scales, int slice,
                               uint4& values) {
    const uint32_t scale = E4M3Codes::decode(format, word_of(scales, slice), slice % 2);
    multiply(values, duo::times_power_of_two(scale, 118));
  }
};

template <class Codes, class Scales>
struct Codec {
  using Unscaled = Codec<Codes, NoScales>;
  static constexpr int kCodeBytes = 4096 / Codes::kDuos;

  // `codes` and `scales` are the tile's addresses in shared memory.
  __device__ static void decode(const TileFormat& format, uint32_t codes, uint32_t scales, int half,
                                HalfTile& slices) {
    constexpr int kWordSlices = Codes::kDuos / 2;
    const int line = lane_index() % kBandRows;
#pragma unroll
    for (int first = 0; first < 4; first += 2 * kWordSlices) {
      const int vector = (4 * half + first) / kWordSlices + lane_index() / kBandRows;
      const uint4 words =
          load_fragments(codes + (kWordSlices == 2 ? nibble_vector_offset(line, vector)
                                                   : byte_vector_offset(line, vector)));
#pragma unroll
      for (int slice = 0; slice < 2 * kWordSlices; ++slice) {
        const uint32_t even = slice < kWordSlices ? words.x : words.z;
        const uint32_t odd = slice < kWordSlices ? words.y : words.w;
        const int index = slice % kWordSlices * 2;
        uint4& values = slices[first + slice];
        values = {Codes::decode(format, even, index), Codes::decode(format, odd, index),
                  Codes::decode(format, even, index + 1), Codes::decode(format, odd, index + 1)};
        Scales::apply(format, scales, 4 * half + first + slice, values);
      }
    }
  }
};

// Calls `use(Codec<...>{})` with the codec of the format, which has no scales for columns.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ __forceinline__ void with_codec(const TileFormat& format, Use use) {
  using Pairs = PairScales<false>;
  const bool scaled = format.scales != TileScales::kNone;
  switch (format.codes) {
    case TileCodes::kInt4:
      return format.step_groups() == 1 ? use(Codec<Int4Codes, PairScales<true>>{})
                                       : use(Codec<Int4Codes, Pairs>{});
    case TileCodes::kTable4:
      return use(Codec<Table4Codes, Pairs>{});
    case TileCodes::kE2M1:
      return format.scales == TileScales::kE8M0 ? use(Codec<E2M1Codes, E8M0Scales>{})
                                                : use(Codec<E2M1Codes, E4M3Scales>{});
    case TileCodes::kInt8:
      return scaled ? use(Codec<Int8Codes, Pairs>{}) : use(Codec<Int8Codes, NoScales>{});
    case TileCodes::kE4M3:
      return scaled ? use(Codec<E4M3Codes, Pairs>{}) : use(Codec<E4M3Codes, NoScales>{});
  }
}

// The same for any format.
template <class Use>
__device__ __forceinline__ void with_any_codec(const TileFormat& format, Use use) {
  if (format.scales != TileScales::kColumns) {
    with_codec(format, use);
  } else if (format.has_nibbles()) {
    format.codes == TileCodes::kInt4 ? use(Codec<Int4Codes, ColumnScales>{})
                                     : use(Codec<Table4Codes, ColumnScales>{});
  } else {
    format.codes == TileCodes::kInt8 ? use(Codec<Int8Codes, ColumnScales>{})
                                     : use(Codec<E4M3Codes, ColumnScales>{});
  }
}

}  // namespace sapwood::cuda

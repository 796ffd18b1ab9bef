// Addressing has a block for each group of ranks, which numbers the tokens that go there. The other
// kernels have one for each token, with eight values to a thread, and are bound by memory
// bandwidth. A row is read and quantized once, however many ranks get it.
//
// None releases its successor before it has waited, since a Comm reads and writes their rows.
#include <cuda_fp8.h>

#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/parcels.h"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/running_sum.cuh"
#include "format/e4m3.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kAddressThreads = kWarpSize * kWarpSize;
constexpr int kThreadColumns = 8;
constexpr int kFp8Block = ParcelFormat::kFp8Block;
constexpr int kFp4Block = ParcelFormat::kFp4Block;
static_assert(RouteSpec::kMaxSlots <= kThreads);

template <class T>
__device__ T* field(uint8_t* parcel, int offset) {
  return reinterpret_cast<T*>(parcel + offset);
}

__device__ int count_lanes_below(uint32_t lanes) {
  return __popc(lanes & ((1U << lane_index()) - 1));
}

__global__ void __launch_bounds__(kAddressThreads)
    address_kernel(ParcelSpec spec, RoutedTokens tokens, Addresses addresses, Tensor outbox) {
  __shared__ int warp_counts[kWarpSize];
  const int group = blockIdx.x;
  const int slots = spec.format.slots;
  const Portion held = spec.experts_of(group);
  take_turn();
  int count = 0;
  for (int first = 0; first < tokens.rows.rows; first += kAddressThreads) {
    const int token = first + threadIdx.x;
    bool goes = false;
    for (int slot = 0; token < tokens.rows.rows && slot < slots; ++slot) {
      const int expert = tokens.expert_at(token, slot, slots);
      goes |= expert >= held.first && expert < held.end();
    }
    const uint32_t lanes = __ballot_sync(kAllLanes, goes);
    warp_counts[warp_index()] = __popc(lanes);
    __syncthreads();
    const int of_warp = warp_counts[lane_index()];
    const int ahead = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? of_warp : 0);
    if (token < tokens.rows.rows) {
      addresses.places[token * spec.groups + group] =
          goes ? count + ahead + count_lanes_below(lanes) : Addresses::kStays;
    }
    count += __reduce_add_sync(kAllLanes, of_warp);
    __syncthreads();
  }
  for (int member = threadIdx.x; member < spec.group_ranks; member += kAddressThreads) {
    addresses.counts[group * spec.group_ranks + member] = count;
  }
  if (threadIdx.x == 0 && addresses.room > 0) {
    *field<int32_t>(row_of<uint8_t>(outbox, group * addresses.room), spec.format.count_offset()) =
        count;
  }
}

// The messages that have the block's token, in the order of the groups.
struct Itinerary {
  struct Stop {
    int first_row;  // of the message, in the outbox
    int rows;
    int place;
  };

  Stop stops[RouteSpec::kMaxSlots];
  int count;
};

// Every thread of the block must call it. A lane of the first warp looks at a group.
__device__ const Itinerary& find_itinerary(const ParcelSpec& spec, const Addresses& addresses) {
  __shared__ Itinerary itinerary;
  int count = 0;
  int earlier_rows = 0;
  for (int first = 0; warp_index() == 0 && first < spec.groups; first += kWarpSize) {
    int place = Addresses::kStays;
    int rows = 0;
    if (const int group = first + lane_index(); group < spec.groups) {
      place = addresses.places != nullptr ? addresses.places[blockIdx.x * spec.groups + group]
                                          : static_cast<int>(blockIdx.x);
      rows = addresses.room > 0 ? addresses.room : addresses.counts[group * spec.group_ranks];
    }
    const int end = earlier_rows + running_sum(rows);
    const uint32_t lanes = __ballot_sync(kAllLanes, place != Addresses::kStays);
    if (place != Addresses::kStays) {
      itinerary.stops[count + count_lanes_below(lanes)] = {end - rows, rows, place};
    }
    count += __popc(lanes);
    earlier_rows = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  if (threadIdx.x == 0) {
    itinerary.count = count;
  }
  __syncthreads();
  return itinerary;
}

// Writes to all parcels of the block's token.
struct Copies {
  template <class T>
  __device__ void write(int offset, T value) const {
    for (int index = 0; index < itinerary.count; ++index) {
      const Itinerary::Stop& stop = itinerary.stops[index];
      *field<T>(row_of<uint8_t>(outbox, stop.first_row + stop.place), offset) = value;
    }
  }

  const Itinerary& itinerary;
  const Tensor& outbox;
};

// A thread's values of the block's row; zeros beyond its end.
struct Values {
  __device__ Values(const Tensor& rows, int column) {
    if (column < rows.columns) {
      words = vector_at<uint4>(row_of<Bf16>(rows, blockIdx.x) + column);
    }
  }

  __device__ float2 pair(int index) const {
    return unpack_pair(index == 0   ? words.x
                       : index == 1 ? words.y
                       : index == 2 ? words.z
                                    : words.w);
  }
  __device__ float largest_size() const {
    float largest = 0;
#pragma unroll
    for (int index = 0; index < kThreadColumns / 2; ++index) {
      largest = fmaxf(largest, fmaxf(fabsf(pair(index).x), fabsf(pair(index).y)));
    }
    return largest;
  }

  uint4 words{};
};

__device__ float in_units_of(float scale, float value) {
  return scale > 0 ? __fdiv_rn(value, scale) : 0;
}

__device__ uint32_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ float2 from_e4m3(uint32_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), __NV_E4M3));
}

// Ties go to the even code.
__device__ uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  return (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) +
         (size >= 3.5F) + (size > 5) + (value < 0 ? 8 : 0);
}

// The table has twice each size, in a nibble.
__device__ float from_e2m1(uint32_t code) {
  return static_cast<float>(0xc8643210 >> (code & 7) * 4 & 15) * (code & 8 ? -0.5F : 0.5F);
}

__device__ void write_fp8(const ParcelFormat& format, const Values& values, int column,
                          const Copies& copies) {
  const float largest = warp_reduce<1, kFp8Block / kThreadColumns>(values.largest_size(), Max{});
  const float scale = __fdiv_rn(largest, kLargestE4M3);
  const auto codes = [&](int index) {
    const float2 pair = values.pair(index);
    return to_e4m3(in_units_of(scale, pair.x), in_units_of(scale, pair.y));
  };
  if (column < format.width) {
    copies.write(column, uint2{codes(0) | codes(1) << 16, codes(2) | codes(3) << 16});
    if (column % kFp8Block == 0) {
      copies.write(format.scales_offset() + 4 * (column / kFp8Block), scale);
    }
  }
}

__device__ float find_fp4_factor(const Tensor& rows) {
  float largest = 0;
  for (int column = kThreadColumns * threadIdx.x; column < rows.columns;
       column += kThreadColumns * kThreads) {
    largest = fmaxf(largest, Values(rows, column).largest_size());
  }
  return __fdiv_rn(block_reduce(largest, Max{}), ParcelFormat::kLargestE2M1 * kLargestE4M3);
}

__device__ void write_fp4(const ParcelFormat& format, const Values& values, int column,
                          float factor, const Copies& copies) {
  const float largest = warp_reduce<1, kFp4Block / kThreadColumns>(values.largest_size(), Max{});
  const uint32_t scale_code =
      to_e4m3(in_units_of(factor, __fdiv_rn(largest, ParcelFormat::kLargestE2M1)), 0);
  const float scale = from_e4m3(scale_code).x * factor;
  uint32_t codes = 0;
#pragma unroll
  for (int index = 0; index < kThreadColumns / 2; ++index) {
    const float2 pair = values.pair(index);
    codes |= (to_e2m1(in_units_of(scale, pair.x)) | to_e2m1(in_units_of(scale, pair.y)) << 4)
             << 8 * index;
  }
  if (column < format.width) {
    copies.write(column / 2, codes);
    if (column % kFp4Block == 0) {
      copies.write(format.scales_offset() + 4 + column / kFp4Block,
                   static_cast<uint8_t>(scale_code));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    pack_kernel(ParcelSpec spec, RoutedTokens tokens, Addresses addresses, Tensor outbox) {
  const ParcelFormat& format = spec.format;
  take_turn();
  const Copies copies{find_itinerary(spec, addresses), outbox};
  if (threadIdx.x < format.slots) {
    const int pair = blockIdx.x * format.slots + threadIdx.x;
    copies.write(format.experts_offset() + 4 * threadIdx.x,
                 tokens.expert_at(blockIdx.x, threadIdx.x, format.slots));
    copies.write(format.weights_offset() + 4 * threadIdx.x, tokens.routing.weights[pair]);
  }
  const float factor = format.code == Element::kE2M1 ? find_fp4_factor(tokens.rows) : 0;
  if (format.code == Element::kE2M1 && threadIdx.x == 0) {
    copies.write(format.scales_offset(), factor);
  }
  for (int first = 0; first < format.width; first += kThreadColumns * kThreads) {
    const int column = first + kThreadColumns * threadIdx.x;
    const Values values(tokens.rows, column);
    if (format.code == Element::kE4M3) {
      write_fp8(format, values, column, copies);
    } else if (format.code == Element::kE2M1) {
      write_fp4(format, values, column, factor, copies);
    } else if (column < format.width) {
      copies.write(2 * column, values.words);
    }
  }
}

__device__ uint4 read_values(const ParcelFormat& format, uint8_t* parcel, int column) {
  const float* scales = field<float>(parcel, format.scales_offset());
  if (format.code == Element::kE4M3) {
    const uint2 codes = *field<uint2>(parcel, column);
    const auto pair = [scale = scales[column / kFp8Block]](uint32_t two) {
      return pack_pair(from_e4m3(two).x * scale, from_e4m3(two).y * scale);
    };
    return {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
  }
  if (format.code == Element::kE2M1) {
    const uint32_t codes = *field<uint32_t>(parcel, column / 2);
    const uint32_t scale_code = parcel[format.scales_offset() + 4 + column / kFp4Block];
    const auto pair = [scale = from_e4m3(scale_code).x * scales[0]](uint32_t two) {
      return pack_pair(from_e2m1(two) * scale, from_e2m1(two >> 4) * scale);
    };
    return {pair(codes), pair(codes >> 8), pair(codes >> 16), pair(codes >> 24)};
  }
  return *field<uint4>(parcel, 2 * column);
}

__global__ void __launch_bounds__(kThreads)
    unpack_kernel(ParcelFormat format, Tensor inbox, int room, int32_t* counts,
                  RoutedTokens tokens) {
  take_turn();
  bool is_taken = true;
  if (room > 0) {
    const int place = blockIdx.x % room;
    const int count =
        *field<int32_t>(row_of<uint8_t>(inbox, blockIdx.x - place), format.count_offset());
    is_taken = place < count;
    if (place == 0 && threadIdx.x == 0) {
      counts[blockIdx.x / room] = count;
    }
  }
  uint8_t* parcel = row_of<uint8_t>(inbox, blockIdx.x);
  if (const int slot = threadIdx.x; slot < format.slots) {
    const Routing routing = tokens.routing.from(blockIdx.x, format.slots);
    routing.experts[slot] =
        is_taken ? field<int32_t>(parcel, format.experts_offset())[slot] : int32_t{kNoExpert};
    if (is_taken) {
      routing.weights[slot] = field<float>(parcel, format.weights_offset())[slot];
    }
  }
  for (int column = kThreadColumns * threadIdx.x; is_taken && column < format.width;
       column += kThreadColumns * kThreads) {
    vector_at<uint4>(row_of<Bf16>(tokens.rows, blockIdx.x) + column) =
        read_values(format, parcel, column);
  }
}

using Split = SplitRows<kThreads>;  // of float32 rows

__global__ void clear_kernel(Tensor output) {
  take_turn();
  const int column = Split::own_column();
  if (column < output.columns) {
    vector_at<float4>(row_of<float>(output, blockIdx.x) + column) = {};
  }
}

__global__ void combine_kernel(ParcelSpec spec, Tensor answers, Addresses addresses,
                               Tensor output) {
  take_turn();
  const Itinerary& itinerary = find_itinerary(spec, addresses);
  const int column = Split::own_column();
  if (column >= output.columns) {
    return;
  }
  float4& target = vector_at<float4>(row_of<float>(output, blockIdx.x) + column);
  float4 sum = target;
#pragma unroll 4
  for (int index = 0; index < itinerary.count * spec.group_ranks; ++index) {
    const auto [first_row, rows, place] = itinerary.stops[index / spec.group_ranks];
    const int row = first_row * spec.group_ranks + index % spec.group_ranks * rows + place;
    sum = sum + (answers.dtype == DType::kBF16
                     ? unpack_four(vector_at<uint2>(row_of<Bf16>(answers, row) + column))
                     : vector_at<float4>(row_of<float>(answers, row) + column));
  }
  target = sum;
}

}  // namespace

void address_parcels(const Queue& queue, const ParcelSpec& spec, const RoutedTokens& tokens,
                     const Addresses& addresses, Tensor outbox) {
  launch(queue, address_kernel, {dim3(spec.groups), kAddressThreads}, spec, tokens, addresses,
         outbox);
}

void pack_parcels(const Queue& queue, const ParcelSpec& spec, const RoutedTokens& tokens,
                  const Addresses& addresses, Tensor outbox) {
  if (tokens.rows.rows > 0) {
    launch(queue, pack_kernel, {dim3(tokens.rows.rows), kThreads}, spec, tokens, addresses, outbox);
  }
}

void unpack_parcels(const Queue& queue, const ParcelFormat& format, Tensor inbox, int room,
                    int32_t* counts, const RoutedTokens& tokens) {
  if (inbox.rows > 0) {
    launch(queue, unpack_kernel, {dim3(inbox.rows), kThreads}, format, inbox, room, counts, tokens);
  }
}

void clear_rows(const Queue& queue, Tensor output) {
  if (output.rows > 0) {
    launch(queue, clear_kernel, Split::grid(output), output);
  }
}

void combine_answers(const Queue& queue, const ParcelSpec& spec, Tensor answers,
                     const Addresses& addresses, Tensor output) {
  if (output.rows > 0) {
    launch(queue, combine_kernel, Split::grid(output), spec, answers, addresses, output);
  }
}

}  // namespace sapwood::cuda

// What Hopper's products share that decode tiles in registers, a band in each warp.
#pragma once

#include "backend/cuda/kernels/gemm_hopper.cuh"
#include "backend/cuda/kernels/tile_maps.h"
#include "backend/cuda/kernels/tile_product.cuh"

namespace sapwood::cuda {

// A product as the copy engine sees it. A copy brings `box_rows` of the input, or a step of
// `bands`.
struct MappedProduct {
  MappedProduct(const TileProduct& given, const TileWork& given_work, int box_rows, int bands)
      : input_map(make_tensor_map(given.input, box_rows)),
        code_map(make_tile_map(given.weights, given.weights.codes,
                               given.weights.format.code_bytes(), bands)),
        scale_map(make_tile_map(given.weights, given.weights.scales,
                                given.weights.format.scale_bytes(), bands)),
        product(given),
        work(given_work) {}

  CUtensorMap input_map;
  CUtensorMap code_map;
  CUtensorMap scale_map;
  TileProduct product;
  TileWork work;
};

#ifdef SAPWOOD_HOPPER

// Fills a stage for each step of the item, from `offset` on: the codes of `bands` bands, and then
// their scales.
__device__ inline void copy_tiles(const MappedProduct& mapped, const TileItem& item, int bands,
                                  int offset, Pipeline& pipeline) {
  const TiledMatrix& weights = mapped.product.weights;
  const int code_bytes = weights.format.code_bytes();
  const int scale_bytes = weights.format.scale_bytes();
  const int band = item.expert * weights.bands() + item.first_band;
#pragma unroll 1
  for (int step = item.first_step; step < item.end_step; ++step, pipeline.advance()) {
    char* codes = pipeline.await_empty(bands * (code_bytes + scale_bytes)) + offset;
    copy_box(codes, mapped.code_map, band, tile_column(step, code_bytes), pipeline.filled());
    if (scale_bytes > 0) {
      copy_box(codes + bands * code_bytes, mapped.scale_map, band, tile_column(step, scale_bytes),
               pipeline.filled());
    }
  }
}

// A lane has an even row of the weights and the next, for two of every eight rows of the input.
template <int kFragments>
__device__ __forceinline__ void finish_band(const TileProduct& product, const TileItem& item,
                                            int row, const float (&sums)[kFragments][4]) {
  if (row >= product.weights.rows()) {
    return;
  }
  const RowTerms terms = RowTerms::of(product, item.expert, row);
  const int first = lane_index() % 4 * 2;
  const auto for_each = [&]<class T>(T* target, auto store) {
    target += (item.first_output_row + first) * product.output.stride;
    const auto stride = static_cast<int>(product.output.stride);
#pragma unroll
    for (int index = 0; index < 2 * kFragments; ++index) {
      const int offset = index / 2 * 8 + index % 2;
      if (offset >= item.rows - first) {
        return;
      }
      store(target + offset * stride,
            terms.apply(sums[index / 2][index % 2], sums[index / 2][2 + index % 2]));
    }
  };
  auto* halves = static_cast<Bf16*>(product.output.data);
  if (product.nonlinearity == Nonlinearity::kSwiglu) {
    for_each(halves + row / 2, [&](Bf16* target, float2 values) {
      *target = swiglu(product.swiglu, values.x, values.y);
    });
  } else if (product.nonlinearity == Nonlinearity::kGeluTanh) {
    for_each(halves + row / 2, [&](Bf16* target, float2 values) {
      *target = apply_gate(Gate::kGeluTanh, values.x, values.y);
    });
  } else if (product.output.dtype == DType::kBF16) {
    for_each(halves + row, [&](Bf16* target, float2 values) {
      vector_at<uint32_t>(target) =
          pack_pair(ungated_value(product, values.x), ungated_value(product, values.y));
    });
  } else {
    for_each(static_cast<float*>(product.output.data) + row, [&](float* target, float2 values) {
      if (product.accumulate) {
        atomicAdd(&vector_at<float2>(target), values);  // the only writer; this spares a load
      } else {
        vector_at<float2>(target) = values;
      }
    });
  }
}

#endif

}  // namespace sapwood::cuda

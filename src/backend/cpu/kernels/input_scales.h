// Widening for transposed weights, whose scales change from one input to the next and are shared
// by runs of outputs. Only the small matrices of latent attention are like that.
#pragma once

#include "backend/cpu/kernels/quantized_product.h"

SAPWOOD_BEGIN_KERNELS

template <class Stored>
struct InputScales {
  template <class Codes>
  static void run(const Chunk& chunk, Word* panel) {
    const CodeLayout& layout = chunk.layout;
    const Codes codes(layout);
    const bool has_offsets = layout.has_offsets();
    Fetcher fetcher = chunk.fetcher_while_copying();
    for (int block = 0; block < chunk.blocks; ++block, panel += Stored::kWords * kPanelColumns) {
      fetcher.fetch_block();
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        const Word* source = chunk.codes + block * Codes::kBlockWords + column;
        const float* scales = reinterpret_cast<const float*>(chunk.fields) + layout.run_at(column) +
                              (chunk.first_block + block) * kBlock;
        const float* offsets = scales + round_up(layout.inputs, kBlock);
        for (int word = 0; word < kHalfBlock; ++word) {
          Floats halves[2];
          SAPWOOD_UNROLL
          for (int half = 0; half < 2; ++half) {
            const int input = half * kHalfBlock + word;
            halves[half] = fma(codes.value(codes.quad(source, input / 4), word % 4),
                               splat(scales[input]), splat(has_offsets ? offsets[input] : 0));
          }
          Stored::write(panel + word * kPanelColumns + column, halves[0], halves[1], kPanelColumns);
        }
      }
    }
  }
};

SAPWOOD_END_KERNELS

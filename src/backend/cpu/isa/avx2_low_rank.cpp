// The kernels for adapters. They do about a hundredth of a model's arithmetic, so the narrowest
// instruction set serves every processor.
//
// A call takes one token through some rows of a row-major factor, eight at a time. Each weight
// meets one value, so reading the weights bounds the speed.
#define SAPWOOD_ISA avx2
#define SAPWOOD_ISA_FEATURES "avx2,fma,f16c"
#define SAPWOOD_ISA_LANES 8

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/low_rank.h"

SAPWOOD_BEGIN_KERNELS

static_assert(kLanes == kLowRankRows);

inline void add_row_products(const float* rows, int count, const float* vector, int width,
                             float scale, float* sums) {
  for (int first = 0; first < count; first += kLanes) {
    const float* block = rows + int64_t{first} * width;
    Floats products[kLanes] = {};
    for (int index = 0; index < width; index += kLanes) {
      const Floats values = load_first(vector + index, width - index);
      SAPWOOD_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        const Floats weights = load_first(block + int64_t{row} * width + index, width - index);
        products[row] = fma(weights, values, products[row]);
      }
    }
    const Floats earlier = load_first(sums + first, count - first);
    store_first(sums + first, fma(sum_of_each<kLanes>(products), splat(scale), earlier),
                count - first);
  }
}

// Both gates are x * sigmoid(f(x)), since (1 + tanh(y)) / 2 = sigmoid(2y).
inline void gate_row(Gate gate, const float* gates, const float* ups, int count, float* output) {
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Floats x = load_first(gates + index, left);
    const Floats logits = gate == Gate::kSilu ? x : x * (1.5957691216F + 0.0713548163F * x * x);
    store_first(output + index, x * sigmoid(logits) * load_first(ups + index, left), left);
  }
}

SAPWOOD_END_KERNELS

namespace sapwood::cpu {

void add_row_products(const float* rows, int count, const float* vector, int width, float scale,
                      float* sums) {
  avx2::add_row_products(rows, count, vector, width, scale, sums);
}

void apply_gate(Gate gate, const float* gates, const float* ups, int count, float* output) {
  avx2::gate_row(gate, gates, ups, count, output);
}

}  // namespace sapwood::cpu

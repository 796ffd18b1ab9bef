#include "layers/sharding.h"

#include <numeric>
#include <span>

#include "base/error.h"
#include "format/weight_views.h"

namespace sapwood {
namespace {

constexpr int kAlignmentColumns = 8;

}  // namespace

WeightSource shard(const WeightSource& whole, Sharding sharding, Peer peer) {
  if (peer.peers > 1 && sharding.axis == Sharding::Axis::kOutputs) {
    const Portion own = peer.portion(whole.shape.front(), sharding.unit);
    return slice(whole, own.first, own.count);
  }
  if (peer.peers > 1 && sharding.axis == Sharding::Axis::kInputs) {
    const Portion own = peer.portion(whole.columns(), sharding.unit);
    return cut(whole, {.rows = whole.rows(), .first_column = own.first, .columns = own.count});
  }
  return whole;
}

int input_unit(const WeightSource& matrix, Peer peer) {
  int blocks = kAlignmentColumns;
  if (matrix.quantized) {
    for (const Field field : kFields) {
      const Grid grid = matrix.quantized->format.grid(field);
      blocks = grid && grid.columns != Grid::kAll ? std::lcm(blocks, grid.columns) : blocks;
    }
  }
  for (const int unit : {blocks, 64, 32, kLeastGroupColumns, kAlignmentColumns, 1}) {
    if (unit <= blocks && ceil_div(matrix.columns(), int64_t{unit}) >= peer.peers) {
      return unit;
    }
  }
  throw StartupError("--tp-size is more than the {} inputs of {}", matrix.columns(), matrix.name);
}

int heads_per_rank(int heads, std::string_view what, const Mesh& mesh) {
  if (heads % mesh.attention_ranks() != 0) {
    const std::string groups =
        mesh.attention_groups > 1 ? format(" over --attn-dp-size {}", mesh.attention_groups) : "";
    throw StartupError("--tp-size {}{} does not divide the model's {} {}", mesh.tensor_ranks,
                       groups, heads, what);
  }
  return heads / mesh.attention_ranks();
}

int kv_heads_per_rank(int heads, const Mesh& mesh) {
  return mesh.attention_ranks() % heads == 0 ? 1 : heads_per_rank(heads, "key-value heads", mesh);
}

}  // namespace sapwood

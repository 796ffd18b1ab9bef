// Reference attention. A page is [kv_heads, page_tokens, head_size] in the cache's type.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/ref/ops.h"
#include "base/strings.h"
#include "ops/tree_mask.h"

namespace sapwood::ref {
namespace {

class Attention final : public AttentionOp {
 public:
  Attention(const AttentionSpec& spec, const BackendOptions& options)
      : spec_(spec),
        dtype_(options.dtype),
        code_(options.cache_code),
        page_tokens_(options.page_tokens / spec.stripe.ranks) {}

  std::string kernels() const override { return "scalar"; }

  std::vector<Plane> planes() const override {
    const std::string codec =
        sapwood::format("{} rows", is_coded() ? cache_code_name(code_) : dtype_name(dtype_));
    const int64_t page_bytes = head_bytes() * page_tokens_ * spec_.kv_heads;
    return {{"keys", codec, page_bytes, 1}, {"values", codec, page_bytes, 1}};
  }

  void run(const AttentionArguments& arguments) const override {
    for (int token = 0; token < arguments.batch.shape.tokens; ++token) {
      position_and_cache(arguments, token);
    }
    for (int token = 0; token < arguments.batch.shape.tokens; ++token) {
      for (int head = 0; head < spec_.query_heads; ++head) {
        attend(arguments, token, head);
      }
    }
  }

 private:
  bool is_coded() const { return code_ != CacheCode::kNone; }

  int64_t head_bytes() const {
    return int64_t{spec_.head_size} * (is_coded() ? 1 : element_bytes(dtype_));
  }

  void write(std::span<const float> values, float scale, std::byte* row) const {
    if (!is_coded()) {
      narrow(values, dtype_, row);
      return;
    }
    std::ranges::transform(values, reinterpret_cast<uint8_t*>(row), [&](float value) {
      const float rounded = dtype_ == DType::kF32 ? value : bf16_to_float(float_to_bf16(value));
      return float_to_code(code_, rounded * (1 / scale));
    });
  }

  void read(const std::byte* row, float scale, std::span<float> values) const {
    if (!is_coded()) {
      widen(dtype_, row, values);
      return;
    }
    const auto* codes = reinterpret_cast<const uint8_t*>(row);
    std::transform(codes, codes + values.size(), values.begin(),
                   [&](uint8_t byte) { return scale * code_to_float(code_, byte); });
  }

  std::span<float> head_of(Tensor tensor, int token, int head) const {
    return {tensor.row<float>(token) + head * spec_.head_size,
            static_cast<size_t>(spec_.head_size)};
  }

  // Where the sequence that `token` belongs to caches one head at `position`.
  std::byte* cached(const AttentionArguments& arguments, PlaneView plane, int token, int position,
                    int kv_head) const {
    const Batch& batch = arguments.batch;
    const int32_t* table = batch.state.page_table(arguments.group, batch.token_slots[token]);
    const int place = spec_.stripe.before(position);
    std::byte* page = plane.data + table[place / page_tokens_] * plane.page_bytes;
    return page + (kv_head * page_tokens_ + place % page_tokens_) * head_bytes();
  }

  void rotate(Tensor angles, int token, int rotation, std::span<float> values) const {
    const int pairs = spec_.rotary_size / 2;
    for (int pair = 0; pair < pairs; ++pair) {
      const float cosine = angles.row<float>(token)[2 * pairs * rotation + pair];
      const float sine = angles.row<float>(token)[2 * pairs * rotation + pairs + pair];
      const float first = values[pair];
      const float second = values[pairs + pair];
      values[pair] = first * cosine - second * sine;
      values[pairs + pair] = second * cosine + first * sine;
    }
  }

  void position_and_cache(const AttentionArguments& arguments, int token) const {
    for (int head = 0; head < spec_.query_heads + spec_.kv_heads; ++head) {
      const std::span values = head_of(arguments.qkv, token, head);
      normalize(head < spec_.query_heads ? spec_.query_norm : spec_.key_norm, values);
      if (head >= spec_.query_heads) {
        rotate(arguments.angles, token, DualChunk::kKeyRotation, values);
      }
    }
    const int position = arguments.batch.positions[token];
    for (int head = 0; head < spec_.kv_heads && spec_.stripe.holds(position); ++head) {
      write(head_of(arguments.qkv, token, spec_.query_heads + head), spec_.key_scale,
            cached(arguments, arguments.keys, token, position, head));
      write(head_of(arguments.qkv, token, spec_.query_heads + spec_.kv_heads + head),
            spec_.value_scale, cached(arguments, arguments.values, token, position, head));
    }
  }

  void attend(const AttentionArguments& arguments, int token, int head) const {
    const int kv_head = head / (spec_.query_heads / spec_.kv_heads);
    const int last = arguments.batch.positions[token];
    const TreeMask mask = TreeMask::of(arguments.batch, token);
    const auto [own, ranks] = spec_.stripe;
    const int first = spec_.stripe.before(mask.first_visible(spec_.window)) * ranks + own;
    std::vector<float> query(spec_.head_size);
    std::vector<float> entry(spec_.head_size);

    std::vector<double> weights;
    int rotation = -1;
    for (int position = first; position <= last; position += ranks) {
      if (const int wanted = spec_.chunks.rotation(mask.depth(), mask.number_of(position));
          wanted != rotation) {
        rotation = wanted;
        std::ranges::copy(head_of(arguments.qkv, token, head), query.begin());
        rotate(arguments.angles, token, rotation, query);
      }
      read(cached(arguments, arguments.keys, token, position, kv_head), spec_.key_scale, entry);
      const double logit =
          std::transform_reduce(query.begin(), query.end(), entry.begin(), 0.0) * spec_.scale;
      const double cap = spec_.soft_cap;
      const double capped = cap > 0 ? cap * std::tanh(logit / cap) : logit;
      weights.push_back(mask.sees(position) ? capped : -INFINITY);
    }
    if (spec_.sinks != nullptr) {
      weights.push_back(spec_.sinks[head]);
    }
    const double largest = std::reduce(weights.begin(), weights.end(),
                                       std::numeric_limits<double>::lowest(), std::ranges::max);
    for (double& weight : weights) {
      weight = std::exp(weight - largest);
    }
    const double total = std::reduce(weights.begin(), weights.end());
    if (spec_.stripe) {
      arguments.log_totals.row<float>(token)[head] = static_cast<float>(largest + std::log(total));
    }

    std::vector<double> sums(spec_.head_size);
    for (int position = first; position <= last; position += ranks) {
      read(cached(arguments, arguments.values, token, position, kv_head), spec_.value_scale, entry);
      for (int index = 0; index < spec_.head_size; ++index) {
        sums[index] += weights[(position - first) / ranks] * entry[index];
      }
    }
    std::ranges::transform(sums, head_of(arguments.output, token, head).begin(),
                           [total](double sum) { return static_cast<float>(sum / total); });
  }

  AttentionSpec spec_;
  DType dtype_;
  CacheCode code_;
  int page_tokens_;  // of its stripe
};

}  // namespace

std::unique_ptr<AttentionOp> make_attention(const AttentionSpec& spec,
                                            const BackendOptions& options) {
  return std::make_unique<Attention>(spec, options);
}

}  // namespace sapwood::ref

// Reference latent attention. A page is [page_tokens, row_size] in the cache's type, or as many
// packed rows.
#include "backend/ref/latent.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/ref/ops.h"
#include "base/error.h"
#include "base/strings.h"
#include "ops/tree_mask.h"

namespace sapwood::ref {
namespace {

class HeadProduct final : public HeadProductOp {
 public:
  HeadProduct(Backend& backend, const MatrixSpec& spec, const BackendOptions& options) {
    if (const auto& weight = spec.parts.front().quantized) {
      output_order_ = weight->output_order;
    }
    for (const WeightSource& part : spec.parts) {
      heads_.push_back(backend.bind_linear(
          {.matrix = backend.load_matrix({{part}}), .max_rows = options.max_tokens}));
    }
  }

  std::string kernels() const override { return heads_.front()->kernels(); }

  void run(Tensor input, Tensor output) const override {
    const int heads = static_cast<int>(heads_.size());
    const int inputs = input.columns / heads;
    const int outputs = output.columns / heads;
    for (int head = 0; head < heads; ++head) {
      heads_[head]->run({.input = input.column_range(head * inputs, inputs),
                         .output = output.column_range(head * outputs, outputs)});
      std::vector<float> spare(outputs);
      restore_order(output_order_, output.column_range(head * outputs, outputs), spare.data());
    }
  }

 private:
  std::vector<std::unique_ptr<LinearOp>> heads_;
  std::vector<int32_t> output_order_;
};

class LatentAttention final : public LatentAttentionOp {
 public:
  LatentAttention(const LatentAttentionSpec& spec, const BackendOptions& options)
      : spec_(spec),
        dtype_(options.dtype),
        packed_(options.fp8_cache()),
        page_tokens_(options.page_tokens / spec.stripe.ranks) {}

  std::string kernels() const override { return "scalar"; }

  Plane plane() const override {
    return {"latents", sapwood::format("{} rows", packed_ ? "packed e4m3" : dtype_name(dtype_)),
            row_bytes() * page_tokens_, 1};
  }

  void run(const LatentCacheArguments& arguments) const override {
    const Batch& batch = arguments.batch;
    const int rotary_size = spec_.rotary_size;
    std::vector<float> row(spec_.row_size());
    for (int token = 0; token < batch.shape.tokens; ++token) {
      widen(arguments.rows.dtype, arguments.rows.row(token), row);
      normalize(spec_.latent_norm, std::span(row).first(spec_.latent_size));
      rotate_heads(std::span(row).last(rotary_size), rotary_size, rotary_size, arguments.angles,
                   token);
      rotate_heads(std::span(arguments.rotary_queries.row<float>(token), spec_.heads * rotary_size),
                   rotary_size, rotary_size, arguments.angles, token);
      if (const int position = batch.positions[token]; spec_.stripe.holds(position)) {
        const CacheRows rows = cache_rows(batch, arguments.group, token, page_tokens_);
        write(row, arguments.plane.data + rows[spec_.stripe.before(position)] * row_bytes());
      }
    }
  }

  void run(const LatentAttentionArguments& arguments) const override {
    for (int token = 0; token < arguments.batch.shape.tokens; ++token) {
      const std::vector<std::vector<float>> rows = attended_rows(arguments, token);
      for (int head = 0; head < spec_.heads; ++head) {
        const float log_total =
            attend(rows, arguments.latents.row<float>(token) + head * spec_.latent_size,
                   arguments.rotary_queries.row<float>(token) + head * spec_.rotary_size);
        if (spec_.stripe) {
          arguments.log_totals.row<float>(token)[head] = log_total;
        }
      }
    }
  }

 private:
  PackedLatentRow packing() const { return {spec_.latent_size, spec_.rotary_size}; }
  int64_t row_bytes() const {
    return packed_ ? packing().bytes() : spec_.row_size() * element_bytes(dtype_);
  }

  void write(std::span<const float> values, std::byte* row) const {
    if (!packed_) {
      narrow(values, dtype_, row);
      return;
    }
    encode_scaled(values.first(spec_.latent_size), row, row + packing().scales_offset());
    narrow(values.last(spec_.rotary_size), DType::kBF16, row + packing().rotary_offset());
  }

  void read(const std::byte* row, std::span<float> values) const {
    if (!packed_) {
      widen(dtype_, row, values);
      return;
    }
    decode_scaled(row, row + packing().scales_offset(), values.first(spec_.latent_size));
    widen(DType::kBF16, row + packing().rotary_offset(), values.last(spec_.rotary_size));
  }

  std::vector<std::vector<float>> attended_rows(const LatentAttentionArguments& arguments,
                                                int token) const {
    const Stripe stripe = spec_.stripe;
    const CacheRows all =
        cache_rows(arguments.batch, arguments.group, token, page_tokens_ * stripe.ranks);
    std::vector<std::vector<float>> rows;
    const TreeMask path = TreeMask::of(arguments.batch, token);
    for (int entry = 0; entry < spec_.sparsity.attended(path.depth()); ++entry) {
      const int row = spec_.sparsity ? arguments.selection.row<int32_t>(token)[entry]
                                     : all[path.position_of(entry)];
      if (stripe.holds(row)) {
        read(arguments.plane.data + stripe.before(row) * row_bytes(),
             rows.emplace_back(spec_.row_size()));
      }
    }
    return rows;
  }

  // Returns the logarithm of the total weight.
  float attend(const std::vector<std::vector<float>>& rows, float* latent,
               const float* rotary_query) const {
    std::vector<float> query(latent, latent + spec_.latent_size);
    query.insert(query.end(), rotary_query, rotary_query + spec_.rotary_size);
    std::vector<double> logits(rows.size());
    std::ranges::transform(rows, logits.begin(), [&](const std::vector<float>& row) {
      return std::transform_reduce(query.begin(), query.end(), row.begin(), 0.0) * spec_.scale;
    });
    const double largest = logits.empty() ? 0 : std::ranges::max(logits);
    double total = 0;
    std::vector<double> sums(spec_.latent_size);
    for (size_t entry = 0; entry < rows.size(); ++entry) {
      const double weight = std::exp(logits[entry] - largest);
      total += weight;
      for (int index = 0; index < spec_.latent_size; ++index) {
        sums[index] += weight * rows[entry][index];
      }
    }
    std::ranges::transform(sums, latent,
                           [total](double sum) { return static_cast<float>(sum / total); });
    return static_cast<float>(largest + std::log(total));
  }

  LatentAttentionSpec spec_;
  DType dtype_;
  bool packed_;
  int page_tokens_;  // of its stripe
};

}  // namespace

void restore_order(std::span<const int32_t> output_order, Tensor rows, float* spare) {
  for (int row = 0; !output_order.empty() && row < rows.rows; ++row) {
    auto* values = rows.row<float>(row);
    std::copy_n(values, rows.columns, spare);
    for (int column = 0; column < rows.columns; ++column) {
      values[output_order[column]] = spare[column];
    }
  }
}

void rotate_heads(std::span<float> heads, int head_size, int rotary_size, Tensor angles,
                  int token) {
  const int pairs = rotary_size / 2;
  for (size_t start = 0; start < heads.size(); start += head_size) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float cosine = angles.row<float>(token)[pair];
      const float sine = angles.row<float>(token)[pairs + pair];
      const float first = heads[start + pair];
      const float second = heads[start + pairs + pair];
      heads[start + pair] = first * cosine - second * sine;
      heads[start + pairs + pair] = second * cosine + first * sine;
    }
  }
}

void encode_scaled(std::span<const float> values, std::byte* codes, std::byte* scales) {
  for (size_t first = 0; first < values.size(); first += kScaleGroup, scales += sizeof(float)) {
    const std::span group =
        values.subspan(first, std::min<size_t>(kScaleGroup, values.size() - first));
    const auto size_of = [](float value) { return std::abs(value); };
    const float scale = scale_for(size_of(std::ranges::max(group, {}, size_of)));
    std::memcpy(scales, &scale, sizeof scale);
    std::ranges::transform(group, codes + first, [scale](float value) {
      return std::byte{float_to_e4m3(value / scale)};
    });
  }
}

void decode_scaled(const std::byte* codes, const std::byte* scales, std::span<float> values) {
  for (size_t index = 0; index < values.size(); ++index) {
    float scale = 0;
    std::memcpy(&scale, scales + index / kScaleGroup * sizeof scale, sizeof scale);
    values[index] = scale * e4m3_to_float(std::to_integer<uint8_t>(codes[index]));
  }
}

CacheRows cache_rows(const Batch& batch, int group, int token, int page_tokens) {
  return {batch.state.page_table(group, batch.token_slots[token]),
          std::countr_zero<unsigned>(page_tokens)};
}

std::unique_ptr<HeadProductOp> make_head_product(Backend& backend, const MatrixSpec& spec,
                                                 const BackendOptions& options) {
  return std::make_unique<HeadProduct>(backend, spec, options);
}

std::unique_ptr<LatentAttentionOp> make_latent_attention(const LatentAttentionSpec& spec,
                                                         const BackendOptions& options) {
  if (options.cache_code == CacheCode::kE5M2) {
    throw StartupError("latent attention has no --kv-cache-dtype fp8_e5m2; use fp8_e4m3");
  }
  return std::make_unique<LatentAttention>(spec, options);
}

}  // namespace sapwood::ref

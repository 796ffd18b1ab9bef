// The reference indexer, and the planes that it shares with the CPU's.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/ref/latent.h"
#include "backend/ref/ops.h"
#include "base/strings.h"

namespace sapwood::ref {
namespace {

// NaN would leave the scores without an order, so it counts as the lowest.
float ranked(float score) {
  return std::isnan(score) ? -std::numeric_limits<float>::infinity() : score;
}

class Indexer final : public IndexerOp {
 public:
  Indexer(const IndexerSpec& spec, const BackendOptions& options)
      : spec_(spec), cache_(spec, options) {}

  std::string kernels() const override { return "scalar"; }
  std::vector<Plane> planes() const override { return cache_.planes(); }

  void run(const IndexerArguments& arguments) const override {
    const int tokens = arguments.batch.shape.tokens;
    for (int token = 0; token < tokens; ++token) {
      cache_.add(arguments, token);
    }
    for (int token = 0; token < tokens; ++token) {
      cache_.finish_pool(arguments, token);
    }
    for (int token = 0; token < tokens; ++token) {
      std::vector<float> scores(cache_.scored_pools(arguments.batch, token));
      for (int pool = 0; pool < std::ssize(scores); ++pool) {
        scores[pool] = score(arguments, token, pool);
      }
      cache_.select(arguments, token, scores.data(), std::vector(scores).data());
    }
  }

  void run(const IndexPoolArguments& arguments) const override { cache_.finish_pools(arguments); }

 private:
  float score(const IndexerArguments& arguments, int token, int pool) const {
    std::vector<float> key(spec_.head_size);
    cache_.read_key(arguments, token, pool, key);
    double sum = 0;
    for (int head = 0; head < spec_.heads; ++head) {
      const float* query = arguments.queries.row<float>(token) + head * spec_.head_size;
      const double product = std::transform_reduce(key.begin(), key.end(), query, 0.0);
      sum += arguments.weights.row<float>(token)[head] * std::max(product, 0.0);
    }
    return static_cast<float>(sum);
  }

  IndexerSpec spec_;
  IndexCache cache_;
};

}  // namespace

std::vector<Plane> IndexCache::planes() const {
  const std::string codec = sapwood::format("{} rows", dtype_name(dtype_));
  const PackedKeyPage page = packed_page();
  std::vector<Plane> planes = {packed_ ? Plane{"index keys",
                                               "e4m3 rows, then scales",
                                               page.bytes(),
                                               1,
                                               {page.code_bytes(), page.scale_bytes()}}
                                       : Plane{"index keys", codec, key_bytes() * page.keys, 1}};
  if (spec_.pools()) {
    planes.push_back({"index pool members", codec, 2 * key_bytes() * page_tokens_, 1});
  }
  return planes;
}

void IndexCache::add(const IndexerArguments& arguments, int token) const {
  const int size = spec_.head_size;
  const std::span key(arguments.keys.row<float>(token), size);
  const auto mean = static_cast<float>(std::reduce(key.begin(), key.end(), 0.0) / size);
  std::ranges::transform(key, key.begin(), [mean](float value) { return value - mean; });
  normalize(spec_.key_norm, key);
  std::transform(key.begin(), key.end(), spec_.key_bias, key.begin(), std::plus());
  rotate_heads(key, size, spec_.rotary_size, arguments.angles, token);
  rotate_heads(std::span(arguments.queries.row<float>(token), spec_.heads * size), size,
               spec_.rotary_size, arguments.angles, token);

  const int position = arguments.batch.positions[token];
  if (!spec_.pools()) {
    write_key(arguments, token, position, key);
    return;
  }
  std::byte* member = member_of(arguments, token, position);
  narrow(key, dtype_, member);
  narrow(std::span(arguments.gates.row<float>(token), size), dtype_, member + key_bytes());
}

void IndexCache::finish_pool(const IndexerArguments& arguments, int token) const {
  const int members = spec_.sparsity.pool_tokens;
  const int position = arguments.batch.positions[token];
  if (spec_.pools() && (position + 1) % members == 0) {
    std::vector<float> key(spec_.head_size);
    pool_key(arguments, token, {position}, position / members, key);
    write_key(arguments, token, position / members, key);
  }
}

void IndexCache::finish_pools(const IndexPoolArguments& arguments) const {
  for (int token = 0; token < arguments.batch.shape.tokens; ++token) {
    finish_pool({arguments.batch, arguments.group, arguments.key_plane, arguments.member_plane},
                token);
  }
}

void IndexCache::pool_key(const IndexerArguments& arguments, int token, TreeMask path, int pool,
                          std::span<float> key) const {
  const int members = spec_.sparsity.pool_tokens;
  for (int index = 0; index < spec_.head_size; ++index) {
    double peak = std::numeric_limits<double>::lowest();
    double total = 0;
    double sum = 0;
    for (int member = 0; member < members; ++member) {
      const std::byte* stored =
          member_of(arguments, token, path.position_of(pool * members + member)) +
          index * element_bytes(dtype_);
      float value = 0;
      float gate = 0;
      widen(dtype_, stored, {&value, 1});
      widen(dtype_, stored + key_bytes(), {&gate, 1});
      const double logit = gate + spec_.pool_bias[member * spec_.head_size + index];
      const double decay = std::exp(peak - std::max(peak, logit));
      peak = std::max(peak, logit);
      const double weight = std::exp(logit - peak);
      total = total * decay + weight;
      sum = sum * decay + weight * value;
    }
    key[index] = static_cast<float>(sum / total);
  }
}

void IndexCache::read_key(const IndexerArguments& arguments, int token, int pool,
                          std::span<float> key) const {
  const TreeMask path = TreeMask::of(arguments.batch, token);
  if (!spec_.pools()) {
    decode_key(arguments.key_plane.data, key_number(arguments, token, path.position_of(pool)), key);
  } else if (pool < path.unmoved() / spec_.sparsity.pool_tokens) {
    decode_key(arguments.key_plane.data, key_number(arguments, token, pool), key);
  } else {
    std::vector<std::byte> page(std::max<int64_t>(packed_page().bytes(), key_bytes()));
    pool_key(arguments, token, path, pool, key);
    encode_key(key, page.data(), 0);
    decode_key(page.data(), 0, key);
  }
}

void IndexCache::decode_key(const std::byte* plane, int number, std::span<float> key) const {
  packed_ ? decode_scaled(plane + packed_page().codes_offset(number),
                          plane + packed_page().scales_offset(number), key)
          : widen(dtype_, plane + number * key_bytes(), key);
}

void IndexCache::write_key(const IndexerArguments& arguments, int token, int pool,
                           std::span<const float> key) const {
  encode_key(key, arguments.key_plane.data, key_number(arguments, token, pool));
}

void IndexCache::encode_key(std::span<const float> key, std::byte* plane, int number) const {
  packed_ ? encode_scaled(key, plane + packed_page().codes_offset(number),
                          plane + packed_page().scales_offset(number))
          : narrow(key, dtype_, plane + number * key_bytes());
}

void IndexCache::select(const IndexerArguments& arguments, int token, const float* scores,
                        float* spare) const {
  const Sparsity& sparsity = spec_.sparsity;
  const TreeMask path = TreeMask::of(arguments.batch, token);
  const int position = path.depth();
  const CacheRows rows = cache_rows(arguments.batch, arguments.group, token, page_tokens_);
  auto* next = arguments.selection.row<int32_t>(token);
  const auto take = [&](int first, int end) {
    for (int taken = first; taken < end; ++taken) {
      *next++ = rows[path.position_of(taken)];
    }
  };
  if (!sparsity.leaves_out(position)) {
    take(0, position + 1);
    return;
  }
  const int pools = sparsity.finished_pools(position);
  float* last_chosen = spare + sparsity.top_pools() - 1;
  std::transform(scores, scores + pools, spare, ranked);
  std::nth_element(spare, last_chosen, spare + pools, std::greater());
  const float threshold = *last_chosen;
  auto ties = std::count(spare, last_chosen + 1, threshold);
  for (int pool = 0; pool < pools; ++pool) {
    const float score = ranked(scores[pool]);
    if (score > threshold || (score == threshold && ties-- > 0)) {
      take(pool * sparsity.pool_tokens, (pool + 1) * sparsity.pool_tokens);
    }
  }
  take(pools * sparsity.pool_tokens, position + 1);
}

int32_t IndexCache::row_of(const IndexerArguments& arguments, int token, int position) const {
  return cache_rows(arguments.batch, arguments.group, token, page_tokens_)[position];
}

int IndexCache::key_number(const IndexerArguments& arguments, int token, int pool) const {
  const int members = spec_.sparsity.pool_tokens;
  return row_of(arguments, token, (pool + 1) * members - 1) / std::min(members, page_tokens_);
}

std::byte* IndexCache::member_of(const IndexerArguments& arguments, int token, int position) const {
  return arguments.member_plane.data + row_of(arguments, token, position) * (2 * key_bytes());
}

std::unique_ptr<IndexerOp> make_indexer(const IndexerSpec& spec, const BackendOptions& options) {
  return std::make_unique<Indexer>(spec, options);
}

}  // namespace sapwood::ref

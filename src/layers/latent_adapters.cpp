#include "layers/latent_adapters.h"

#include <utility>

#include "layers/latent_attention.h"
#include "layers/rearrange.h"

namespace sapwood {

Projection listed_projection(std::string module, int inputs, std::vector<int> rows) {
  const auto outputs = static_cast<int>(rows.size());
  return {.module = std::move(module),
          .inputs = inputs,
          .module_outputs = outputs,
          .outputs = outputs,
          .listed_rows = std::move(rows)};
}

std::vector<Projection> query_projections(const Builder& builder,
                                          const LatentAttentionSettings& settings) {
  const int head_size = settings.content_size + settings.rotary_size();
  const Portion heads = builder.peer().portion(settings.heads);
  std::vector<Projection> parts;
  const auto add = [&](int first, int size, bool interleaved) {
    RowOrder order;
    for (int head = 0; head < settings.heads; ++head) {
      order.append_rotary(head * head_size + first, size, interleaved);
    }
    Projection& part = parts.emplace_back(
        settings.query_rank > 0 ? listed_projection("q_b_proj", settings.query_rank, order.rows())
                                : listed_projection("q_proj", settings.width, order.rows()));
    part.module_outputs = settings.heads * head_size;
    part.own_outputs = {heads.first * size, heads.count * size};
  };
  add(0, settings.content_size, /*interleaved=*/false);
  if (settings.rotary_size() > 0) {
    add(settings.content_size, settings.rotary_size(), settings.interleaved);
  }
  return parts;
}

void excuse_indexer(const Builder& builder, const LatentAttentionSettings& settings) {
  const auto idle = [](const char* module, int inputs, int outputs) {
    return Projection{.module = module,
                      .inputs = inputs,
                      .module_outputs = outputs,
                      .outputs = outputs,
                      .own_outputs = {}};
  };
  const IndexerSettings& indexer = *settings.indexer;
  builder.adapt({idle("indexer.wq_b", settings.query_rank, indexer.heads * indexer.head_size),
                 idle("indexer.wk", settings.width, indexer.head_size),
                 idle("indexer.weights_proj", settings.width, indexer.heads)},
                {});
}

HeadSites::HeadSites(const Builder& builder, const LatentAttentionSettings& settings) {
  const Portion own = builder.peer().portion(settings.heads);
  const int head_rows = settings.content_size + settings.value_size;
  const auto offer = [&](int first_row, int inputs, int outputs, bool transposed) {
    std::vector<Projection> heads(settings.heads);
    for (int head = 0; head < settings.heads; ++head) {
      heads[head] = {.module = "kv_b_proj",
                     .inputs = inputs,
                     .module_outputs = settings.heads * head_rows,
                     .outputs = outputs,
                     .first_row = head * head_rows + first_row,
                     .transposed = transposed,
                     .own_outputs = {0, head >= own.first && head < own.end() ? outputs : 0}};
    }
    return builder.adapt(
        std::move(heads),
        {.kind = LowRankSite::Kind::kHeads, .members = settings.heads, .visits = own.count});
  };
  keys_ = offer(0, settings.content_size, settings.latent_size, /*transposed=*/true);
  values_ = offer(settings.content_size, settings.latent_size, settings.value_size, false);
}

void HeadSites::run(Step& step, const std::optional<LowRankSite>& site, const HeadProductOp& op,
                    Tensor input, Tensor output) {
  step.run(op, input, output);
  if (site) {
    step.adapt({*site, input, output});
  }
}

}  // namespace sapwood

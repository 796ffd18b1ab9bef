// Finds each weight under the name that llama.cpp gives it, and undoes what its converter did.
#include <algorithm>
#include <charconv>
#include <numeric>
#include <unordered_map>

#include "checkpoint/gguf/conversion.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"
#include "format/weight_views.h"

namespace sapwood {
namespace gguf {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

constexpr Renaming kModelNames[] = {
    {"model.embed_tokens", "token_embd"}, {"model.norm", "output_norm"}, {"lm_head", "output"}};

// Each name is followed by ".weight", ".bias" or nothing. A # stands for the number of an expert.
constexpr Renaming kLayerNames[] = {
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    {"self_attn.k_b_proj", "attn_k_b"},
    {"self_attn.v_b_proj", "attn_v_b"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.experts.#.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.#.up_proj", "ffn_up_exps"},
    {"mlp.experts.#.down_proj", "ffn_down_exps"},
    {"mlp.experts.#.w1", "ffn_gate_exps"},
    {"mlp.experts.#.w3", "ffn_up_exps"},
    {"mlp.experts.#.w2", "ffn_down_exps"},
    {"mlp.experts.gate_proj_bias", "ffn_gate_exps.bias"},
    {"mlp.experts.up_proj_bias", "ffn_up_exps.bias"},
    {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
};

struct Place {
  std::string tensor;  // empty: GGUF has no name for it
  int expert = -1;
};

// Replaces the number that follows `prefix` at the start of `name` with `mark`, and returns it.
int take_number(std::string& name, std::string_view prefix, std::string_view mark) {
  int number = -1;
  if (name.starts_with(prefix)) {
    const char* start = name.data() + prefix.size();
    const char* end = std::from_chars(start, name.data() + name.size(), number).ptr;
    name.replace(prefix.size(), end - start, number < 0 ? "" : mark);
  }
  return number;
}

Place locate(std::string name) {
  constexpr std::string_view kLayers = "model.layers.";
  const int layer = take_number(name, kLayers, "");
  name.erase(0, layer < 0 ? 0 : kLayers.size() + 1);
  const int expert = take_number(name, "mlp.experts.", "#");
  const size_t end =
      name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
  for (const auto& [ours, theirs] :
       layer < 0 ? std::span<const Renaming>(kModelNames) : kLayerNames) {
    if (name.compare(0, end, ours) == 0) {
      const std::string block = layer < 0 ? "" : format("blk.{}.", layer);
      return {format("{}{}{}", block, theirs, name.substr(end)), expert};
    }
  }
  return {};
}

std::string replaced(std::string name, std::string_view part, std::string_view other) {
  const size_t at = name.find(part);
  return at == std::string::npos ? name : name.replace(at, part.size(), other);
}

// "…experts.gate_up_proj" or "…experts.down_proj" as the name of one part of one expert.
std::string expert_name(const std::string& stack, int64_t expert, int part) {
  const bool is_down = stack.ends_with("down_proj");
  return format("{}.{}.{}_proj.weight", stack.substr(0, stack.rfind('.')), expert,
                is_down ? "down" : (part == 0 ? "gate" : "up"));
}

class GgufCheckpoint final : public Checkpoint {
 public:
  explicit GgufCheckpoint(const std::filesystem::path& path)
      : container_(std::make_shared<const Container>(path)),
        conversion_(conversion_of(*container_)) {
    const Config config(read_config(path), container_->origin());
    if (conversion_.pairs_halves) {
      paired_head_size_ = config.size("head_dim");
    }
  }

  std::vector<std::shared_ptr<const File>> files() const override {
    return {std::shared_ptr<const File>(container_, &container_->file)};
  }

  bool has(const std::string& name) const override { return container_->has(find(name).tensor); }

  WeightSource weight(const std::string& name, const Shape& shape) const override {
    if (name.ends_with("experts.gate_up_proj_bias")) {
      return interleaved_bias(name, shape);
    }
    WeightSource source = stored(name, shape);
    if (conversion_.offsets_norms && name.ends_with("norm.weight")) {
      std::vector<float> gains = source.to_floats();
      std::ranges::for_each(gains, [](float& gain) { gain -= 1; });
      return WeightSource::from_values(source.name, shape, std::move(gains));
    }
    const bool rotates = name.find(".q_proj.") != name.npos || name.find(".k_proj.") != name.npos;
    return rotates && paired_head_size_ > 0 ? with_halves_apart(source) : source;
  }

  std::vector<WeightSource> transposed_experts(const std::string& name, const Shape& shape,
                                               int parts) const override {
    std::vector<WeightSource> matrices(shape[0] * parts);
    for (int index = 0; index < std::ssize(matrices); ++index) {
      matrices[index] =
          stored(expert_name(name, index / parts, index % parts), {shape[1] / parts, shape[2]});
    }
    return matrices;
  }

 private:
  // Most architectures call the norm after attention by what it comes before.
  Place find(const std::string& name) const {
    Place place = locate(name);
    if (!container_->has(place.tensor)) {
      place.tensor = replaced(place.tensor, "post_attention_norm", "ffn_norm");
    }
    return place;
  }

  // Dimensions before the last may be grouped otherwise in the file.
  WeightSource stored(const std::string& name, const Shape& shape) const {
    const auto [tensor, expert] = find(name);
    WeightSource source = read_tensor(container_, tensor.empty() ? name : tensor);
    const int64_t elements = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const int64_t matrices = expert < 0 ? 1 : std::max<int64_t>(source.shape.front(), expert + 1);
    if (shape.empty() || source.columns() != shape.back() ||
        source.elements() != matrices * elements) {
      throw StartupError("tensor {} in {} has shape {}, but the metadata imply {}{}", tensor,
                         container_->origin(), format_shape(source.shape), format_shape(shape),
                         expert < 0 ? "" : " for each expert");
    }
    if (expert >= 0) {
      return cut_rows(source, expert * shape.front(), shape.front());
    }
    source.shape = shape;
    return source;
  }

  // llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
  WeightSource with_halves_apart(const WeightSource& source) const {
    if (source.shape.front() % paired_head_size_ != 0) {
      throw StartupError("tensor {} in {} has {} rows, which are not whole heads of {}",
                         source.name, container_->origin(), source.shape.front(),
                         paired_head_size_);
    }
    const int pairs = std::max(paired_head_size_ / 2, 1);
    std::vector<int> rows(source.shape.front());
    for (int row = 0; row < std::ssize(rows); ++row) {
      const int index = row % paired_head_size_;
      rows[row] = row - index + index % pairs * 2 + index / pairs;
    }
    return pick(source, std::move(rows));
  }

  WeightSource interleaved_bias(const std::string& name, const Shape& shape) const {
    const Shape half = {shape[0], shape[1] / 2};
    const std::vector<float> gate = stored(replaced(name, "gate_up", "gate"), half).to_floats();
    const std::vector<float> up = stored(replaced(name, "gate_up", "up"), half).to_floats();
    std::vector<float> both(2 * gate.size());
    for (size_t index = 0; index < both.size(); ++index) {
      both[index] = (index % 2 == 0 ? gate : up)[index / 2];
    }
    return WeightSource::from_values(name, shape, std::move(both));
  }

  std::shared_ptr<const Container> container_;
  Conversion conversion_;
  int paired_head_size_ = 0;
};

// Lets plans and dummy weights follow the types that `read_config` found in a file.
class ListedFormats final : public Scheme {
 public:
  explicit ListedFormats(const Config& listed) {
    for (const auto& [tensor, name] : listed.json().as_object()) {
      for (const NamedFormat& known : named_formats()) {
        if (name.is_string() && name.as_string() == known.name) {
          formats_.emplace(tensor, known.format);
        }
      }
    }
  }

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const auto found =
        formats_.find(locate(shape.size() == 3 ? expert_name(name, 0, 0) : name).tensor);
    return found == formats_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<QuantizedWeight> read(const StoredWeight& /*stored*/) const override {
    return std::nullopt;
  }

 private:
  std::unordered_map<std::string, WeightFormat> formats_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_weights(const std::filesystem::path& path) {
  return std::make_unique<GgufCheckpoint>(path);
}

}  // namespace gguf

std::shared_ptr<const Scheme> schemes::gguf(const Config& settings) {
  return std::make_shared<sapwood::gguf::ListedFormats>(settings.section("formats"));
}

}  // namespace sapwood

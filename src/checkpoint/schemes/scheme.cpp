#include "checkpoint/schemes/scheme.h"

#include <algorithm>
#include <array>

#include "format/named_formats.h"

namespace sapwood {
namespace {

class Named final : public Scheme {
 public:
  explicit Named(const WeightFormat& format) : format_(format) {}

  // GGUF files quantize the embedding and the head too, and use Q8_0 where a row is not made of
  // whole blocks.
  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const WeightFormat& fallback = named_format("q8_0");
    const bool is_gguf = format_.inputs == fallback.inputs;
    const bool is_table = name.ends_with("embed_tokens.weight") || name == "lm_head.weight";
    if (!is_projection(name, shape) && !(is_gguf && is_table)) {
      return std::nullopt;
    }
    return is_gguf && format_.super_scales && shape.back() % format_.super_scales.columns != 0
               ? fallback
               : format_;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& /*stored*/) const override {
    return std::nullopt;
  }

 private:
  WeightFormat format_;
};

}  // namespace

bool is_projection(std::string_view name, const Shape& shape) {
  if (shape.size() == 3) {
    return is_routed_expert(name) && name.ends_with("_proj");
  }
  constexpr std::array kOthers{"embed",  "lm_head",  "classifier",  "score",
                               ".gate.", ".router.", "expert_gate", "weights_proj"};
  return shape.size() == 2 && name.ends_with(".weight") &&
         std::ranges::none_of(kOthers,
                              [&](const char* word) { return name.find(word) != name.npos; });
}

bool is_routed_expert(std::string_view name) {
  return name.find(".experts.") != name.npos;
}

std::shared_ptr<const Scheme> schemes::named(std::string_view name) {
  return std::make_shared<Named>(named_format(name));
}

}  // namespace sapwood

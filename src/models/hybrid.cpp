#include "models/hybrid.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sapwood {

Config with_values(const Config& file, std::initializer_list<Json::Member> values) {
  Json changed = file.json();
  for (const auto& [key, value] : values) {
    changed.set(key, value);
  }
  return {std::move(changed), "config.json"};
}

std::vector<std::string> read_layer_list(const Config& config, std::string_view key, int layers,
                                         std::initializer_list<std::string_view> known) {
  std::vector<std::string> types = config.texts(key);
  if (!types.empty() && types.size() < layers) {
    throw StartupError("config.json: {} has {} entries for {} layers", key, types.size(), layers);
  }
  for (const std::string& type : types) {
    if (std::ranges::count(known, type) == 0) {
      throw StartupError("config.json: {} has \"{}\", but this family has only {}", key, type,
                         join(std::vector<std::string>(known.begin(), known.end()), ", "));
    }
  }
  return types;
}

RecurrentSettings read_recurrent(const Config& config, RecurrenceRule rule,
                                 const RecurrentKeys& keys, const NormSettings& norm) {
  constexpr int kMaxCount = 1 << 10;  // so that an int can index a layer's state
  const RecurrenceSpec spec{
      .rule = rule,
      .key_heads = bounded_size(config, keys.key_heads, kMaxCount),
      .value_heads = bounded_size(config, keys.value_heads, kMaxCount),
      .key_size = bounded_size(config, keys.key_size, kMaxCount),
      .value_size = bounded_size(config, keys.value_size, kMaxCount),
  };
  if (spec.value_heads % spec.key_heads != 0) {
    throw StartupError("config.json: {} ({}) is not a multiple of {} ({})", keys.value_heads,
                       spec.value_heads, keys.key_heads, spec.key_heads);
  }
  if (const std::string name = config.text(keys.activation, "silu");
      name != "silu" && name != "swish") {
    throw StartupError("config.json: {} \"{}\" is not supported in recurrent layers; silu is",
                       keys.activation, name);
  }
  return {.width = norm.width,
          .spec = spec,
          .taps = bounded_size(config, keys.taps, RecurrenceSpec::kTaps),
          .epsilon = norm.epsilon};
}

}  // namespace sapwood

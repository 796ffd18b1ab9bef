// Frequencies are rounded to float32 at the same points as in transformers, because a position in
// the hundreds of thousands magnifies their last bit.
#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "base/error.h"

namespace sapwood {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct RopeSettings {
  Config scaling;  // the type and its own keys
  double theta = 0;
  int rotary_size = 0;
  int max_positions = 0;
  int original_positions = 0;  // before the model was adapted to the scaling

  // Positions for each radian that a pair turns by, before any scaling.
  float period(int pair) const {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rotary_size);
    return static_cast<float>(std::pow(double{static_cast<float>(theta)}, double{exponent}));
  }

  double factor_or_ratio() const {
    return scaling.number("factor", static_cast<double>(max_positions) / original_positions);
  }

  template <class Frequency>
  std::vector<float> frequencies(const Frequency& frequency_of_pair) const {
    std::vector<float> values(rotary_size / 2);
    for (int pair = 0; pair < rotary_size / 2; ++pair) {
      values[pair] = frequency_of_pair(pair);
    }
    return values;
  }

  int extended_context(int positions, double factor) const {
    constexpr double kLongest = 1 << 30;
    return std::max(max_positions, static_cast<int>(std::clamp(positions * factor, 0.0, kLongest)));
  }
};

Rope unscaled(const RopeSettings& rope) {
  return {{rope.frequencies([&](int pair) { return 1 / rope.period(pair); })}, rope.max_positions};
}

Rope linear(const RopeSettings& rope) {
  const auto factor = static_cast<float>(rope.scaling.number("factor"));
  return {{rope.frequencies([&](int pair) { return 1 / rope.period(pair) / factor; })},
          rope.extended_context(rope.max_positions, factor)};
}

// Pairs that turn often within the original context stay, those that turn rarely slow down by the
// factor, and those between are blended.
Rope llama3(const RopeSettings& rope) {
  const auto factor = static_cast<float>(rope.scaling.number("factor"));
  const auto few_turns = static_cast<float>(rope.scaling.number("low_freq_factor"));
  const auto many_turns = static_cast<float>(rope.scaling.number("high_freq_factor"));
  const auto frequency_of = [&](int pair) {
    const float frequency = 1 / rope.period(pair);
    const float turns = rope.original_positions / (static_cast<float>(kTurn) / frequency);
    const float kept = std::clamp((turns - few_turns) / (many_turns - few_turns), 0.0F, 1.0F);
    return (1 - kept) * frequency / factor + kept * frequency;
  };
  return {{rope.frequencies(frequency_of)}, rope.max_positions};
}

double yarn_growth(double factor, double rate) {
  return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor);
}

double yarn_magnitude(const Config& scaling, double factor) {
  const auto growth = [&](double rate) { return yarn_growth(factor, rate); };
  const double mscale = scaling.number("mscale", 0);
  const double mscale_all_dim = scaling.number("mscale_all_dim", 0);
  const bool has_both = mscale != 0 && mscale_all_dim != 0;
  return scaling.number("attention_factor",
                        has_both ? growth(mscale) / growth(mscale_all_dim) : growth(1));
}

// As llama3, but blended along the index of the pair, and with sharper attention.
Rope yarn(const RopeSettings& rope) {
  const auto pair_that_turns = [&](std::string_view key, double usual_turns) {
    const double stated = rope.scaling.number(key, 0);
    const double turns = stated != 0 ? stated : usual_turns;
    return rope.rotary_size * std::log(rope.original_positions / (turns * kTurn)) /
           (2 * std::log(rope.theta));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (rope.scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rope.rotary_size - 1.0);
  const auto ramp_pairs = static_cast<float>(last == first ? 0.001 : last - first);

  const double factor = rope.factor_or_ratio();
  const auto frequency_of = [&](int pair) {
    const float kept = 1 - std::clamp((pair - static_cast<float>(first)) / ramp_pairs, 0.0F, 1.0F);
    const float period = rope.period(pair);
    return 1 / (static_cast<float>(factor) * period) * (1 - kept) + 1 / period * kept;
  };
  const auto magnitude = static_cast<float>(yarn_magnitude(rope.scaling, factor));
  return {{rope.frequencies(frequency_of), magnitude},
          rope.extended_context(rope.original_positions, factor)};
}

// Each pair has a factor of its own. Beyond the original context, a second list replaces them
// for all positions. No cache can follow that, so a server keeps to one of the lists.
Rope longrope(const RopeSettings& rope) {
  const auto frequencies_by = [&](std::string_view key) {
    const std::vector<double> factors = rope.scaling.numbers(key);
    if (factors.size() != rope.rotary_size / 2) {
      throw StartupError("config.json: RoPE's {} has {} entries, but {} pairs rotate", key,
                         factors.size(), rope.rotary_size / 2);
    }
    return rope.frequencies(
        [&](int pair) { return 1 / (static_cast<float>(factors[pair]) * rope.period(pair)); });
  };
  const double growth = std::max(rope.factor_or_ratio(), 1.0);
  const auto magnitude = static_cast<float>(rope.scaling.number(
      "attention_factor", std::sqrt(1 + std::log(growth) / std::log(rope.original_positions))));
  Rope scaled{{frequencies_by("short_factor"), magnitude}, rope.original_positions};
  if (rope.scaling.has("long_factor")) {
    scaled.long_frequencies = frequencies_by("long_factor");
    scaled.extended_context_tokens = rope.max_positions;
  }
  return scaled;
}

struct Scaling {
  std::string_view type;
  Rope (*apply)(const RopeSettings&);
};

// Dynamic scaling sets in only beyond the context.
constexpr Scaling kScalings[] = {
    {"default", unscaled}, {"linear", linear}, {"dynamic", unscaled},
    {"llama3", llama3},    {"yarn", yarn},     {"longrope", longrope},
};

const Scaling& find_scaling(const std::string& type) {
  std::vector<std::string> known;
  for (const Scaling& scaling : kScalings) {
    if (scaling.type == type) {
      return scaling;
    }
    known.emplace_back(scaling.type);
  }
  throw StartupError("config.json: rope_type \"{}\" is not supported; these are: {}", type,
                     join(known, ", "));
}

// Old configs have `rope_theta` and `rope_scaling` at the top. New ones have `rope_parameters`,
// either flat or with a section for each layer type; `rope_scaling` then spares sliding layers.
RopeSettings read_settings(const Config& config, std::string_view layer_type, int head_size) {
  const Config all = config.section("rope_parameters");
  const bool by_type = all.has(kFullAttention) || all.has(kSlidingAttention);
  const Config parameters = by_type ? all.section(layer_type) : all;
  const bool has_old_scaling = !config.section("rope_scaling").json().as_object().empty() &&
                               (!by_type || layer_type == kFullAttention);
  const Config scaling = has_old_scaling ? config.section("rope_scaling") : parameters;

  const auto number = [&](std::string_view key, double fallback) {
    return scaling.number(key, parameters.number(key, config.number(key, fallback)));
  };
  const double rotary_size = std::floor(head_size * number("partial_rotary_factor", 1));
  if (rotary_size < 2 || rotary_size > head_size || std::fmod(rotary_size, 2) != 0) {
    throw StartupError(
        "config.json: head_dim and partial_rotary_factor rotate {} of {} dimensions, which are not "
        "whole pairs within a head",
        rotary_size, head_size);
  }
  const int max_positions = config.size("max_position_embeddings");
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  return {
      .scaling = scaling,
      .theta = number("rope_theta", 10000),
      .rotary_size = static_cast<int>(rotary_size),
      .max_positions = max_positions,
      .original_positions = config.size(kOriginal, scaling.size(kOriginal, max_positions)),
  };
}

DualChunk read_dual_chunks(const Config& config, bool rotates_whole_heads) {
  constexpr std::string_view kKey = "dual_chunk_attention_config";
  if (!config.has(kKey)) {
    return {};
  }
  const Config chunks = config.section(kKey);
  const int size = chunks.size("chunk_size", 8192);
  const int local = chunks.integer("local_size", 1024);
  if (local < 0 || local >= size || size > 1 << 29 || !rotates_whole_heads) {
    throw StartupError(
        "config.json: {} needs a local_size below its chunk_size, and heads that rotate whole",
        kKey);
  }
  return {size - local, size, std::max(chunks.integer("original_max_position_embeddings", 0), 0)};
}

}  // namespace

RotarySpec Rope::spec_for(int served_tokens) const {
  RotarySpec chosen = spec;
  if (served_tokens > context_tokens && !long_frequencies.empty()) {
    chosen.frequencies = long_frequencies;
  }
  return chosen;
}

Rope read_rope(const Config& config, std::string_view layer_type, int head_size) {
  const RopeSettings settings = read_settings(config, layer_type, head_size);
  const std::string type =
      settings.scaling.text("rope_type", settings.scaling.text("type", "default"));
  Rope rope = find_scaling(type).apply(settings);
  rope.spec.chunks = read_dual_chunks(config, settings.rotary_size == head_size);
  if (const double rate = settings.scaling.number("mscale_all_dim", 0);
      rate != 0 && type != "default") {
    rope.all_dimension_scale = std::pow(yarn_growth(settings.factor_or_ratio(), rate), 2);
  }

  const auto is_usable = [](float value) { return std::isfinite(value) && value > 0; };
  if (!std::ranges::all_of(rope.spec.frequencies, is_usable) ||
      !std::ranges::all_of(rope.long_frequencies, is_usable) || !is_usable(rope.spec.magnitude)) {
    throw StartupError(
        "config.json: rope_theta {} and the RoPE scaling {} give rotations that are not finite and "
        "positive",
        settings.theta, settings.scaling.json().dump());
  }
  return rope;
}

}  // namespace sapwood

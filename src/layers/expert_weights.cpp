#include "layers/expert_weights.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>

namespace sapwood {
namespace {

// Part of a matrix, or of a tensor seen as one. Where it overhangs, it holds zeros.
struct Window {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
};

// Noise stays noise, so that a device can still draw it in place.
WeightSource other_noise(const WeightSource& source, RandomFill fill, Shape shape, uint64_t salt) {
  fill.seed = random_bits(fill.seed, salt);
  return WeightSource::from_noise(source.name, std::move(shape), fill);
}

WeightSource cut(const WeightSource& whole, const Window& window) {
  Shape shape = {window.rows, window.columns};
  if (whole.noise) {
    const uint64_t corner = window.first_row * whole.columns() + window.first_column;
    return other_noise(whole, *whole.noise, std::move(shape), corner);
  }
  const auto read = [whole, window](int64_t offset, std::span<std::byte> out) {
    const int64_t value_bytes = element_bytes(whole.dtype);
    const int64_t row_bytes = whole.columns() * value_bytes;
    // The window is made of runs that are contiguous in the whole: its rows, or all of it.
    const bool contiguous = window.columns == whole.columns() && window.first_column == 0;
    const int64_t run_bytes = (contiguous ? window.rows : 1) * window.columns * value_bytes;
    while (!out.empty()) {
      const int64_t row = window.first_row + offset / run_bytes;
      const int64_t start =
          row * row_bytes + window.first_column * value_bytes + offset % run_bytes;
      const int64_t end = (contiguous ? whole.rows() : std::min(row + 1, whole.rows())) * row_bytes;
      const int64_t bytes = std::min<int64_t>(out.size(), run_bytes - offset % run_bytes);
      const int64_t stored_bytes = std::clamp<int64_t>(end - start, 0, bytes);
      if (stored_bytes > 0) {
        whole.read(start, out.first(stored_bytes));
      }
      std::ranges::fill(out.subspan(stored_bytes, bytes - stored_bytes), std::byte{});
      out = out.subspan(bytes);
      offset += bytes;
    }
  };
  return {whole.name, whole.dtype, std::move(shape), read};
}

WeightSource cut_rows(const WeightSource& whole, int64_t index, int64_t rows) {
  return cut(whole, {.first_row = index * rows, .rows = rows, .columns = whole.columns()});
}

// The transpose of a matrix whose columns belong to `parts` parts in turn, one part after another.
// Any row of it needs all of the source, so it is kept from the first read until all has been read.
class Transpose {
 public:
  Transpose(WeightSource source, int parts) : source_(std::move(source)), parts_(parts) {}

  void read(int64_t offset, std::span<std::byte> out) {
    const std::lock_guard lock(mutex_);
    if (bytes_.empty()) {
      bytes_ = element_bytes(source_.dtype) == 2 ? transposed<2>() : transposed<4>();
      unread_bytes_ = static_cast<int64_t>(bytes_.size());
    }
    std::copy_n(bytes_.begin() + offset, out.size(), out.begin());
    unread_bytes_ -= static_cast<int64_t>(out.size());
    if (unread_bytes_ <= 0) {
      bytes_ = std::vector<std::byte>();
    }
  }

 private:
  template <int kValueBytes>
  std::vector<std::byte> transposed() const {
    constexpr int64_t kBandRows = 32;
    const int64_t rows = source_.rows();
    const int64_t columns = source_.columns();
    std::vector<std::byte> result(rows * columns * kValueBytes);
    std::vector<std::byte> band;
    for (int64_t first = 0; first < rows; first += kBandRows) {
      const int64_t count = std::min(kBandRows, rows - first);
      band.resize(count * columns * kValueBytes);
      source_.read(first * columns * kValueBytes, band);
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t target = column % parts_ * (columns / parts_) + column / parts_;
        for (int64_t row = 0; row < count; ++row) {
          std::memcpy(&result[(target * rows + first + row) * kValueBytes],
                      &band[(row * columns + column) * kValueBytes], kValueBytes);
        }
      }
    }
    return result;
  }

  WeightSource source_;
  int parts_;
  std::mutex mutex_;
  std::vector<std::byte> bytes_;
  int64_t unread_bytes_ = 0;
};

WeightSource transpose(const WeightSource& source, int parts) {
  Shape shape = {source.columns(), source.rows()};
  if (source.noise) {
    return other_noise(source, *source.noise, std::move(shape), 0);
  }
  const auto read = [shared = std::make_shared<Transpose>(source, parts)](
                        int64_t offset, std::span<std::byte> out) { shared->read(offset, out); };
  return {source.name, source.dtype, std::move(shape), read};
}

ExpertWeights find_apart(const Builder& builder, const MoeSettings& settings, int inner_width) {
  const auto projection = [&](const std::string& module) {
    return builder.at(module).weight("weight", {inner_width, settings.width},
                                     Sharding::by_outputs());
  };
  ExpertWeights expert;
  if (settings.activation.gated()) {
    expert.projections.push_back(projection(settings.names.gate));
  }
  expert.projections.push_back(projection(settings.names.up));
  expert.down = builder.at(settings.names.down)
                    .weight("weight", {settings.width, inner_width}, Sharding::by_inputs());
  return expert;
}

std::vector<ExpertWeights> find_stacked(const Builder& builder, const MoeSettings& settings) {
  const int count = settings.route.experts;
  const auto find = [&](std::string_view name, int outputs, int inputs, int parts) {
    const bool transposed = settings.biased_and_transposed;
    const Shape shape = transposed ? Shape{count, inputs, outputs} : Shape{count, outputs, inputs};
    const WeightSource whole = builder.weight(name, shape, Sharding::by_outputs());
    std::vector<WeightSource> matrices;
    for (int expert = 0; expert < count; ++expert) {
      const WeightSource stored = cut_rows(whole, expert, shape[1]);
      matrices.push_back(transposed ? transpose(stored, parts) : stored);
    }
    return matrices;
  };
  const int parts = settings.activation.projections();
  const auto projections = find(parts == 2 ? "gate_up_proj" : "up_proj",
                                parts * settings.inner_width, settings.width, parts);
  const auto downs = find("down_proj", settings.width, settings.inner_width, 1);

  std::vector<ExpertWeights> experts(count);
  for (int expert = 0; expert < count; ++expert) {
    for (int part = 0; part < parts; ++part) {
      experts[expert].projections.push_back(
          cut_rows(projections[expert], part, settings.inner_width));
    }
    experts[expert].down = downs[expert];
  }
  return experts;
}

ExpertWeights part_of(const ExpertWeights& whole, int part, int64_t inner_width) {
  ExpertWeights expert{.down = cut(whole.down, {.rows = whole.down.rows(),
                                                .first_column = part * inner_width,
                                                .columns = inner_width})};
  for (const WeightSource& projection : whole.projections) {
    expert.projections.push_back(cut_rows(projection, part, inner_width));
  }
  return expert;
}

}  // namespace

std::vector<ExpertWeights> find_experts(const Builder& builder, const MoeSettings& settings) {
  const Builder routed = builder.at("experts");
  std::vector<ExpertWeights> experts;
  if (settings.biased_and_transposed || routed.has("down_proj")) {
    experts = find_stacked(routed, settings);
  } else {
    for (int expert = 0; expert < settings.route.experts; ++expert) {
      experts.push_back(
          find_apart(routed.at(std::to_string(expert)), settings, settings.inner_width));
    }
  }
  if (settings.shared_width > 0) {
    const ExpertWeights shared =
        find_apart(builder.at(settings.names.shared), settings, settings.shared_width);
    for (int part = 0; part < settings.shared_parts(); ++part) {
      experts.push_back(part_of(shared, part, settings.inner_width));
    }
  }
  return experts;
}

const float* load_projection_bias(const Builder& builder, const MoeSettings& settings) {
  const int64_t columns = int64_t{2} * settings.inner_width;
  const std::vector<float> stored =
      builder
          .weight("experts.gate_up_proj_bias", {settings.route.experts, columns},
                  Sharding::by_outputs())
          .to_floats();
  std::vector<float> bias(stored.size());
  for (int64_t index = 0; index < stored.size(); ++index) {
    const int64_t column = index % columns;
    bias[index - column + column % 2 * settings.inner_width + column / 2] = stored[index];
  }
  return builder.load(bias);
}

const float* load_down_bias(const Builder& builder, const MoeSettings& settings) {
  const Shape shape = {settings.route.experts, settings.width};
  return builder.load(
      builder.weight("experts.down_proj_bias", shape, Sharding::by_outputs()).to_floats());
}

}  // namespace sapwood

#include "checkpoint/schemes/checkpoints.h"

#include <algorithm>
#include <array>

#include "format/quantizer.h"
#include "format/random_weight.h"
#include "format/weight_views.h"

namespace sapwood {
namespace {

// No producer makes ragged groups, nor rows that kernels cannot take in whole vectors.
std::optional<WeightFormat> format_to_make(const Scheme& scheme, const std::string& name,
                                           const Shape& shape) {
  constexpr int kVectorColumns = 16;
  const std::optional<WeightFormat> format =
      shape.size() < 2 ? std::nullopt : scheme.announced_format(name, shape);
  const bool fits = format && shape.back() % kVectorColumns == 0 &&
                    (format->scales.columns > 32 ||
                     shape.back() % format->scales.block_columns(shape.back()) == 0);
  return fits ? format : std::nullopt;
}

// Each part of each expert, where an expert's rows belong to the parts in turn.
std::vector<WeightSource> deal_rows(const WeightSource& whole, int parts) {
  const int64_t outputs = whole.shape[1];
  std::vector<WeightSource> matrices;
  for (int64_t expert = 0; expert < whole.shape[0]; ++expert) {
    const WeightSource matrix = cut_rows(whole, expert * outputs, outputs);
    for (int part = 0; part < parts; ++part) {
      std::vector<int> rows(outputs / parts);
      std::ranges::generate(rows, [&, row = 0]() mutable { return row++ * parts + part; });
      matrices.push_back(parts == 1 ? matrix : pick(matrix, rows));
    }
  }
  return matrices;
}

class SchemeCheckpoint final : public Checkpoint {
 public:
  SchemeCheckpoint(std::unique_ptr<SafetensorsFiles> files, std::shared_ptr<const Scheme> scheme,
                   bool quantizes)
      : files_(std::move(files)), scheme_(std::move(scheme)), quantizes_(quantizes) {}

  bool has(const std::string& name) const override {
    const StoredWeight stored(*files_, cache_, name, {});
    return std::ranges::any_of(std::array{"weight", "qweight", "weight_packed", "weight_blocks"},
                               [&](const char* key) { return stored.has(key); });
  }

  std::vector<std::shared_ptr<const File>> files() const override { return files_->files(); }

  std::vector<int64_t> integers(const std::string& name, int64_t count) const override {
    return files_->integers(name, count);
  }

  WeightSource weight(const std::string& name, const Shape& shape) const override {
    if (std::optional<WeightSource> source = read(name, shape)) {
      return *std::move(source);
    }
    return quantize_if_asked(files_->weight(name, shape), shape);
  }

  std::vector<WeightSource> transposed_experts(const std::string& name, const Shape& shape,
                                               int parts) const override {
    if (!files_->has(name)) {
      if (const std::optional<WeightSource> source = read(name, shape)) {
        return deal_rows(*source, parts);
      }
    }
    std::vector<WeightSource> matrices = files_->transposed_experts(name, shape, parts);
    for (WeightSource& matrix : matrices) {
      matrix = quantize_if_asked(matrix, shape);
    }
    return matrices;
  }

 private:
  std::optional<WeightSource> read(const std::string& name, const Shape& shape) const {
    std::optional<QuantizedWeight> weight =
        shape.size() < 2 ? std::nullopt : scheme_->read({*files_, cache_, name, shape});
    if (!weight) {
      return std::nullopt;
    }
    return WeightSource::from_quantized(name, shape, *std::move(weight));
  }

  WeightSource quantize_if_asked(const WeightSource& source, const Shape& stored_shape) const {
    const std::optional<WeightFormat> format =
        quantizes_ ? format_to_make(*scheme_, source.name, stored_shape) : std::nullopt;
    return format ? quantize(source, *format) : source;
  }

  std::unique_ptr<SafetensorsFiles> files_;
  std::shared_ptr<const Scheme> scheme_;
  bool quantizes_;
  std::shared_ptr<TensorCache> cache_ = std::make_shared<TensorCache>();
};

class SchemeNoise final : public Checkpoint {
 public:
  SchemeNoise(std::shared_ptr<const Scheme> scheme, uint64_t seed)
      : plain_(open_dummy(seed)), scheme_(std::move(scheme)) {}

  bool has(const std::string& name) const override { return plain_->has(name); }
  std::vector<std::shared_ptr<const File>> files() const override { return {}; }

  WeightSource weight(const std::string& name, const Shape& shape) const override {
    return redraw(plain_->weight(name, shape), shape);
  }

  std::vector<WeightSource> transposed_experts(const std::string& name, const Shape& shape,
                                               int parts) const override {
    std::vector<WeightSource> matrices = plain_->transposed_experts(name, shape, parts);
    for (WeightSource& matrix : matrices) {
      matrix = redraw(matrix, shape);
    }
    return matrices;
  }

 private:
  WeightSource redraw(const WeightSource& plain, const Shape& stored_shape) const {
    const std::optional<WeightFormat> format = format_to_make(*scheme_, plain.name, stored_shape);
    return format && plain.noise
               ? random_weight(plain.name, plain.shape, *format, plain.noise->seed)
               : plain;
  }

  std::unique_ptr<Checkpoint> plain_;
  std::shared_ptr<const Scheme> scheme_;
};

}  // namespace

std::unique_ptr<Checkpoint> read_with_scheme(std::unique_ptr<SafetensorsFiles> files,
                                             std::shared_ptr<const Scheme> scheme, bool quantizes) {
  return std::make_unique<SchemeCheckpoint>(std::move(files), std::move(scheme), quantizes);
}

std::unique_ptr<Checkpoint> draw_with_scheme(std::shared_ptr<const Scheme> scheme, uint64_t seed) {
  return std::make_unique<SchemeNoise>(std::move(scheme), seed);
}

}  // namespace sapwood

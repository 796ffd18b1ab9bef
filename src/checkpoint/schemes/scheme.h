// A way to store quantized weights in safetensors. Each has one file in this folder.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/schemes/stored_weight.h"

namespace sapwood {

class Scheme {
 public:
  virtual ~Scheme() = default;

  // The format that the settings announce for a matrix, or none if they leave it plain. It is all
  // that plans, dummy weights and quantizing while loading go by.
  virtual std::optional<WeightFormat> announced_format(const std::string& name,
                                                       const Shape& shape) const = 0;

  // Null for a weight that is stored plain. The tensors decide that, whatever the skip lists say.
  virtual std::optional<QuantizedWeight> read(const StoredWeight& stored) const = 0;
};

// Whether producers quantize a weight unless told not to: a projection of a layer or its experts,
// but no embedding, head or router.
bool is_projection(std::string_view name, const Shape& shape);
bool is_routed_expert(std::string_view name);

// Each throws a StartupError for settings that it cannot follow.
namespace schemes {

std::shared_ptr<const Scheme> awq(const Config& settings);
std::shared_ptr<const Scheme> bitsandbytes(const Config& settings);
std::shared_ptr<const Scheme> blockwise_int8(const Config& settings);
std::shared_ptr<const Scheme> compressed_tensors(const Config& settings);
std::shared_ptr<const Scheme> experts_int8(const Config& settings);
std::shared_ptr<const Scheme> fbgemm_fp8(const Config& settings);
std::shared_ptr<const Scheme> fp8(const Config& settings);
std::shared_ptr<const Scheme> gguf(const Config& settings);
std::shared_ptr<const Scheme> gptq(const Config& settings);
std::shared_ptr<const Scheme> modelopt(const Config& settings);
std::shared_ptr<const Scheme> mxfp4(const Config& settings);
std::shared_ptr<const Scheme> qoq(const Config& settings);
std::shared_ptr<const Scheme> quark(const Config& settings);
std::shared_ptr<const Scheme> w4afp8(const Config& settings);
std::shared_ptr<const Scheme> w8a8_fp8(const Config& settings);
std::shared_ptr<const Scheme> w8a8_int8(const Config& settings);

// Announces one of `named_formats` for dummy weights, and reads nothing.
std::shared_ptr<const Scheme> named(std::string_view name);

}  // namespace schemes
}  // namespace sapwood

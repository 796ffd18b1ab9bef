// Random weights for benchmarks. They are never all zero, because multiplying zeros draws less
// power and so runs at a higher clock than any real model would.
#include <cmath>

#include "checkpoint/checkpoint.h"

namespace sapwood {
namespace {

class DummyCheckpoint final : public Checkpoint {
 public:
  explicit DummyCheckpoint(uint64_t seed) : seed_(seed) {}

  bool has(const std::string& /*name*/) const override { return false; }

  WeightSource weight(const std::string& name, const Shape& shape) const override {
    RandomFill fill{.seed = seed_, .mean = 0, .spread = 0.1F};
    for (const unsigned char letter : name) {
      fill.seed = random_bits(fill.seed, letter);
    }
    if (shape.size() > 1) {
      // A variance of 1 / fan-in, so that a product is about as large as its input.
      fill.spread = std::sqrt(3.0F / static_cast<float>(shape.back()));
    } else if (!name.ends_with("bias")) {
      fill.mean = 1;  // the gain of a norm
    }
    return WeightSource::from_noise(name, shape, fill);
  }

  std::vector<std::shared_ptr<const File>> files() const override { return {}; }

 private:
  uint64_t seed_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_dummy(uint64_t seed) {
  return std::make_unique<DummyCheckpoint>(seed);
}

}  // namespace sapwood

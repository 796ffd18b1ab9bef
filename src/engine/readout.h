// What turns a pooled hidden state into an embedding or into logits. That is little work, once for
// each text, so it runs in float32 on the thread that writes the reply.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace sapwood {

class Checkpoint;
struct Embedder;
enum class Squash : uint8_t;

// Immutable, and safe to use from many threads.
class Readout {
 public:
  // Throws a StartupError. With `is_dummy`, layers that have their own files take noise too.
  Readout(const Embedder& embedder, const Checkpoint& checkpoint, bool is_dummy);

  int outputs() const { return outputs_; }
  const std::vector<std::string>& labels() const { return labels_; }  // empty for an embedder
  bool lowercases() const { return lowercases_; }

  // The first `dimensions` outputs. Where the model normalizes, those have a length of 1.
  std::vector<float> operator()(std::span<const float> pooled, int dimensions) const;

  // A reranker's score.
  float relevance(std::span<const float> pooled) const;

 private:
  struct Layer {
    // [inputs, outputs], so that the sums are independent of each other.
    std::vector<float> weights;
    std::vector<float> bias;
    Squash squash;
  };

  int outputs_;
  std::vector<Layer> layers_;
  bool normalizes_;
  bool lowercases_;
  std::vector<std::string> labels_;
  Squash relevance_;
};

}  // namespace sapwood

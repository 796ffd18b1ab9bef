// How a model sees: a transformer over patches, whose cells of neighbouring patches each become the
// embedding of one token. A family fills this in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/id.h"
#include "ops/encoder.h"
#include "ops/vision.h"

namespace sapwood {

struct TowerNames {
  // The first that has the patch embedding is taken. Other names are within it.
  std::vector<std::string> trunks;
  std::string patch_embedding;
  std::string grid_embedding;
  std::string blocks;

  // Within a block. Several modules of one product are stacked.
  std::string attention_norm = "norm1";
  std::vector<std::string> qkv = {"attn.qkv"};
  std::string attention_output = "attn.proj";
  std::string mlp_norm = "norm2";
  std::vector<std::string> up = {"mlp.fc1"};  // two: a SiLU gate, and what it gates
  std::string down = "mlp.fc2";
};

// Turns the patches of a cell into a token's features. Names are within the tower's trunk.
struct MergerSettings {
  int after_blocks = 0;
  std::string norm;
  bool norms_cells = false;  // or else each patch
  std::string hidden;        // a layer with GELU, if any
  std::string output;
  bool bias = true;
  bool outside_trunk = false;  // of `output`
};

struct VisionSettings {
  enum class Processor : uint8_t { kQwen2Vl, kIdefics3 };

  Processor processor = Processor::kQwen2Vl;
  TokenId image_token = 0;
  TowerNames names;

  PatchFormat patch;
  bool reads_video = false;  // so that the patch embedding has an axis of frames
  bool patch_bias = false;
  int cell_side = 0;  // in patches
  int grid_side = 0;  // of the learned embeddings of places; 0: there are none

  int blocks = 0;
  int width = 0;
  int inner_width = 0;
  int heads = 0;
  bool rms_norms = false;
  float epsilon = 1e-6F;
  Nonlinearity nonlinearity = Nonlinearity::kGelu;
  double rope_theta = 0;  // 0: nothing rotates
  int window_side = 0;    // in cells; 0: every block attends to the whole picture
  std::vector<int> whole_blocks;

  // The first gives embeddings. Number n adds to the decoder's stream after n layers.
  std::vector<MergerSettings> mergers;
  int output_width = 0;
  std::optional<RotaryAxes> text_axes;  // if the decoder's positions have three

  // From the image processor, like the patch's scales and offsets.
  int max_picture_tokens = 0;
  int max_picture_bytes_per_token = 0;

  int cell_patches() const { return cell_side * cell_side; }
  int feature_width() const { return output_width * static_cast<int>(mergers.size()); }
};

}  // namespace sapwood

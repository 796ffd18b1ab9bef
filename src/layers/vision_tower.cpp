#include "layers/vision_tower.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "format/weight_views.h"
#include "layers/norm.h"

namespace sapwood {
namespace {

// Widths that no config ties to a head, such as 3420, get zeros up to a multiple of this.
constexpr int kAlignmentColumns = 8;

int aligned(int width) {
  return round_up(width, kAlignmentColumns);
}

struct Pass {
  Arena& arena;
  DType activation_dtype;
  const EncoderOps& ops;

  Tensor activations(int rows, int columns) const {
    return arena.allocate(activation_dtype, rows, columns);
  }

  template <class BoundOp, class... Arguments>
  void run(const BoundOp& op, const Arguments&... arguments) const {
    if (!arena.only_measures()) {
      op.run(arguments...);
    }
  }
};

std::vector<float> read_vector(const Builder& module, std::string_view name, int width) {
  return module.weight(name, {width}, Sharding::replicated()).to_floats();
}

struct ProjectionSettings {
  std::vector<std::string> modules;
  Shape inputs;  // several dimensions for a convolution
  int outputs = 0;
  bool bias = true;
  bool pads_inputs = false;
  bool pads_outputs = false;  // of each module
};

// Never quantized: a tower's products have many rows, and its widths often fit no block of codes.
class Projection {
 public:
  Projection(const Builder& builder, const ProjectionSettings& settings, int max_rows) {
    Shape shape = settings.inputs;
    shape.insert(shape.begin(), settings.outputs);
    const int rows = settings.pads_outputs ? aligned(settings.outputs) : settings.outputs;
    MatrixSpec matrix;
    std::vector<float> bias;
    for (const std::string& module : settings.modules) {
      WeightSource part =
          dequantized(builder.at(module).weight("weight", shape, Sharding::replicated()));
      const auto inputs = static_cast<int>(part.elements() / settings.outputs);
      const int columns = settings.pads_inputs ? aligned(inputs) : inputs;
      part.shape = {settings.outputs, inputs};
      const bool is_padded = rows != settings.outputs || columns != inputs;
      matrix.parts.push_back(is_padded ? cut(part, {.rows = rows, .columns = columns}) : part);
      if (settings.bias) {
        std::ranges::copy(read_vector(builder.at(module), "bias", settings.outputs),
                          std::back_inserter(bias));
        bias.resize(matrix.rows());
      }
    }
    outputs_ = matrix.rows();
    op_ = builder.bind_linear(
        {builder.load(matrix), bias.empty() ? nullptr : builder.load(bias), max_rows},
        format("vision {} -> {}", matrix.inputs(), outputs_));
  }

  Tensor operator()(const Pass& pass, Tensor input) const {
    const Tensor output = pass.activations(input.rows, outputs_);
    write(pass, input, output, /*accumulate=*/false);
    return output;
  }

  void write(const Pass& pass, Tensor input, Tensor output, bool accumulate) const {
    pass.run(*op_, LinearArguments{.input = input, .output = output, .accumulate = accumulate});
  }

 private:
  std::unique_ptr<LinearOp> op_;
  int outputs_ = 0;
};

class TowerNorm {
 public:
  TowerNorm(const Builder& module, const VisionSettings& settings, int width)
      : norm_(load_norm(module, {width, settings.epsilon})),
        bias_(settings.rms_norms ? nullptr : module.load(read_vector(module, "bias", width))),
        rms_(settings.rms_norms ? module.bind_norm(width) : nullptr) {}

  Tensor operator()(const Pass& pass, Tensor rows) const {
    const Tensor output = pass.activations(rows.rows, rows.columns);
    if (rms_) {
      pass.run(*rms_, norm_, rows, output, /*accumulate=*/false);
    } else {
      pass.run(pass.ops, LayerNormArguments{{norm_.scale, bias_, norm_.epsilon}, rows, output});
    }
    return output;
  }

 private:
  Norm norm_;
  const float* bias_;
  std::unique_ptr<NormOp> rms_;
};

class TowerBlock {
 public:
  TowerBlock(const Builder& builder, const VisionSettings& settings, int patches)
      : TowerBlock(builder, settings, settings.names, settings.width, patches) {}

  void attend(const Pass& pass, Tensor stream, Segments segments, Tensor angles) const {
    const Tensor normed = attention_norm_(pass, stream);
    const Tensor attended = normed;  // free once the projections have read it
    pass.run(pass.ops, SegmentAttentionArguments{segments, qkv_(pass, normed), attended, angles});
    attention_output_.write(pass, attended, stream, /*accumulate=*/true);
  }

  void feed_forward(const Pass& pass, Tensor stream) const {
    const Tensor projected = up_(pass, mlp_norm_(pass, stream));
    const Tensor inner = gate_ ? pass.activations(stream.rows, projected.columns / 2) : projected;
    if (gate_) {
      pass.run(*gate_, projected, inner);
    } else {
      pass.run(pass.ops, NonlinearityArguments{nonlinearity_, inner});
    }
    down_.write(pass, inner, stream, /*accumulate=*/true);
  }

 private:
  TowerBlock(const Builder& builder, const VisionSettings& settings, const TowerNames& names,
             int width, int patches)
      : attention_norm_(builder.at(names.attention_norm), settings, width),
        qkv_(builder, {names.qkv, {width}, names.qkv.size() == 1 ? 3 * width : width}, patches),
        attention_output_(builder, {{names.attention_output}, {width}, width}, patches),
        mlp_norm_(builder.at(names.mlp_norm), settings, width),
        up_(builder,
            {.modules = names.up,
             .inputs = {width},
             .outputs = settings.inner_width,
             .pads_outputs = true},
            patches),
        gate_(names.up.size() == 2 ? builder.bind_activation({}) : nullptr),
        nonlinearity_(settings.nonlinearity),
        down_(builder,
              {.modules = {names.down},
               .inputs = {settings.inner_width},
               .outputs = width,
               .pads_inputs = true},
              patches) {}

  TowerNorm attention_norm_;
  Projection qkv_;
  Projection attention_output_;
  TowerNorm mlp_norm_;
  Projection up_;
  std::unique_ptr<ActivationOp> gate_;
  Nonlinearity nonlinearity_;
  Projection down_;
};

class Merger {
 public:
  Merger(const Builder& root, const Builder& trunk, const VisionSettings& tower,
         const MergerSettings& settings, int cells)
      : cell_patches_(tower.cell_patches()),
        cell_width_(tower.width * cell_patches_),
        norms_cells_(settings.norms_cells),
        norm_(trunk.at(settings.norm), tower, norms_cells_ ? cell_width_ : tower.width),
        output_(settings.outside_trunk ? root : trunk,
                {{settings.output}, {cell_width_}, tower.output_width, settings.bias}, cells) {
    if (!settings.hidden.empty()) {
      hidden_.emplace(trunk, ProjectionSettings{{settings.hidden}, {cell_width_}, cell_width_},
                      cells);
    }
  }

  Tensor operator()(const Pass& pass, Tensor stream) const {
    const auto by_cell = [&](Tensor rows) {
      return Tensor::dense(rows.data, rows.dtype, rows.rows / cell_patches_, cell_width_);
    };
    Tensor cells = norms_cells_ ? norm_(pass, by_cell(stream)) : by_cell(norm_(pass, stream));
    if (hidden_) {
      cells = (*hidden_)(pass, cells);
      pass.run(pass.ops, NonlinearityArguments{Nonlinearity::kGelu, cells});
    }
    return output_(pass, cells);
  }

 private:
  int cell_patches_;
  int cell_width_;
  bool norms_cells_;
  TowerNorm norm_;
  std::optional<Projection> hidden_;
  Projection output_;
};

Builder find_trunk(const Builder& root, const TowerNames& names) {
  const auto found = std::ranges::find_if(names.trunks, [&](const std::string& trunk) {
    return root.at(trunk).at(names.patch_embedding).has("weight");
  });
  return root.at(found == names.trunks.end() ? names.trunks.front() : *found);
}

ProjectionSettings patch_embedding(const VisionSettings& settings) {
  Shape inputs = {PatchFormat::kChannels, settings.patch.side, settings.patch.side};
  if (settings.reads_video) {
    inputs.insert(inputs.begin() + 1, settings.patch.frames);
  }
  return {.modules = {settings.names.patch_embedding},
          .inputs = inputs,
          .outputs = settings.width,
          .bias = settings.patch_bias,
          .pads_inputs = true};
}

// Half of a head's pairs turn with the patch's row, and half with its column.
std::vector<float> axial_frequencies(double theta, int head_size) {
  const int axis_pairs = head_size / 4;
  std::vector<float> frequencies(size_t{2} * axis_pairs);
  for (int pair = 0; pair < 2 * axis_pairs; ++pair) {
    frequencies[pair] =
        static_cast<float>(std::pow(theta, -1.0 * (pair % axis_pairs) / axis_pairs));
  }
  return frequencies;
}

class PatchTransformer final : public VisionTower {
 public:
  PatchTransformer(const Builder& root, const Builder& trunk, const VisionSettings& settings,
                   int patches, const VisionOp& op, DType activation_dtype)
      : settings_(settings),
        head_size_(settings.width / settings.heads),
        activation_dtype_(activation_dtype),
        op_(op),
        ops_(trunk.bind_encoder_ops(
            {settings.heads, head_size_, static_cast<float>(1 / std::sqrt(head_size_)), patches})),
        patch_embedding_(trunk, patch_embedding(settings), patches) {
    if (const int places = settings.grid_side * settings.grid_side; places > 0) {
      const float* table =
          trunk.load(trunk.at(settings.names.grid_embedding)
                         .weight("weight", {places, settings.width}, Sharding::replicated())
                         .to_floats());
      grid_ = Tensor::dense(const_cast<float*>(table), DType::kF32, places, settings.width);
    }
    if (settings.rope_theta > 0) {
      frequencies_ = trunk.load(axial_frequencies(settings.rope_theta, head_size_));
    }
    for (int block = 0; block < settings.blocks; ++block) {
      blocks_.emplace_back(trunk.at(format("{}.{}", settings.names.blocks, block)), settings,
                           patches);
    }
    for (const MergerSettings& merger : settings.mergers) {
      mergers_.emplace_back(root, trunk, settings, merger, patches / settings.cell_patches());
    }
  }

  void forward(Arena& arena, const TowerInput& input, const Sink& sink) const override {
    const Pass pass{arena, activation_dtype_, *ops_};
    const Tensor angles = rotate(pass, input);
    const Tensor stream = arena.allocate(DType::kF32, input.patch_count, settings_.width);
    const int64_t kept_bytes = arena.used_bytes();
    embed(pass, input, stream);
    for (int block = 0; block < settings_.blocks; ++block) {
      const bool is_whole =
          settings_.window_side == 0 || std::ranges::count(settings_.whole_blocks, block) > 0;
      arena.rewind(kept_bytes);
      blocks_[block].attend(pass, stream, is_whole ? input.pictures : input.windows, angles);
      arena.rewind(kept_bytes);
      blocks_[block].feed_forward(pass, stream);
      for (int merger = 0; merger < std::ssize(mergers_); ++merger) {
        if (settings_.mergers[merger].after_blocks == block + 1) {
          arena.rewind(kept_bytes);
          sink(merger, mergers_[merger](pass, stream));
        }
      }
    }
  }

 private:
  Tensor rotate(const Pass& pass, const TowerInput& input) const {
    if (settings_.rope_theta == 0) {
      return {};
    }
    const Tensor angles = pass.arena.allocate(DType::kF32, input.patch_count, head_size_);
    pass.run(op_, TurnAxes{.axes = {{0, head_size_ / 4, head_size_ / 4}},
                           .frequencies = frequencies_,
                           .coordinates = input.coordinates,
                           .angles = angles});
    return angles;
  }

  void embed(const Pass& pass, const TowerInput& input, Tensor stream) const {
    const Tensor values = pass.activations(stream.rows, aligned(settings_.patch.values()));
    pass.run(op_, CutPatches{settings_.patch, input.pixels, input.patches, values});
    patch_embedding_.write(pass, values, stream, /*accumulate=*/false);
    if (grid_.rows > 0) {
      pass.run(op_, AddGridEmbeddings{grid_, settings_.grid_side, input.patches, input.coordinates,
                                      stream});
    }
  }

  VisionSettings settings_;
  int head_size_;
  DType activation_dtype_;
  const VisionOp& op_;
  std::unique_ptr<EncoderOps> ops_;
  Projection patch_embedding_;
  Tensor grid_;  // only read
  const float* frequencies_ = nullptr;
  std::vector<TowerBlock> blocks_;
  std::vector<Merger> mergers_;
};

}  // namespace

std::unique_ptr<VisionTower> VisionTower::load(const Builder& root, const VisionSettings& settings,
                                               int max_patches, const VisionOp& op,
                                               DType activation_dtype) {
  return std::make_unique<PatchTransformer>(root, find_trunk(root, settings.names), settings,
                                            max_patches, op, activation_dtype);
}

}  // namespace sapwood

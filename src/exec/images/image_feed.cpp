#include "exec/images/image_feed.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace sapwood {
namespace {

// The shifts come first, so that they have the same address in every message.
struct Message {
  Message(Arena arena, size_t slots, size_t tokens, size_t picture_tokens)
      : shifts(arena.allocate<int32_t>(static_cast<int64_t>(slots))),
        coordinates(arena.allocate<Coordinates>(static_cast<int64_t>(tokens))),
        picture_rows(arena.allocate<int32_t>(static_cast<int64_t>(picture_tokens))),
        bytes(arena.used_bytes()) {}

  int32_t* shifts;
  Coordinates* coordinates;
  int32_t* picture_rows;
  int64_t bytes;
};

void check_axes(const RotaryAxes& axes, const RotarySpec& spec) {
  const auto pairs = static_cast<int>(spec.frequencies.size());
  if (!axes.interleaved && std::reduce(axes.pairs.begin(), axes.pairs.end()) != pairs) {
    throw StartupError("config.json: mrope_section must add up to the {} pairs of a head", pairs);
  }
  if (spec.chunks.rotations() > 1) {
    throw StartupError("dual-chunk attention cannot place images; serve with --disable-images");
  }
}

}  // namespace

struct ImageFeed::Layout {
  int tokens = 0;
  bool changes_shifts = false;
  std::vector<Coordinates> coordinates{};  // of all tokens, or of none
  std::vector<PicturePiece> pieces{};
  std::vector<int32_t> picture_rows{};
};

ImageFeed::ImageFeed(Backend& backend, const Builder& builder, Assembly& assembly,
                     VisionSettings settings, int first_layer)
    : backend_(backend),
      settings_(std::move(settings)),
      step_tokens_(builder.limits().step_tokens),
      op_(backend.bind_vision()) {
  if (first_layer == 0 || first_layer + 1 < std::ssize(settings_.mergers)) {
    encoder_.emplace(backend, builder, settings_, *op_);
  }
  assembly.ops.push_back({"images", op_.get()});
  if (settings_.text_axes) {
    for (const Assembly::Rotary& rotary : assembly.rotaries) {
      check_axes(*settings_.text_axes, rotary.spec);
      rotaries_.push_back(
          {*settings_.text_axes, builder.load(rotary.spec.frequencies), rotary.spec.magnitude});
    }
  }
}

void ImageFeed::allocate(MemoryPlan& memory, int slots, std::optional<int> cache_tokens) {
  if (encoder_) {
    encoder_->allocate(memory, cache_tokens);
    const DType dtype = backend_.activation_dtype();
    const int width = settings_.feature_width();
    feature_memory_ =
        memory.allocate("image features", int64_t{step_tokens_} * width * element_bytes(dtype));
    features_ = Tensor::dense(feature_memory_.buffer.get(), dtype, step_tokens_, width);
  }

  shifts_.resize(slots);
  courier_.emplace(backend_, memory, "image positions",
                   Message(Arena(), slots, step_tokens_, step_tokens_).bytes);
  for (TurnAxes& rotary : rotaries_) {
    rotary.slot_shifts = Message(courier_->destination(), slots, 0, 0).shifts;
  }
}

void ImageFeed::forget() {
  if (encoder_) {
    encoder_->forget();
  }
  are_shifts_stale_ = true;
}

void ImageFeed::attach(RequestId request, const PromptPictures& pictures) {
  attached_[request.value] = &pictures;
}

// A slot's new tenant always begins with known tokens, and so sets its shift.
void ImageFeed::open(const StepPlan& plan, const PackedStep& packed) {
  const PromptPictures none;
  Layout layout{.tokens = packed.sizes().shape.tokens,
                .changes_shifts = std::exchange(are_shifts_stale_, false)};
  for (const int index : packed.order()) {
    const StepRow& row = plan.rows[index];
    if (row.token_count == 0) {
      continue;
    }
    const auto found = attached_.find(row.request.value);
    const PromptPictures& pictures = found == attached_.end() ? none : *found->second;
    if (encoder_) {
      place_pieces(row, packed.first_token_of(index), pictures, layout);
    }
    if (settings_.text_axes) {
      place_coordinates(row, packed.first_token_of(index), pictures, layout);
    }
  }
  if (!layout.pieces.empty()) {
    encoder_->fetch(layout.pieces, features_);
  }
  if (layout.changes_shifts || !layout.coordinates.empty() || !layout.pieces.empty()) {
    send(layout);
  }
  attached_.clear();
}

void ImageFeed::close() {
  coordinates_ = nullptr;
  picture_tokens_.clear();
}

void ImageFeed::place_pieces(const StepRow& row, int first_token, const PromptPictures& pictures,
                             Layout& layout) const {
  for (const PlacedPicture& placed : pictures) {
    const int start = std::max(placed.start, row.start);
    const int end = std::min(placed.end(), row.start + row.token_count);
    if (start < end) {
      layout.pieces.push_back({placed.picture.get(), start - placed.start, end - start});
    }
    for (int position = start; position < end; ++position) {
      layout.picture_rows.push_back(first_token + position - row.start);
    }
  }
}

// A picture's tokens share one moment and spread out from it. Text resumes beyond the longer side.
void ImageFeed::place_coordinates(const StepRow& row, int first_token,
                                  const PromptPictures& pictures, Layout& layout) {
  constexpr int32_t kNone = TurnAxes::kNoCoordinate;
  int position = row.start;
  int shift = 0;
  for (const PlacedPicture& placed : pictures) {
    const Picture& picture = *placed.picture;
    for (; position < std::min(placed.end(), row.start + row.token_count); ++position) {
      const int cell = std::max(position - placed.start, 0);
      const int moment = std::min(position, placed.start) + shift;
      layout.coordinates.resize(layout.tokens, {kNone, kNone, kNone});
      layout.coordinates[first_token + position - row.start] = {
          moment, moment + cell / picture.columns, moment + cell % picture.columns};
    }
    shift += std::max(picture.rows, picture.columns) - picture.tokens();
  }
  layout.changes_shifts |= std::exchange(shifts_[row.slot.value], shift) != shift;
}

void ImageFeed::send(const Layout& layout) {
  const auto lay_out = [&](Arena arena) {
    return Message(arena, shifts_.size(), layout.coordinates.size(), layout.picture_rows.size());
  };
  const Message staged = lay_out(courier_->open());
  std::ranges::copy(shifts_, staged.shifts);
  std::ranges::copy(layout.coordinates, staged.coordinates);
  std::ranges::copy(layout.picture_rows, staged.picture_rows);

  const Message sent = lay_out(courier_->send(staged.bytes));
  coordinates_ = layout.coordinates.empty() ? nullptr : sent.coordinates;
  picture_rows_ = sent.picture_rows;
  picture_tokens_ = layout.picture_rows;
}

bool ImageFeed::rotate(RotaryId rotary, const Batch& batch, int first_token, Tensor angles) const {
  if (rotary.value >= std::ssize(rotaries_)) {
    return false;
  }
  TurnAxes task = rotaries_[rotary.value];
  task.coordinates = coordinates_ != nullptr ? coordinates_ + first_token : nullptr;
  task.positions = batch.positions;
  task.token_slots = batch.token_slots;
  task.angles = angles;
  op_->run(task);
  return true;
}

void ImageFeed::insert(int layers_done, int first_token, Tensor stream) const {
  const auto pictured_before = [this](int token) {
    return static_cast<int>(std::ranges::lower_bound(picture_tokens_, token) -
                            picture_tokens_.begin());
  };
  const int first = pictured_before(first_token);
  const int count = pictured_before(first_token + stream.rows) - first;
  if (count == 0 || layers_done >= std::ssize(settings_.mergers)) {
    return;
  }
  stream.data = stream.row(-first_token);  // since the rows are numbered in the whole step
  stream.rows += first_token;
  op_->run(MoveRows{.count = count,
                    .source = features_.row_range(first, count)
                                  .column_range(layers_done * stream.columns, stream.columns),
                    .target = stream,
                    .target_rows = picture_rows_ + first,
                    .accumulate = layers_done > 0});
}

}  // namespace sapwood

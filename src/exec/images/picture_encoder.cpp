#include "exec/images/picture_encoder.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/log.h"

namespace sapwood {
namespace {

// Small pictures share a pass up to this size, at which products are as efficient as they get.
constexpr int kLeastPassPatches = 16384;
constexpr int kLeastCacheTokens = 8192;

struct Cell {
  int row = 0;
  int column = 0;
};

// A picture's windows, each as its cells line by line. A side of 0 makes it one window.
std::vector<std::vector<Cell>> list_windows(const Picture& picture, int window_side) {
  const int side = window_side > 0 ? window_side : std::max(picture.rows, picture.columns);
  const int across = ceil_div(picture.columns, side);
  std::vector<std::vector<Cell>> windows(size_t{1} * ceil_div(picture.rows, side) * across);
  for (int row = 0; row < picture.rows; ++row) {
    for (int column = 0; column < picture.columns; ++column) {
      windows[row / side * across + column / side].push_back({row, column});
    }
  }
  return windows;
}

}  // namespace

struct PictureEncoder::Sizes {
  int cells = 0;
  int patches = 0;
  int64_t pixel_bytes = 0;
  int fetched_tokens = 0;
};

// Laid out alike on the host and on the device. A picture or a window has at least one cell.
struct PictureEncoder::Message {
  Message(Arena arena, const Sizes& sizes)
      : fetched_rows(arena.allocate<int32_t>(sizes.fetched_tokens)),
        cell_rows(arena.allocate<int32_t>(sizes.cells)),
        picture_starts(arena.allocate<int32_t>(sizes.cells + 1)),
        window_starts(arena.allocate<int32_t>(sizes.cells + 1)),
        patches(arena.allocate<Patch>(sizes.patches)),
        coordinates(arena.allocate<Coordinates>(sizes.patches)),
        pixels(arena.allocate<uint8_t>(sizes.pixel_bytes)),
        bytes(arena.used_bytes()) {}

  int32_t* fetched_rows;  // of the pool
  int32_t* cell_rows;     // of the pool, for each cell in the tower's order
  int32_t* picture_starts;
  int32_t* window_starts;
  Patch* patches;
  Coordinates* coordinates;
  uint8_t* pixels;
  int64_t bytes;
};

PictureEncoder::PictureEncoder(Backend& backend, const Builder& builder,
                               const VisionSettings& settings, const VisionOp& op)
    : backend_(backend),
      settings_(settings),
      op_(op),
      step_tokens_(builder.limits().step_tokens),
      pass_tokens_(
          std::min(std::max(settings.max_picture_tokens,
                            backend.is_host() ? 0 : kLeastPassPatches / settings.cell_patches()),
                   builder.limits().context_tokens)) {
  if (int64_t{pass_tokens_} * settings.max_picture_bytes_per_token >
      std::numeric_limits<int32_t>::max()) {
    throw StartupError("images of {} tokens are too large; lower max_pixels in --mm-process-config",
                       pass_tokens_);
  }
  tower_ = VisionTower::load(builder, settings, pass_tokens_ * settings.cell_patches(), op,
                             backend.activation_dtype());
}

void PictureEncoder::allocate(MemoryPlan& memory, std::optional<int> cache_tokens) {
  const Sizes largest{.cells = pass_tokens_,
                      .patches = pass_tokens_ * settings_.cell_patches(),
                      .pixel_bytes = int64_t{pass_tokens_} * settings_.max_picture_bytes_per_token,
                      .fetched_tokens = step_tokens_};
  courier_.emplace(backend_, memory, "pixels", Message(Arena(), largest).bytes);

  Arena dry_run;
  tower_->forward(dry_run, {.patch_count = largest.patches}, [](int, Tensor) {});
  activations_ = memory.allocate("vision activations", dry_run.peak_bytes());

  const int rows =
      std::max(pass_tokens_, cache_tokens.value_or(std::max(2 * pass_tokens_, kLeastCacheTokens)));
  const DType dtype = backend_.activation_dtype();
  pool_memory_ = memory.allocate("image cache",
                                 int64_t{rows} * settings_.feature_width() * element_bytes(dtype));
  pool_ = Tensor::dense(pool_memory_.buffer.get(), dtype, rows, settings_.feature_width());
  cache_ = FeatureCache(rows);
}

// Pieces go together while their whole pictures fit one pass, and so the cache. Later ones may then
// evict them, because their rows have been copied out by the time that happens.
void PictureEncoder::fetch(std::span<const PicturePiece> pieces, Tensor output) {
  for (int done = 0; !pieces.empty();) {
    size_t count = 0;
    int picture_tokens = 0;
    int tokens = 0;
    for (; count < pieces.size(); ++count) {
      picture_tokens += pieces[count].picture->tokens();
      if (picture_tokens > pass_tokens_) {
        break;
      }
      tokens += pieces[count].count;
    }
    SAPWOOD_CHECK(count > 0);
    fetch_together(pieces.first(count), output.row_range(done, tokens));
    pieces = pieces.subspan(count);
    done += tokens;
  }
}

void PictureEncoder::fetch_together(std::span<const PicturePiece> pieces, Tensor output) {
  // All hits are marked as used before any miss evicts.
  std::vector<const Picture*> missing;
  for (const PicturePiece& piece : pieces) {
    const Digest& hash = piece.picture->hash;
    if (cache_.find(hash).empty() && std::ranges::count(missing, hash, &Picture::hash) == 0) {
      missing.push_back(piece.picture);
    }
  }
  Sizes sizes = measure(missing);
  sizes.fetched_tokens = output.rows;

  const Message staged(courier_->open(), sizes);
  const int windows = write_pictures(missing, staged);
  int32_t* fetched = staged.fetched_rows;
  for (const auto& [picture, first, count] : pieces) {
    fetched = std::ranges::copy(cache_.find(picture->hash).subspan(first, count), fetched).out;
  }
  const Message sent(courier_->send(staged.bytes), sizes);

  if (!missing.empty()) {
    log_debug("encoding {} pictures of {} tokens", missing.size(), sizes.cells);
    const TowerInput input{.patch_count = sizes.patches,
                           .pixels = sent.pixels,
                           .patches = sent.patches,
                           .coordinates = sent.coordinates,
                           .pictures = {sent.picture_starts, static_cast<int>(missing.size())},
                           .windows = {sent.window_starts, windows}};
    Arena arena = activations_.arena();
    tower_->forward(arena, input, [&](int merger, Tensor features) {
      op_.run(MoveRows{.count = features.rows,
                       .source = features,
                       .target = pool_.column_range(merger * features.columns, features.columns),
                       .target_rows = sent.cell_rows});
    });
  }
  op_.run(MoveRows{
      .count = output.rows, .source = pool_, .source_rows = sent.fetched_rows, .target = output});
}

PictureEncoder::Sizes PictureEncoder::measure(std::span<const Picture* const> pictures) const {
  Sizes sizes;
  for (const Picture* picture : pictures) {
    sizes.cells += picture->tokens();
    sizes.pixel_bytes += std::ssize(picture->rgb);
  }
  sizes.patches = sizes.cells * settings_.cell_patches();
  return sizes;
}

// Also gives the pictures their rows in the cache. Returns the number of windows.
int PictureEncoder::write_pictures(std::span<const Picture* const> pictures,
                                   const Message& message) {
  const int side = settings_.cell_side;
  const int patch_side = settings_.patch.side;
  int patches = 0;
  int windows = 0;
  int first_byte = 0;
  message.picture_starts[0] = message.window_starts[0] = 0;
  for (size_t index = 0; index < pictures.size(); ++index) {
    const Picture& picture = *pictures[index];
    const std::span<const int32_t> rows = cache_.insert(picture.hash, picture.tokens());
    const int line_bytes = picture.width * PatchFormat::kChannels;
    for (const std::vector<Cell>& window : list_windows(picture, settings_.window_side)) {
      for (const Cell& cell : window) {
        message.cell_rows[patches / (side * side)] = rows[cell.row * picture.columns + cell.column];
        for (int part = 0; part < side * side; ++part, ++patches) {
          const int row = cell.row * side + part / side;
          const int column = cell.column * side + part % side;
          message.coordinates[patches] = {0, row, column};
          message.patches[patches] = {
              first_byte + patch_side * (row * line_bytes + column * PatchFormat::kChannels),
              line_bytes, picture.rows * side, picture.columns * side};
        }
      }
      message.window_starts[++windows] = patches;
    }
    message.picture_starts[index + 1] = patches;
    std::ranges::copy(picture.rgb, message.pixels + first_byte);
    first_byte += static_cast<int>(picture.rgb.size());
  }
  return windows;
}

}  // namespace sapwood

// GIF, through giflib. It reads no further than the first frame.
#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include "media/formats/formats.h"

namespace sapwood::media {
namespace {

// Lines `first`, `first + step` and so on.
struct Sweep {
  int first = 0;
  int step = 1;
};
constexpr Sweep kInOrder[] = {{0, 1}};
constexpr Sweep kInterlaced[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}};

int supply(GifFileType* file, GifByteType* out, int bytes) {
  std::string_view& rest = *static_cast<std::string_view*>(file->UserData);
  const size_t count = rest.copy(reinterpret_cast<char*>(out), bytes);
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

// Reads up to the first frame's pixels, and what says which of its colors is transparent.
bool find_frame(GifFileType& file, GraphicsControlBlock& control) {
  GifRecordType type = UNDEFINED_RECORD_TYPE;
  while (DGifGetRecordType(&file, &type) == GIF_OK && type == EXTENSION_RECORD_TYPE) {
    int code = 0;
    GifByteType* block = nullptr;
    if (DGifGetExtension(&file, &code, &block) != GIF_OK) {
      return false;
    }
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) {
      DGifExtensionToGCB(block[0], block + 1, &control);
    }
    while (block != nullptr) {
      if (DGifGetExtensionNext(&file, &block) != GIF_OK) {
        return false;
      }
    }
  }
  return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(&file) == GIF_OK;
}

bool paint_frame(GifFileType& file, int transparent, Image& image) {
  const GifImageDesc& frame = file.Image;
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : file.SColorMap;
  if (palette == nullptr || frame.Width == 0) {
    return false;
  }
  const auto paint = [&](int index, uint8_t* pixel) {
    const GifColorType color =
        index < palette->ColorCount ? palette->Colors[index] : GifColorType{};
    std::ranges::copy(index == transparent ? std::array<uint8_t, kChannels>{255, 255, 255}
                                           : std::array{color.Red, color.Green, color.Blue},
                      pixel);
  };
  // What the frame leaves uncovered.
  for (size_t byte = 0; byte < image.rgb.size(); byte += kChannels) {
    paint(std::max(transparent, 0), &image.rgb[byte]);
  }
  std::vector<GifPixelType> indices(frame.Width);
  for (const Sweep sweep : frame.Interlace ? std::span<const Sweep>(kInterlaced) : kInOrder) {
    for (int y = sweep.first; y < frame.Height; y += sweep.step) {
      if (DGifGetLine(&file, indices.data(), frame.Width) != GIF_OK) {
        return false;
      }
      for (int x = 0; x < frame.Width; ++x) {
        paint(indices[x], image.pixel(frame.Left + x, frame.Top + y));
      }
    }
  }
  return true;
}

}  // namespace

Result<Decoded> decode_gif(std::string_view bytes) {
  const Error broken = invalid("it is a broken GIF file");
  int problem = 0;
  const auto close = [&problem](GifFileType* open) { DGifCloseFile(open, &problem); };
  const std::unique_ptr<GifFileType, decltype(close)> file(DGifOpen(&bytes, supply, &problem),
                                                           close);
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  if (!file || !find_frame(*file, control)) {
    return broken;
  }
  const int width = std::max(file->SWidth, file->Image.Left + file->Image.Width);
  const int height = std::max(file->SHeight, file->Image.Top + file->Image.Height);
  if (const Status fits = check_size(width, height); !fits) {
    return fits.error();
  }
  Decoded decoded{.image = Image(width, height)};
  if (!paint_frame(*file, control.TransparentColor, decoded.image)) {
    return broken;
  }
  return decoded;
}

}  // namespace sapwood::media

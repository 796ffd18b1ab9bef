// PNG, through libpng. Gamma and color profiles are ignored, as they were when models were trained.
#include <png.h>

#include <csetjmp>
#include <cstring>
#include <utility>

#include "media/formats/formats.h"

namespace sapwood::media {
namespace {

// The library fails by a long jump, which may cross only frames that own nothing. So all that has
// a destructor is a member.
class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : rest_(bytes),
        file_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, ignore)),
        info_(png_create_info_struct(file_)) {
    SAPWOOD_CHECK(info_ != nullptr);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&file_, &info_, nullptr); }

  Result<Decoded> read() {
    if (setjmp(png_jmpbuf(file_)) != 0) {
      return invalid("it is a broken PNG file: {}", problem_);
    }
    png_set_read_fn(file_, this, supply);
    // These are of no use here, and may inflate a thousandfold.
    png_set_keep_unknown_chunks(file_, PNG_HANDLE_CHUNK_NEVER,
                                reinterpret_cast<png_const_bytep>("zTXt\0iTXt\0iCCP"), 3);
    png_read_info(file_, info_);
    const uint32_t width = png_get_image_width(file_, info_);
    const uint32_t height = png_get_image_height(file_, info_);
    if (const Status fits = check_size(width, height); !fits) {
      return fits.error();
    }
    decoded_.image = Image(static_cast<int>(width), static_cast<int>(height));
    read_pixels(decoded_.image);
    if (!rest_.empty()) {
      png_read_end(file_, info_);
    }
    png_bytep exif = nullptr;
    if (png_uint_32 size = 0; png_get_eXIf_1(file_, info_, &size, &exif) != 0) {
      decoded_.exif.assign(reinterpret_cast<const char*>(exif), size);
    }
    return std::move(decoded_);
  }

 private:
  [[noreturn]] static void fail(png_structp file, png_const_charp message) {
    static_cast<PngReader*>(png_get_error_ptr(file))->problem_ = message;
    png_longjmp(file, 1);
  }

  static void ignore(png_structp /*file*/, png_const_charp /*warning*/) {}

  static void supply(png_structp file, png_bytep out, size_t bytes) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(file))->rest_;
    if (bytes > rest.size()) {
      png_error(file, "it ends too early");
    }
    std::memcpy(out, rest.data(), bytes);
    rest.remove_prefix(bytes);
  }

  void read_pixels(Image& image) {
    png_set_expand(file_);
    png_set_strip_16(file_);
    png_set_gray_to_rgb(file_);
    const int passes = png_set_interlace_handling(file_);
    png_read_update_info(file_, info_);
    const bool has_alpha = png_get_channels(file_, info_) > kChannels;
    const size_t line_bytes = png_get_rowbytes(file_, info_);
    rgba_.resize(has_alpha ? line_bytes * image.height : 0);
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < image.height; ++y) {
        png_read_row(file_, has_alpha ? &rgba_[y * line_bytes] : image.pixel(0, y), nullptr);
      }
    }
    if (has_alpha) {
      lay_on_white(rgba_.data(), image);
    }
  }

  std::string_view rest_;
  std::string problem_;
  png_structp file_;
  png_infop info_;
  std::vector<uint8_t> rgba_;
  Decoded decoded_;
};

}  // namespace

Result<Decoded> decode_png(std::string_view bytes) {
  return PngReader(bytes).read();
}

}  // namespace sapwood::media

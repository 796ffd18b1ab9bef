// JPEG, through libjpeg-turbo.
#include <csetjmp>
#include <cstdio>
#include <utility>

// clang-format off: the second needs the first
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "media/formats/formats.h"

namespace sapwood::media {
namespace {

// A tiny file can ask for any number of passes over all coefficients. Real ones have about ten.
constexpr int kMaxScans = 100;
constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr int kInks = 4;

// The library fails by a long jump, which may cross only frames that own nothing. So all that has
// a destructor is a member.
class JpegReader {
 public:
  JpegReader() {
    file_.err = jpeg_std_error(&errors_);
    file_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = warn;
    progress_.progress_monitor = count_scans;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&file_); }

  Result<Decoded> read(std::string_view bytes) {
    if (setjmp(escape_) != 0) {
      return invalid("it is a broken JPEG file: {}", problem_);
    }
    jpeg_create_decompress(&file_);
    file_.progress = &progress_;
    jpeg_mem_src(&file_, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    jpeg_save_markers(&file_, kExifMarker, 0xFFFF);
    jpeg_read_header(&file_, TRUE);
    if (const Status fits = check_size(file_.image_width, file_.image_height); !fits) {
      return fits.error();
    }
    find_exif();
    read_pixels();
    return std::move(decoded_);
  }

 private:
  static JpegReader& of(j_common_ptr file) { return *static_cast<JpegReader*>(file->client_data); }

  [[noreturn]] static void fail(j_common_ptr file) {
    file->err->format_message(file, of(file).problem_);
    std::longjmp(of(file).escape_, 1);
  }

  // Many good photos have small flaws, but what is cut short would be filled with gray.
  static void warn(j_common_ptr file, int /*level*/) {
    if (file->err->msg_code == JWRN_JPEG_EOF) {
      fail(file);
    }
  }

  static void count_scans(j_common_ptr file) {
    JpegReader& reader = of(file);
    if (reader.file_.input_scan_number > kMaxScans) {
      std::snprintf(reader.problem_, sizeof reader.problem_, "more than %d scans", kMaxScans);
      std::longjmp(reader.escape_, 1);
    }
  }

  void find_exif() {
    for (jpeg_saved_marker_ptr marker = file_.marker_list; marker != nullptr;
         marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(kExifPrefix) && decoded_.exif.empty()) {
        decoded_.exif = data;
      }
    }
  }

  void read_pixels() {
    const bool has_inks = file_.num_components == kInks;
    file_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&file_);
    Image& image = decoded_.image;
    image = Image(static_cast<int>(file_.output_width), static_cast<int>(file_.output_height));
    inks_.resize(has_inks ? size_t{kInks} * image.width : 0);
    for (int y = 0; y < image.height; ++y) {
      uint8_t* line = has_inks ? inks_.data() : image.pixel(0, y);
      jpeg_read_scanlines(&file_, &line, 1);
      if (has_inks) {
        mix_inks(image.pixel(0, y));
      }
    }
  }

  // Files follow Adobe, and store the light that each ink leaves.
  void mix_inks(uint8_t* rgb) const {
    for (size_t pixel = 0; pixel < inks_.size(); pixel += kInks) {
      for (int channel = 0; channel < kChannels; ++channel) {
        *rgb++ = (inks_[pixel + channel] * inks_[pixel + kChannels] + 127) / 255;
      }
    }
  }

  jpeg_decompress_struct file_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_{};
  char problem_[JMSG_LENGTH_MAX] = {};
  std::vector<uint8_t> inks_;  // of one line
  Decoded decoded_;
};

}  // namespace

Result<Decoded> decode_jpeg(std::string_view bytes) {
  return JpegReader().read(bytes);
}

}  // namespace sapwood::media

// WebP, through libwebp, to which a still image is an animation of one frame.
#include <webp/demux.h>

#include <memory>

#include "media/formats/formats.h"

namespace sapwood::media {

Result<Decoded> decode_webp(std::string_view bytes) {
  const Error broken = invalid("it is a broken WebP file");
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data),
                                                                        WebPDemuxDelete);
  if (!chunks) {
    return broken;
  }
  const uint32_t width = WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH);
  const uint32_t height = WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT);
  if (const Status fits = check_size(width, height); !fits) {
    return fits.error();
  }

  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int milliseconds = 0;
  if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &milliseconds) == 0) {
    return broken;
  }
  Decoded decoded{.image = Image(static_cast<int>(width), static_cast<int>(height))};
  lay_on_white(rgba, decoded.image);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    decoded.exif.assign(reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return decoded;
}

}  // namespace sapwood::media

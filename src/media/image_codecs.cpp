#include "media/image_codecs.h"

#include <png.h>
#include <webp/demux.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>
// These two need <cstdio> before them, and this order.
#include <jpeglib.h>
// clang-format off
#include <jerror.h>
// clang-format on

#include "base/error.h"
#include "base/os.h"
#include "base/parallel.h"

// libjpeg and libpng ask for error handlers that do not return. Ours throw.
namespace plancha::media {
namespace {

[[noreturn]] void refuse_damaged(std::string_view format, std::string_view cause) {
  fail(ErrorKind::kInvalidArgument, "the {} file cannot be read: {}", format, cause);
}

const uint8_t* unsigned_bytes(std::string_view file) { return reinterpret_cast<const uint8_t*>(file.data()); }

// The product of two shares, each of 255.
uint8_t share_of(int a, int b) { return uint8_t((a * b + 127) / 255); }

void lay_over_white(const uint8_t* rgba, Pixels& image) {
  for_each_band(image.height, image.area(), [&](int first, int end) {
    const uint8_t* from = rgba + size_t(first) * image.width * 4;
    for (uint8_t *to = image.row(first), *last = image.row(end); to != last; to += 3, from += 4)
      for (int channel = 0; channel < 3; ++channel)
        to[channel] = 255 - share_of(255 - from[channel], from[3]);
  });
}

class JpegReader {
 public:
  explicit JpegReader(std::string_view file) {
    state_.err = jpeg_std_error(&errors_);
    errors_.error_exit = refuse;
    // libjpeg would paint what is missing grey, and go on.
    errors_.emit_message = [](j_common_ptr state, int /*level*/) {
      const int code = state->err->msg_code;
      if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
          code == JWRN_MUST_RESYNC)
        refuse(state);
    };
    jpeg_create_decompress(&state_);
    owner_.reset(&state_);
    // A scan of a few bytes may cost a pass over the whole image. Encoders write about ten.
    progress_.progress_monitor = [](j_common_ptr state) {
      if (reinterpret_cast<j_decompress_ptr>(state)->input_scan_number > kMostScans)
        refuse_damaged("JPEG", formatted("it has more than {} scans", kMostScans));
    };
    state_.progress = &progress_;
    jpeg_mem_src(&state_, unsigned_bytes(file), file.size());
    jpeg_save_markers(&state_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&state_, TRUE);
  }

  ImageHeader header() const {
    ImageHeader header{{int(state_.image_width), int(state_.image_height)}};
    for (jpeg_saved_marker_ptr marker = state_.marker_list; marker; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif")) return {header.size, exif_orientation(data)};
    }
    return header;
  }

  bool is_one_scan() { return !jpeg_has_multiple_scans(&state_); }

  void read(int first, int end, Pixels& image) {
    const bool inks = state_.num_components == 4;
    state_.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&state_);
    jpeg_skip_scanlines(&state_, first);
    std::vector<uint8_t> cmyk(inks ? size_t(image.width) * 4 : 0);
    for (int y = first; y < end; ++y) {
      JSAMPROW row = inks ? cmyk.data() : image.row(y);
      jpeg_read_scanlines(&state_, &row, 1);
      for (size_t i = 0; inks && i < image.row_bytes(); ++i)  // files hold 255 for no ink
        image.row(y)[i] = share_of(cmyk[i / 3 * 4 + i % 3], cmyk[i / 3 * 4 + 3]);
    }
  }

 private:
  static constexpr int kMostScans = 100;

  [[noreturn]] static void refuse(j_common_ptr state) {
    char message[JMSG_LENGTH_MAX];
    state->err->format_message(state, message);
    refuse_damaged("JPEG", message);
  }

  jpeg_decompress_struct state_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner_{nullptr,
                                                                             jpeg_destroy_decompress};
};

// Rows that are skipped cost only their entropy decoding, so a few threads can share the rest of the work.
void decode_jpeg(std::string_view file, Pixels& image) {
  constexpr int64_t kPartPixels = 1 << 20, kMostParts = 4;
  int64_t parts = std::min(image.area() / kPartPixels, kMostParts);
  parts = parts > 1 && JpegReader(file).is_one_scan() ? std::min<int64_t>(parts, usable_cores()) : 1;
  parallel_for(parts, [&](int64_t part) {
    JpegReader(file).read(int(image.height * part / parts), int(image.height * (part + 1) / parts), image);
  });
}

class PngReader {
 public:
  explicit PngReader(std::string_view file) : rest_(file) {
    png_structp png = state_.png;
    png_set_read_fn(png, &rest_, [](png_structp reading, png_bytep to, size_t size) {
      auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reading));
      if (size > rest.size()) refuse_damaged("PNG", "it is cut short");
      std::memcpy(to, rest.data(), size);
      rest.remove_prefix(size);
    });
    // Texts and profiles may inflate to far more than the image.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, unsigned_bytes("eXIf"), 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours have the clearer error
    png_read_info(png, state_.info);
  }

  ImageHeader header() const {
    const auto& [png, info] = state_;
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png, info, &size, &exif);
    return {{int(png_get_image_width(png, info)), int(png_get_image_height(png, info))},
            exif_orientation({reinterpret_cast<const char*>(exif), size})};
  }

  void read(Pixels& image) const {
    const auto& [png, info] = state_;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_interlace_handling(png);
    png_read_update_info(png, info);
    const bool has_alpha = png_get_channels(png, info) == 4;
    const auto rgba = std::make_unique_for_overwrite<uint8_t[]>(has_alpha ? image.area() * 4 : 0);
    std::vector<png_bytep> rows(image.height);
    for (int y = 0; y < image.height; ++y)
      rows[y] = has_alpha ? &rgba[size_t(y) * image.width * 4] : image.row(y);
    png_read_image(png, rows.data());
    if (has_alpha) lay_over_white(rgba.get(), image);
  }

 private:
  struct State {
    png_structp png = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* cause) { refuse_damaged("PNG", cause); },
        [](png_structp, const char*) {});
    png_infop info = png_create_info_struct(png);
    ~State() { png_destroy_read_struct(&png, &info, nullptr); }
  };

  std::string_view rest_;
  State state_;
};

ImageHeader webp_header(std::string_view file) {
  const WebPData data{unsigned_bytes(file), file.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) refuse_damaged("WebP", "it is damaged or cut short");
  ImageHeader header{{int(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)),
                      int(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT))}};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif)) {
    header.orientation = exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

// A still image reads as an animation's first frame.
void decode_webp(std::string_view file, Pixels& image) {
  const WebPData data{unsigned_bytes(file), file.size()};
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> frames(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  if (int time = 0; !frames || !WebPAnimDecoderGetNext(frames.get(), &rgba, &time))
    refuse_damaged("WebP", "it is damaged");
  lay_over_white(rgba, image);
}

}  // namespace

ImageCodec codec_of(std::string_view file) {
  if (file.starts_with("\xFF\xD8\xFF"))
    return {[](std::string_view bytes) { return JpegReader(bytes).header(); }, decode_jpeg};
  if (file.starts_with("\x89PNG"))
    return {[](std::string_view bytes) { return PngReader(bytes).header(); },
            [](std::string_view bytes, Pixels& image) { PngReader(bytes).read(image); }};
  if (file.starts_with("RIFF") && file.size() >= 12 && file.substr(8, 4) == "WEBP")
    return {webp_header, decode_webp};
  fail(ErrorKind::kInvalidArgument, "the file is {}", file.empty() ? "empty" : "not JPEG, PNG or WebP");
}

}  // namespace plancha::media

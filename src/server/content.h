#pragma once

#include "plancha/image.h"
#include "server/body.h"
#include "server/output.h"

namespace plancha::server {

constexpr size_t kMaxItems = 1 << 16;  // messages of a conversation, or blocks of a message

/// A message's text, and the images within it.
class Content {
 public:
  Content() = default;
  Content(std::string text) : text_(std::move(text)) {}
  /// Of one image, whose `detail` is OpenAI's.
  explicit Content(Image image, std::string detail = "auto")
      : images_{{0, std::move(image), std::move(detail)}} {}

  /// `separator` goes only between two texts.
  void append(const Content& more, std::string_view separator);
  size_t bytes() const;
  /// As a message's content: a string, or parts whose images are added to `images`.
  Json json(std::vector<Image>& images) const;

 private:
  struct Placed {
    size_t at;  // in the text
    Image image;
    std::string detail;
  };

  std::string text_;
  std::vector<Placed> images_;
};

/// A text, or a list of parts that `content_of` reads.
Content joined_content(const Field& content, const std::function<Content(const Field& part)>& content_of);

/// These two refuse the field if it holds anything else.
Image data_url_image(const Field& url);
Image base64_image(const Field& data);

}  // namespace plancha::server

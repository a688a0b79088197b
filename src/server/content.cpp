#include "server/content.h"

#include "base/strings.h"

namespace plancha::server {
namespace {

Image image_in_field(const Field& field, Image (*read)(std::string_view)) {
  const std::string_view text = field.view();
  try {
    return read(text);
  } catch (const Error& error) {
    field.refuse(formatted("is refused: {}", error.what()));
  }
}

}  // namespace

void Content::append(const Content& more, std::string_view separator) {
  const bool ends_in_text = text_.size() > (images_.empty() ? 0 : images_.back().at),
             starts_with_text = (more.images_.empty() ? more.text_.size() : more.images_.front().at) > 0;
  if (ends_in_text && starts_with_text) text_ += separator;
  for (const Placed& placed : more.images_) images_.emplace_back(placed).at += text_.size();
  text_ += more.text_;
}

size_t Content::bytes() const {
  size_t bytes = text_.size();
  for (const Placed& placed : images_) bytes += sizeof(Placed) + placed.image.bytes.size();
  return bytes;
}

Json Content::json(std::vector<Image>& images) const {
  if (images_.empty()) return text_;
  Json parts = Json::array();
  size_t done = 0;
  const auto add_text = [&](size_t end) {
    if (end > done) parts.push_back({{"type", "text"}, {"text", text_.substr(done, end - done)}});
    done = end;
  };
  for (const Placed& placed : images_) {
    add_text(placed.at);
    parts.push_back({{"type", "image"}, {"detail", placed.detail}});
    images.push_back(placed.image);
  }
  add_text(text_.size());
  return parts;
}

Content joined_content(const Field& content, const std::function<Content(const Field& part)>& content_of) {
  if (!content.is_list()) return content.text();
  Content joined;
  for (const Field& part : content.list(kMaxItems)) joined.append(content_of(part), "\n");
  return joined;
}

Image data_url_image(const Field& url) { return image_in_field(url, Image::from_data_url); }

Image base64_image(const Field& data) { return image_in_field(data, Image::from_base64); }

}  // namespace plancha::server

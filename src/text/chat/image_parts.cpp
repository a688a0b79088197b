#include "text/chat/image_parts.h"

#include <ranges>

namespace plancha::text {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

constexpr char kImageMark = '\xFF';  // on both sides of an index; no UTF-8 text holds it

Value content_part(const char* type, const std::string& text = "") {
  Dict part;
  part.set("type", type);
  if (std::string_view(type) == "text") part.set("text", text);
  return part;
}

}  // namespace

std::string mark_image(const Dict& part, const std::string& where, std::vector<ImagePart>& images) {
  if (std::ssize(images) == kMostImages)
    fail(ErrorKind::kInvalidArgument, "'{}' is past the limit of {} images in a conversation", where,
         kMostImages);
  Value url, detail = part.get("detail");
  for (const char* key : {"image_url", "image", "url", "path", "base64", "source"})
    if (url.is_nothing()) url = part.get(key);
  if (url.is(jinja::Type::kDict)) {
    if (url.dict().find("detail")) detail = url.dict().get("detail");
    url = url.dict().find("url") ? url.dict().get("url") : url;
  }
  const bool is_given = url.is_nothing() && part.get("type") == "image";
  if (!is_given && !url.is_text()) fail(ErrorKind::kInvalidArgument, "'{}' needs a data URL", where);
  if (!detail.is_nothing() && detail != "auto" && detail != "low" && detail != "high" && detail != "original")
    fail(ErrorKind::kInvalidArgument, "the detail of '{}' must be 'auto', 'low', 'high' or 'original'",
         where);

  const size_t given = images.empty() ? 0 : images.back().given + (images.back().url ? 0 : 1);
  images.push_back({where, is_given ? std::nullopt : std::optional(url.text()), given, detail == "low"});
  return kImageMark + std::to_string(images.size() - 1) + kImageMark;
}

PartsSupport::PartsSupport(const jinja::Template& program, const Dict& variables) {
  const auto rendered = [&](const Value& content) -> std::string {
    Dict message, all = variables;
    message.set("role", "user");
    message.set("content", content);
    all.set("messages", List{Value(std::move(message))});
    try {
      return program.render(all);
    } catch (const Error&) {
      return "";
    }
  };
  const std::string text = "PLANCHA_TEXT";
  with_image_ = rendered(List{content_part("image"), content_part("text", text)});
  needed_ = with_image_.contains(text) && !rendered(text).contains(text);
}

List PartsSupport::show(List messages, std::string_view marker, std::vector<size_t>& order) const {
  for (Value& message : messages) {
    const Value content = message.dict().get("content");
    const bool has_images = content.text().contains(kImageMark);
    if (!has_images && !needed_) continue;
    List parts;
    std::string joined;
    for (bool is_index = true; const auto piece : std::views::split(content.text(), kImageMark)) {
      const std::string text(piece.begin(), piece.end());
      is_index = !is_index;
      if (is_index) order.push_back(std::stoul(text));
      if (!text.empty()) parts.push_back(is_index ? content_part("image") : content_part("text", text));
      joined += is_index ? marker : std::string_view(text);
    }
    const bool takes_images = message.dict().get("role") == "user" && with_image_.contains(marker);
    Dict shown = message.dict();
    shown.set("content", has_images && takes_images ? Value(std::move(parts))
                         : needed_                  ? Value(List{content_part("text", joined)})
                                                    : Value(std::move(joined)));
    message = std::move(shown);
  }
  return messages;
}

}  // namespace plancha::text

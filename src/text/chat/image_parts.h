#pragma once

#include "text/chat/jinja/template.h"
#include "text/chat/template.h"

// While a history is fitted to a template, each message's content is one string, in which marks stand for
// its images. They become what the template expects only as it is rendered.
namespace plancha::text {

/// Adds a part of the type "image" or "image_url" to `images`, and returns its mark.
std::string mark_image(const jinja::Dict& part, const std::string& where, std::vector<ImagePart>& images);

/// What a template does with content that is a list of parts.
class PartsSupport {
 public:
  PartsSupport() = default;
  /// Finds out by trying.
  PartsSupport(const jinja::Template& program, const jinja::Dict& variables);

  /// With parts for the marks or, where the template has no use for parts, with `marker`. `order` gets the
  /// images' indices.
  jinja::List show(jinja::List messages, std::string_view marker, std::vector<size_t>& order) const;

 private:
  bool needed_ = false;     // it drops content that is a string
  std::string with_image_;  // what it writes for a user's message with one
};

}  // namespace plancha::text

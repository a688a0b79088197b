#pragma once

#include "text/chat/jinja/parser.h"

namespace plancha::jinja {

/// A Jinja template, run as transformers runs it. What is not supported is an error, never other output.
class Template {
 public:
  explicit Template(std::string_view source);

  /// Safe from several threads. The caller holds a Budget.
  std::string render(const Dict& variables) const;

 private:
  Node body_;
};

}  // namespace plancha::jinja

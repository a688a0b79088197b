#pragma once

#include <list>
#include <mutex>

#include "api/loading.h"
#include "media/image_processor.h"
#include "text/chat/template.h"
#include "text/tokenizer.h"

namespace plancha {

/// An image of a prompt, of which only the header has been read.
struct PendingImage {
  Image image;
  std::string name;         // for errors
  media::ImageSize size;    // that it is taken for
  std::vector<int> places;  // as in PlacedImage
};

struct ChatTokens {
  Tokens tokens;
  std::vector<PendingImage> images;
};

/// Brings a conversation's images into a model's prompt, on the caller's thread. Safe from several threads.
class ChatImages {
 public:
  /// Keeps a reference to the tokenizer.
  ChatImages(const LoadedModel& model, const text::Tokenizer& tokenizer);

  /// With what a template must know of images. A text cannot pass for one.
  text::PromptStyle style(text::PromptStyle style) const;

  using Tokenize = std::function<Tokens(std::string_view)>;
  /// `given` are Conversation::images.
  ChatTokens lay_out(const text::ChatPrompt& prompt, std::span<const Image> given,
                     const Tokenize& tokenize) const;
  /// Decodes and resizes those that no recent call with this salt has had.
  std::vector<media::PlacedImage> prepare(std::vector<PendingImage> images, const std::string& salt) const;

 private:
  using Prepared = std::shared_ptr<const media::PreparedImage>;

  Prepared recall(const media::Digest& digest) const;
  void remember(Prepared image) const;

  const text::Tokenizer& tokenizer_;
  std::optional<media::ImageProcessor> processor_;
  std::string refusal_;  // why there is none
  int context_;
  mutable std::mutex mutex_;
  mutable std::list<Prepared> recent_;  // the last to be used first
};

}  // namespace plancha

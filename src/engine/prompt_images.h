#pragma once

#include "engine/request.h"
#include "engine/vision.h"

namespace plancha::engine {

/// The images of one sequence: what they are to the cache, where they lie, and their rows once it needs them.
class PromptImages {
 public:
  /// Throws if the tower cannot read one of them.
  PromptImages(const Job& job, const models::Tower& tower, Vision& vision);

  /// The job's tokens, with each image's own number in its places.
  std::span<const int32_t> keys(const Tokens& tokens);
  /// Where a step that would stop at `end` has to go on to, so as not to part rows that see each other.
  int whole_end(int end) const;
  /// Whether tokens [start, end) have their rows, which it asks for if not. Throws if one has failed.
  bool has_rows(int start, int end);

  /// A token's rotary position on each of Tower::axes.
  std::array<int, 3> position(int token) const;
  /// Adds a span's rows to a batch whose tokens are all there, and lets go of the images that it ends.
  void lay_out(Batch& batch, Span& span, int first_row);

 private:
  struct Image {
    media::PlacedImage placed;
    int lag_before = 0, lag_after = 0;  // of positions behind tokens
    std::shared_ptr<const Encoding> encoding;

    int first() const { return placed.places.front(); }
    int end() const { return placed.places.back() + 1; }
  };

  void write_rows(Batch& batch, const Image& image, const Span& span, int first_row) const;

  const models::Tower& tower_;
  Vision& vision_;
  std::vector<Image> images_;
  std::vector<Span::Block> blocks_;
  Tokens keys_;
};

}  // namespace plancha::engine

#include "engine/prompt_images.h"

#include <algorithm>

#include "base/error.h"

namespace plancha::engine {

PromptImages::PromptImages(const Job& job, const models::Tower& tower, Vision& vision)
    : tower_(tower), vision_(vision), keys_(job.tokens) {
  int lag = 0;
  for (const media::PlacedImage& placed : job.images) {
    models::check_image(tower, placed);
    // Only a prompt's rows can be an image's, and its last token may be read as a reply's are.
    if (placed.places.back() + 1 >= job.prompt_length)
      fail(ErrorKind::kInvalidArgument, "a prompt cannot end with an image");
    const media::PreparedImage& image = *placed.image;
    const int32_t key = vision.key(image.digest);
    for (const int place : placed.places) keys_[place] = key;
    for (int view = 0, cell = 0; tower.blocks && view < std::ssize(image.views); ++view) {
      const int first = placed.places[cell];
      cell += tower.cell_rows(image, view) * tower.cell_columns(image, view);
      blocks_.push_back({first, placed.places[cell - 1] + 1});
    }
    const int before = lag;
    if (!tower.axes.empty())
      lag += int(placed.places.size()) - std::max(tower.cell_rows(image, 0), tower.cell_columns(image, 0));
    images_.push_back({placed, before, lag});
  }
}

std::span<const int32_t> PromptImages::keys(const Tokens& tokens) {
  keys_.insert(keys_.end(), tokens.begin() + std::ssize(keys_), tokens.end());
  return keys_;
}

int PromptImages::whole_end(int end) const {
  const auto block = std::ranges::upper_bound(blocks_, end, {}, &Span::Block::end);
  return block != blocks_.end() && block->first < end ? block->end : end;
}

bool PromptImages::has_rows(int start, int end) {
  bool has_all = true;
  for (Image& image : images_) {
    if (image.end() <= start) image.encoding.reset();
    if (image.end() <= start || image.first() >= end) continue;
    if (!image.encoding) image.encoding = vision_.encoding(image.placed.image);
    if (const auto& error = image.encoding->error) throw Error(error->kind(), error->what());
    has_all &= !image.encoding->results.empty();
  }
  return has_all;
}

std::array<int, 3> PromptImages::position(int token) const {
  const auto next = std::ranges::upper_bound(images_, token, {}, &Image::first);
  if (next == images_.begin()) return {token, token, token};
  const Image& image = next[-1];
  if (const int own = token - image.lag_after; token >= image.end()) return {own, own, own};
  const int own = image.first() - image.lag_before, cell = token - image.first();
  const int columns = tower_.cell_columns(*image.placed.image, 0);
  return {own, own + cell / columns, own + cell % columns};
}

void PromptImages::lay_out(Batch& batch, Span& span, int first_row) {
  const int end = span.start + span.length;
  // A span starts within a block if the cache had the rows before.
  for (const Span::Block& block : blocks_)
    if (block.end > span.start && block.first < end)
      span.blocks.push_back({std::max(block.first, span.start), block.end});
  for (Image& image : images_) {
    if (image.end() <= span.start || image.first() >= end) continue;
    write_rows(batch, image, span, first_row);
    if (image.end() <= end) image.encoding.reset();
  }
}

// The plan's first input is 0 at the rows that are given, and each result has an input after that.
void PromptImages::write_rows(Batch& batch, const Image& image, const Span& span, int first_row) const {
  const int64_t width = tower_.taker.width;
  const Encoding& encoding = *image.encoding;
  if (batch.inputs.empty()) {
    batch.plan = tower_.taker.plan;
    batch.inputs.emplace_back(batch.rows() * width, 1);
    for (size_t i = 0; i < encoding.results.size(); ++i) batch.inputs.emplace_back(batch.rows() * width);
  }
  const std::vector<int>& places = image.placed.places;
  for (auto place = std::ranges::lower_bound(places, span.start);
       place != places.end() && *place < span.start + span.length; ++place) {
    const int64_t row = first_row + *place - span.start, cell = encoding.cells[place - places.begin()];
    if (tower_.placeholder) batch.tokens[row] = *tower_.placeholder;
    std::fill_n(&batch.inputs[0][row * width], width, 0.0F);
    for (size_t i = 0; i < encoding.results.size(); ++i)
      std::ranges::transform(std::span(encoding.results[i]).subspan(cell * width, width),
                             &batch.inputs[i + 1][row * width],
                             [scale = tower_.taker.scale](float value) { return value * scale; });
  }
}

}  // namespace plancha::engine

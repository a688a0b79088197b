#include "api/chat_images.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "media/image_file.h"
#include "text/tokenizer/added_tokens.h"

namespace plancha {
namespace {

// Where a token stands in a text unquoted.
std::vector<size_t> places_of_token(std::string_view text, std::string_view token) {
  std::vector<size_t> places;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == text::kQuoteMark[0] && text.substr(at).starts_with(text::kQuoteMark)) {
      at += text::kQuoteMark.size();
    } else if (text[at] == token[0] && text.substr(at).starts_with(token)) {
      places.push_back(at);
    }
  }
  return places;
}

// What OpenAI's API means by a low detail.
media::ImageSize in_low_detail(media::ImageSize size) {
  constexpr int kSide = 512;
  const int longest = std::max({size.width, size.height, kSide});
  return {std::max(size.width * kSide / longest, 1), std::max(size.height * kSide / longest, 1)};
}

}  // namespace

ChatImages::ChatImages(const LoadedModel& model, const text::Tokenizer& tokenizer)
    : tokenizer_(tokenizer), refusal_(model.no_images), context_(model.info.context) {
  try {
    if (model.image_processor) processor_.emplace(model.vision_config, *model.image_processor);
  } catch (const Error& error) {  // it still serves for text
    refusal_ = error.what();
  }
}

text::PromptStyle ChatImages::style(text::PromptStyle style) const {
  style.no_images = refusal_;
  if (!processor_) return style;
  style.image_marker = processor_->tokens().marker;
  if (!style.quote) return style;
  // Not every tokenizer counts the placeholder among its special tokens.
  style.quote = [quote = style.quote, token = processor_->tokens().placeholder](std::string_view given) {
    const std::string once = quote(given);
    std::string quoted;
    size_t done = 0;
    for (const size_t place : places_of_token(once, token)) {
      quoted.append(once, done, place - done).append(text::kQuoteMark);
      done = place;
    }
    return quoted.append(once, done);
  };
  return style;
}

// The text between runs of rows is tokenized piece by piece. Each piece starts and ends at a special token,
// so that changes nothing, and no id has to be searched for.
ChatTokens ChatImages::lay_out(const text::ChatPrompt& prompt, std::span<const Image> given,
                               const Tokenize& tokenize) const {
  if (const auto wanted = std::ranges::count_if(prompt.images, [](const auto& part) { return !part.url; });
      wanted != std::ssize(given))
    fail(ErrorKind::kInvalidArgument, "the messages have {} image parts with no URL, but {} images are given",
         wanted, given.size());
  if (prompt.images.empty()) return {tokenize(prompt.text)};
  const media::ImageTokens names = processor_->tokens();
  const std::vector<size_t> places = places_of_token(prompt.text, names.placeholder);
  if (places.size() != prompt.images.size())
    fail(ErrorKind::kInvalidArgument, "the chat template has written {} {} times for {} images",
         names.placeholder, places.size(), prompt.images.size());

  const int32_t row_token = tokenizer_.find(names.row).value_or(0);  // a GGUF vocabulary may stop short of it
  ChatTokens result;
  Tokens& tokens = result.tokens;
  std::string unread = prompt.text.substr(0, places.front());
  const auto read = [&] {
    std::ranges::copy(tokenize(std::exchange(unread, {})), std::back_inserter(tokens));
  };
  for (size_t i = 0; i < places.size(); ++i) {
    const text::ImagePart& part = prompt.images[i];
    PendingImage& pending = result.images.emplace_back();
    pending.name = formatted("'{}'", part.place);
    const std::vector<media::ImageRun> runs = media::naming_errors(pending.name, [&] {
      pending.image = part.url ? Image::from_data_url(*part.url) : given[part.given];
      const media::ImageSize size = media::image_size(pending.image);
      return processor_->runs(pending.size = part.low_detail ? in_low_detail(size) : size);
    });
    for (const auto& [before, rows] : runs) {
      unread += before;
      if (rows > 0) read();
      for (int row = 0; row < rows; ++row) {
        pending.places.push_back(int(tokens.size()));
        tokens.push_back(row_token);
      }
    }
    if (std::ssize(tokens) >= context_)
      fail(ErrorKind::kInvalidArgument,
           "{} takes {} tokens and brings the prompt to {}, but the context holds {}, the reply included",
           pending.name, pending.places.size(), tokens.size(), context_);
    const size_t after = places[i] + names.placeholder.size();
    unread.append(prompt.text, after, i + 1 < places.size() ? places[i + 1] - after : std::string::npos);
  }
  read();
  return result;
}

std::vector<media::PlacedImage> ChatImages::prepare(std::vector<PendingImage> images,
                                                    const std::string& salt) const {
  std::vector<media::PlacedImage> placed(images.size());
  parallel_for(std::ssize(images), [&](int64_t i) {
    PendingImage& pending = images[i];
    const media::Digest digest = media::digest_of(pending.image, pending.size, salt);
    Prepared image = recall(digest);
    if (!image) {
      media::PreparedImage made = media::naming_errors(
          pending.name, [&] { return processor_->prepare(pending.image, pending.size); });
      made.digest = digest;
      remember(image = std::make_shared<const media::PreparedImage>(std::move(made)));
    }
    placed[i] = {std::move(image), std::move(pending.places)};
  });
  return placed;
}

ChatImages::Prepared ChatImages::recall(const media::Digest& digest) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(recent_, digest, &media::PreparedImage::digest);
  if (found == recent_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found);
  return *found;
}

void ChatImages::remember(Prepared image) const {
  constexpr int64_t kMostKeptBytes = 256 << 20, kMostKept = 1024;
  const std::lock_guard lock(mutex_);
  recent_.push_front(std::move(image));
  int64_t bytes = 0, count = 0;
  const auto overflows = [&](const Prepared& kept) {
    for (const media::Pixels& view : kept->views) bytes += 3 * view.area();
    return bytes > kMostKeptBytes || ++count > kMostKept;
  };
  recent_.erase(std::find_if(recent_.begin(), recent_.end(), overflows), recent_.end());
}

}  // namespace plancha

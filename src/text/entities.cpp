#include "text/entities.h"

#include <algorithm>

#include "text/stream_decoder.h"
#include "text/token_places.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

std::pair<Tokens, Tokens> added_around(const Tokenizer& tokenizer) {
  const Tokens whole = tokenizer.encode("a").ids;
  const auto bare = std::ranges::search(whole, tokenizer.encode("a", {.add_special_tokens = false}).ids);
  return {{whole.begin(), bare.begin()}, {bare.end(), whole.end()}};
}

std::vector<Entity> find_entities(const Tokenizer& tokenizer, std::string_view text, const Tokens& tokens,
                                  const Matrix& scores, const std::vector<std::string>& labels) {
  const auto [before, after] = added_around(tokenizer);
  const auto own = std::span(tokens).subspan(before.size(), tokens.size() - before.size() - after.size());
  const std::vector<TokenPlace> places = place_tokens(tokenizer, text, own);
  struct Tag {
    std::string_view name;
    bool begins;
    float score;
  };
  const auto tag_of = [&](size_t index) {
    const std::span<const float> row = scores.row(int64_t(before.size() + index));
    const auto best = std::ranges::max_element(row);
    const std::string_view label = labels.at(best - row.begin());
    return Tag{label.substr(label.starts_with("B-") || label.starts_with("I-") ? 2 : 0),
               label.starts_with("B-"), *best};
  };

  std::vector<Entity> entities;
  for (size_t first = 0, end = 0; first < own.size(); first = end) {
    Entity entity{.entity_group = std::string(tag_of(first).name)};
    StreamDecoder decoder(tokenizer);
    for (; end < own.size() &&
           (end == first || (tag_of(end).name == entity.entity_group && !tag_of(end).begins));
         ++end) {
      entity.score += tag_of(end).score;
      entity.word += decoder.push(own[end]);
    }
    if (entity.entity_group == "O") continue;
    entity.score /= float(end - first);
    entity.word += decoder.finish();
    const auto members = std::span(places).subspan(first, end - first);
    const auto visible =
        std::ranges::find_if(members, [](TokenPlace place) { return place.end > place.start; });
    const size_t stop = members.back().end, start = visible == members.end() ? stop : visible->start;
    if (std::ranges::any_of(members, &TokenPlace::unknown)) entity.word = text.substr(start, stop - start);
    entity.start = int(count_characters(text.substr(0, start)));
    entity.end = int(count_characters(text.substr(0, stop)));
    entities.push_back(std::move(entity));
  }
  return entities;
}

}  // namespace plancha::text

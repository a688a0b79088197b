#include "checkpoint/hub_name.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "checkpoint/gguf.h"
#include "checkpoint/http.h"
#include "checkpoint/hub_settings.h"

namespace plancha {
namespace {

// Q4_K_M, then those of about its size, then larger ones, and only then those that lose much more.
constexpr std::string_view kQuantisations[] = {
    "Q4_K_M",  "Q4_K",      "Q4_K_S",  "Q4_K_L", "Q4_K_XL", "IQ4_NL",  "IQ4_XS",  "Q4_0",   "Q4_1",
    "MXFP4",   "MXFP4_MOE", "Q5_K_S",  "Q5_K_M", "Q5_K",    "Q5_K_L",  "Q5_K_XL", "Q5_0",   "Q5_1",
    "Q6_K",    "Q6_K_L",    "Q6_K_XL", "Q8_0",   "Q8_K_XL", "Q3_K_XL", "Q3_K_L",  "Q3_K_M", "Q3_K",
    "IQ3_M",   "Q3_K_S",    "IQ3_S",   "IQ3_XS", "IQ3_XXS", "BF16",    "F16",     "FP16",   "F32",
    "Q2_K_XL", "Q2_K_L",    "Q2_K",    "IQ2_M",  "IQ2_S",   "IQ2_XS",  "IQ2_XXS", "IQ1_M",  "IQ1_S"};

// NAME or OWNER/NAME, by the Hub's rules.
bool is_hub_id(std::string_view id) {
  constexpr size_t kLongest = 193;
  const std::string parts = formatted("/{}/", lower_case(id));
  const auto holds = [&](const char* text) { return parts.contains(text); };
  return id.size() <= kLongest &&
         parts.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-/") == parts.npos &&
         std::ranges::count(id, '/') <= 1 &&
         std::ranges::none_of(std::array{"//", "--", "..", "/.", "/-", "./", "-/", ".gguf/"}, holds);
}

// Whether `word` stands by itself in a file's name: Q6_K is not in Q6_K_L, nor F16 in BF16.
bool has_word(const std::string& file, std::string_view word) {
  const std::string name = "/" + lower_case(file) + "/";
  for (size_t at = 0; (at = name.find(lower_case(word), at + 1)) != name.npos;)
    if (at + word.size() < name.size() && std::string_view("/-._").contains(name[at - 1]) &&
        std::string_view("/-.").contains(name[at + word.size()]))
      return true;
  return false;
}

// Cuts `text` at the mark, and returns what followed.
std::optional<std::string> cut_after(std::string& text, std::string_view mark) {
  const size_t at = text.find(mark);
  if (at == text.npos) return std::nullopt;
  std::string rest = text.substr(at + mark.size());
  text.resize(at);
  return rest;
}

// What follows the Hub's host, if the text is an address there.
std::optional<std::string> hub_path(std::string_view model) {
  for (const std::string& start : {hub_endpoint() + "/", std::string("hf://")})
    if (model.starts_with(start)) return std::string(model.substr(start.size()));
  for (const std::string_view start : {"https://", "http://", "www."})
    if (model.starts_with(start)) model.remove_prefix(start.size());
  for (const std::string_view host : {"huggingface.co/", "hf.co/"})
    if (lower_case(model).starts_with(host)) return std::string(model.substr(host.size()));
  return std::nullopt;
}

HubName parse_short_name(std::string id) {
  std::string quant = cut_after(id, ":").value_or("");
  std::optional<std::string> revision = cut_after(id, "@");
  return {std::move(id), std::move(revision), quant == "latest" ? "" : std::move(quant)};
}

// ID, then perhaps a page such as tree/REVISION, blob/REVISION/FILE or discussions.
HubName parse_address(std::string path, std::string_view model) {
  cut_after(path, "#");
  std::string query = cut_after(path, "?").value_or("");
  while (path.ends_with('/')) path.pop_back();
  if (path.find_first_of(":@") != path.npos) return parse_short_name(path);
  std::vector<std::string> parts;
  for (const auto part : std::views::split(path, '/')) parts.push_back(url_unescape(std::string_view(part)));
  const auto is_any = [&](size_t index, std::initializer_list<std::string_view> words) {
    return index < parts.size() && std::ranges::contains(words, parts[index]);
  };
  if (is_any(0, {"datasets", "spaces", "collections", "papers", "docs", "blog"}))
    fail(ErrorKind::kNotFound, "{} is not a model's page: it is among the Hub's {}", model, parts[0]);
  if (is_any(0, {"models"})) parts.erase(parts.begin());
  const auto is_file_page = [&](size_t index) {
    return index + 1 < parts.size() && is_any(index, {"tree", "blob", "resolve", "raw"});
  };
  const size_t page = std::min<size_t>(is_file_page(1) && !is_file_page(2) ? 1 : 2, parts.size());
  HubName name{join(std::span(parts).first(page), "/")};
  if (is_file_page(page)) {
    name.revision = parts[page + 1];
    const std::span inner = std::span(parts).subspan(page + 2);
    // A folder may hold a GGUF file's parts. Any other file at the top stands for the whole model.
    if (!inner.empty() && (parts[page] == "tree" || inner.size() > 1 || inner[0].ends_with(".gguf")))
      name.quant = join(inner, "/");
  }
  if (auto shown = cut_after(query, "show_file_info=")) {
    cut_after(*shown, "&");
    if (shown->ends_with(".gguf")) name.quant = url_unescape(*shown);
  }
  return name;
}

}  // namespace

HubName parse_hub_name(std::string_view model) {
  const std::optional<std::string> path = hub_path(model);
  if (!path && model.contains("://"))
    fail(ErrorKind::kNotFound, "{} is not on the Hub: download the model, and name its file or folder",
         model);
  const HubName name = path ? parse_address(*path, model) : parse_short_name(std::string(model));
  if (!is_hub_id(name.id))
    fail(ErrorKind::kNotFound, "model '{}' was not found: it is no file, folder or Hub id", model);
  if (name.revision && (name.revision->empty() || !stays_inside(*name.revision)))
    fail(ErrorKind::kInvalidArgument, "'{}' is not a revision", *name.revision);
  return name;
}

std::vector<std::string> gguf_models(const FileNames& files) {
  std::vector<std::string> models;
  for (const std::string& file : files)
    if (file.ends_with(".gguf") && file != kVocabularyFile && !has_word(file, "mmproj") &&
        !has_word(file, "imatrix") && !lower_case("/" + file).contains("/mtp-") &&
        gguf_parts(file)[0] == file)
      models.push_back(file);
  return models;
}

std::vector<std::string> matching_ggufs(const std::vector<std::string>& models, const std::string& quant) {
  if (quant.empty()) {
    for (const std::string_view usual : kQuantisations)
      if (auto matches = matching_ggufs(models, std::string(usual)); !matches.empty()) return matches;
    return models;
  }
  if (const std::string first = gguf_parts(quant)[0]; std::ranges::contains(models, first)) return {first};
  std::vector<std::string> matches = models;
  std::erase_if(matches, [&](const std::string& file) { return !has_word(file, quant); });
  return matches;
}

std::optional<std::string> projector_for(const FileNames& files, const std::string& model, bool one_model) {
  constexpr std::array<std::string_view, 5> kBestFirst = {"f16", "fp16", "bf16", "f32", "q8"};
  const auto words_of = [](const std::string& file) {
    std::string stem = lower_case(std::filesystem::path(file).stem().string());
    std::ranges::replace_if(stem, [](char c) { return c == '.' || c == '_'; }, '-');
    std::vector<std::string> words;
    for (const auto word : std::views::split(stem, '-')) words.emplace_back(std::string_view(word));
    return words;
  };
  const std::vector<std::string> own = words_of(model);
  std::optional<std::tuple<int, int, ptrdiff_t, std::string>> best;
  for (const std::string& file : files) {
    if (!file.ends_with(".gguf") || !has_word(file, "mmproj")) continue;
    std::vector<std::string> words = words_of(file);
    const auto format = std::ranges::find_first_of(kBestFirst, words) - kBestFirst.begin();
    std::erase_if(words, [&](const std::string& word) {
      return word == "mmproj" || word == "model" || word == "0" || std::ranges::contains(kBestFirst, word);
    });
    const auto shared =
        int(std::ranges::count_if(words, [&](auto& it) { return std::ranges::contains(own, it); }));
    const std::tuple rank(int(words.size()) - shared, -shared, format, file);
    if ((one_model || shared == std::ssize(words)) && (!best || rank < *best)) best = rank;
  }
  return best.transform([](const auto& rank) { return std::get<std::string>(rank); });
}

std::string gguf_label(const std::vector<std::string>& models, const std::string& file) {
  for (const std::string_view quant : kQuantisations)
    if (has_word(file, quant) && matching_ggufs(models, std::string(quant)).size() == 1)
      return std::string(quant);
  return file;
}

}  // namespace plancha

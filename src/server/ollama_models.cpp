// Ollama's routes that describe models. None of them loads one.
#include <openssl/sha.h>

#include <ctime>

#include "server/endpoints.h"
#include "server/output.h"
#include "text/tokenizer.h"

namespace plancha::server {
namespace {

constexpr const char* kOllamaVersion = "0.14.0";  // clients refuse a server whose version is too low for them

Json model_details(const ListedModel& model) {
  const auto count = double(model.info.parameters);
  std::string format = model.info.formats.front().first;
  std::ranges::transform(format, format.begin(),
                         [](char c) { return c >= 'a' && c <= 'z' ? char(c - 'a' + 'A') : c; });
  return {{"parent_model", ""},
          {"format", model.gguf ? "gguf" : "safetensors"},
          {"family", model.info.model_type},
          {"families", Json::array({model.info.model_type})},
          {"parameter_size",
           count >= 1e9 ? formatted("{:.1f}B", count / 1e9) : formatted("{:.2f}M", count / 1e6)},
          {"quantization_level", format}};
}

/// The digest only tells models apart: it is not of their files, which would take minutes to read.
Json model_entry(const ListedModel& model) {
  const std::string identity = formatted("{}\n{}\n{}", model.name, model.bytes, model.info.config);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(identity.data()), identity.size(), digest.data());
  return {{"name", model.name},
          {"model", model.name},
          {"modified_at", timestamp(model.modified)},
          {"size", model.bytes},
          {"digest", join(digest, "", "{:02x}")},
          {"details", model_details(model)}};
}

Tokenizer listed_tokenizer(const Call& call, const ListedModel& model) {
  for (const ResidentModel& resident : call.models.loaded())
    if (resident.info.name == model.info.name) return std::get<LLM>(resident.served->handle).tokenizer();
  return Tokenizer(std::make_shared<text::Tokenizer>(
      open_checkpoint(model.info.name, {.weights = false, .offline = true})));
}

}  // namespace

Response ollama_tags(const Call& call) {
  Json models = Json::array();
  for (const ListedModel& model : call.models.available()) models.push_back(model_entry(model));
  return {.body = dump({{"models", std::move(models)}})};
}

Response ollama_ps(const Call& call) {
  constexpr int64_t kForever = 9'000'000'000;  // Ollama too gives a date centuries away
  Json models = Json::array();
  for (const ResidentModel& model : call.models.loaded()) {
    const int64_t bytes = model.info.weight_bytes + model.metrics.pages_allocated * model.metrics.page_bytes;
    models.emplace_back(model_entry(model))
        .update({{"size", bytes},
                 {"size_vram", model.info.device.starts_with("cpu") ? 0 : bytes - model.info.host_bytes},
                 {"expires_at", timestamp(model.expires.value_or(kForever))},
                 {"context_length", model.info.context}});
  }
  return {.body = dump({{"models", std::move(models)}})};
}

Response ollama_show(const Call& call) {
  const Body body(call.request);
  const ListedModel model =
      call.models.describe((body["name"] && !body["model"] ? body["name"] : body["model"]).view());
  const ModelInfo& info = model.info;
  Json capabilities = Json::array();
  std::string source;
  if (model.purpose == "embedding") capabilities.push_back("embedding");
  if (model.purpose == "generation") {
    const Tokenizer tokenizer = listed_tokenizer(call, model);
    source = tokenizer.chat_template();
    capabilities.push_back("completion");
    if (!source.empty()) capabilities.push_back("tools");
    if (lower_case(source).contains("think")) capabilities.push_back("thinking");
    if (info.images) capabilities.push_back("vision");
    if (can_fill_in(tokenizer)) capabilities.push_back("insert");
  }
  Json numbers{{"general.architecture", info.model_type},
               {"general.basename", model.name},
               {"general.parameter_count", info.parameters}};
  for (const auto& [key, value] : {std::pair{"context_length", info.context},
                                   {"embedding_length", info.hidden_size},
                                   {"block_count", info.layers},
                                   {"attention.head_count", info.heads},
                                   {"attention.head_count_kv", info.kv_heads},
                                   {"vocab_size", info.vocab_size}})
    numbers[formatted("{}.{}", info.model_type, key)] = value;
  return {.body = dump({{"modified_at", timestamp(model.modified)},
                        {"template", source},
                        {"details", model_details(model)},
                        {"model_info", std::move(numbers)},
                        {"capabilities", std::move(capabilities)}})};
}

Response ollama_version(const Call& /*call*/) {
  return {.body = dump({{"version", kOllamaVersion}, {"plancha", version()}})};
}

}  // namespace plancha::server

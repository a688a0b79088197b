#include "api/c/options.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "api/c/boundary.h"

namespace plancha::c {
namespace {

// Tools and schemas keep their keys in the order written.
using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 128;

Json parse(const char* text) {
  try {
    return Json::parse(text ? text : "{}", [](int depth, Json::parse_event_t, Json&) {
      if (depth > kMaxDepth) fail(ErrorKind::kInvalidArgument, "JSON is nested over {} deep", kMaxDepth);
      return true;
    });
  } catch (const Json::exception& error) {
    fail(ErrorKind::kInvalidArgument, "options are not valid JSON: {}", error.what());
  }
}

/// One key's value, converted only where nothing is lost.
struct Field {
  std::string_view key;
  const Json& value;

  void expect(bool holds, std::string_view what) const {
    if (!holds) fail(ErrorKind::kInvalidArgument, "{} must be {}, not {:.60}", key, what, value.dump());
  }

  void read(bool& out) const {
    expect(value.is_boolean(), "true or false");
    out = value.get<bool>();
  }
  void read(float& out) const {
    expect(value.is_number(), "a number");
    out = value.get<float>();
  }
  void read(std::string& out) const {
    expect(value.is_string(), "a string");
    out = value.get<std::string>();
  }
  template <std::integral T>
  void read(T& out) const {
    expect(value.is_number_integer(), "an integer");
    expect(value.is_number_unsigned() ? std::in_range<T>(value.get<uint64_t>())
                                      : std::in_range<T>(value.get<int64_t>()),
           "in range");
    out = value.get<T>();
  }
  void read(EarlyStopping& out) const {
    expect(value.is_boolean() || value == "never", "true, false or \"never\"");
    out = value == "never" ? EarlyStopping::kNever
          : value == true  ? EarlyStopping::kTrue
                           : EarlyStopping::kFalse;
  }
  void read(std::map<int32_t, float>& out) const {
    expect(value.is_object(), "a map from token ids to numbers");
    for (const auto& [name, number] : value.get_ref<const Json::object_t&>()) {
      int32_t token = 0;
      const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), token);
      expect(error == std::errc() && end == name.data() + name.size(), "keyed by token ids");
      Field{key, number}.read(out[token]);
    }
  }
  template <class T>
  void read(std::optional<T>& out) const {
    read(out.emplace());
  }
  /// A lone value reads as a list of one.
  template <class T>
  void read(std::vector<T>& out) const {
    if (!value.is_array()) return read(out.emplace_back());
    for (const Json& element : value) Field{key, element}.read(out.emplace_back());
  }
};

/// A JSON object whose keys must all be taken. A null value leaves the default.
class Options {
 public:
  explicit Options(Json object) : object_(std::move(object)) {
    Field{"options", object_}.expect(object_.is_object(), "a JSON object");
  }

  template <class T>
  void take(const char* key, T& out) {
    if (const Json value = remove(key); !value.is_null()) Field{key, value}.read(out);
  }
  void take_json(const char* key, std::string& out) {
    if (const Json value = remove(key); !value.is_null()) out = value.dump();
  }
  void finish() const {
    if (!object_.empty()) fail(ErrorKind::kInvalidArgument, "unknown option {}", object_.begin().key());
  }

 private:
  Json remove(const char* key) {
    Json value = std::move(object_[key]);
    object_.erase(key);
    return value;
  }

  Json object_;
};

void take_generate_options(Options& from, GenerateOptions& options) {
  from.take("max_new_tokens", options.max_new_tokens);
  from.take("min_new_tokens", options.min_new_tokens);
  from.take("do_sample", options.do_sample);
  from.take("temperature", options.temperature);
  from.take("top_k", options.top_k);
  from.take("top_p", options.top_p);
  from.take("min_p", options.min_p);
  from.take("repetition_penalty", options.repetition_penalty);
  from.take("no_repeat_ngram_size", options.no_repeat_ngram_size);
  from.take("num_beams", options.num_beams);
  from.take("length_penalty", options.length_penalty);
  from.take("early_stopping", options.early_stopping);
  from.take("eos_token_ids", options.eos_token_ids);
  from.take("pad_token_id", options.pad_token_id);
  from.take("seed", options.seed);
  from.take("n", options.n);
  from.take("presence_penalty", options.presence_penalty);
  from.take("frequency_penalty", options.frequency_penalty);
  from.take("logit_bias", options.logit_bias);
  from.take("logprobs", options.logprobs);
  from.take("stop", options.stop);
  from.take_json("json_schema", options.json_schema);
}

}  // namespace

LoadOptions read_load_options(const char* json, Task* task) {
  Options from(parse(json));
  LoadOptions options;
  from.take("device", options.device);
  from.take("dtype", options.dtype);
  from.take("quantize", options.quantize);
  from.take("gpu_layers", options.gpu_layers);
  from.take("threads", options.threads);
  from.take("tier", options.tier);
  from.take("context", options.context);
  from.take("cache_bytes", options.cache_bytes);
  from.take("cache_type", options.cache_type);
  from.take("max_sequences", options.max_sequences);
  from.take("max_queue", options.max_queue);
  from.take("draft", options.draft);
  from.take("prompt_lookup", options.prompt_lookup);
  from.take("activation", options.activation);
  from.take("logits_processor", options.logits_processor);
  if (task) {
    std::string name = "auto";
    from.take("task", name);
    *task = parse_task(name);
  }
  from.finish();
  return options;
}

GenerateOptions read_generate_options(const char* json) {
  Options from(parse(json));
  GenerateOptions options;
  take_generate_options(from, options);
  from.finish();
  return options;
}

Conversation read_conversation(const char* messages, const char* json, GenerateOptions* options) {
  Options from(parse(json));
  Conversation conversation{.messages = required(messages, "messages")};
  from.take_json("tools", conversation.tools);
  from.take_json("variables", conversation.variables);
  from.take("tool_choice", conversation.tool_choice);
  from.take("parallel_tool_calls", conversation.parallel_tool_calls);
  if (options) take_generate_options(from, *options);
  from.finish();
  return conversation;
}

EncodeOptions read_encode_options(const char* json) {
  Options from(parse(json));
  EncodeOptions options;
  from.take("prompt_name", options.prompt_name);
  from.take("prompt", options.prompt);
  from.take("normalize", options.normalize);
  from.take("dimensions", options.dimensions);
  from.finish();
  return options;
}

ExportOptions read_export_options(const char* json) {
  Options from(parse(json));
  ExportOptions options;
  from.take("dtype", options.dtype);
  from.take("quantize", options.quantize);
  from.take("tokenizer", options.tokenizer);
  from.take("overwrite", options.overwrite);
  from.take_json("config", options.config);
  from.finish();
  return options;
}

std::vector<Input> read_inputs(const char* json) {
  Json objects = parse(required(json, "inputs"));
  Field{"inputs", objects}.expect(objects.is_array(), "a JSON list");
  std::vector<Input> inputs;
  for (Json& object : objects) {
    Options from(std::move(object));
    Input& input = inputs.emplace_back();
    from.take("tokens", input.tokens);
    from.take("token_types", input.token_types);
    from.take("positions", input.positions);
    from.take("decoder_tokens", input.decoder_tokens);
    from.take("past", input.past);
    from.finish();
  }
  return inputs;
}

CustomKernel read_kernel(const char* json) {
  Options from(parse(json));
  CustomKernel kernel;
  from.take("name", kernel.name);
  from.take("glsl", kernel.glsl);
  from.take("spirv", kernel.spirv);
  from.take("cuda", kernel.cuda);
  from.take("parameters", kernel.parameters);
  from.take("whole_rows", kernel.whole_rows);
  from.finish();
  return kernel;
}

}  // namespace plancha::c

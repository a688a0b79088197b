#include "api/c/options.h"

#include "api/arrays.h"
#include "api/c/boundary.h"
#include "options/fields.h"
#include "options/speech.h"

namespace plancha::c {
namespace {

constexpr size_t kMaxDepth = 128;

/// A JSON object whose keys must all be taken. A null value leaves the default.
class Object {
 public:
  explicit Object(Field object) : object_(std::move(object)), left_(object_.keys()) {}

  Field take(std::string_view key) {
    std::erase(left_, key);
    return object_[key];
  }
  void take(const OptionTable& table) {
    for (const Option& option : table) take(option.name).read(option);
  }
  void finish() const {
    if (!left_.empty()) fail(ErrorKind::kInvalidArgument, "unknown option {}", left_.front());
  }

 private:
  Field object_;
  std::vector<std::string_view> left_;
};

template <class T, class Fill>
T read(const char* json, Fill fill) {
  const JsonText text(json ? json : "{}", "the options' text", kMaxDepth);
  Object from(text.root());
  T result;
  fill(from, result);
  from.finish();
  return result;
}

}  // namespace

LoadOptions read_load_options(const char* json, Task* task) {
  return read<LoadOptions>(json, [&](Object& from, LoadOptions& options) {
    from.take(table_of(options));
    if (task) *task = parse_task(from.take("task").optional_text().value_or("auto"));
  });
}

GenerateOptions read_generate_options(const char* json, GenerateExtras* extras) {
  return read<GenerateOptions>(json, [&](Object& from, GenerateOptions& options) {
    from.take(table_of(options));
    if (!extras) return;
    extras->generation_config = from.take("generation_config").json();
    from.take("logits").read(extras->logits);
    from.take("scores").read(extras->scores);
  });
}

Conversation read_conversation(const char* messages, const char* json, GenerateOptions* options) {
  return read<Conversation>(json, [&](Object& from, Conversation& conversation) {
    conversation.messages = required(messages, "messages");
    conversation.tools = from.take("tools").json();
    conversation.variables = from.take("variables").json();
    from.take("tool_choice").read(conversation.tool_choice);
    from.take("parallel_tool_calls").read(conversation.parallel_tool_calls);
    from.take("allowed_tools").read(conversation.allowed_tools);
    from.take("continue_final_message").read(conversation.continue_final_message);
    if (options) from.take(table_of(*options));
  });
}

EncodeOptions read_encode_options(const char* json) {
  return read<EncodeOptions>(json, [](Object& from, EncodeOptions& options) {
    from.take("prompt_name").read(options.prompt_name);
    from.take("prompt").read(options.prompt);
    from.take("max_length").read(options.max_length);
    from.take("precision").read(options.precision);
    from.take("normalize").read(options.normalize);
    from.take("dimensions").read(options.dimensions);
    from.take("truncate").read(options.truncate);
    from.take("cache_salt").read(options.cache_salt);
  });
}

RerankOptions read_rerank_options(const char* json) {
  return read<RerankOptions>(json, [](Object& from, RerankOptions& options) {
    from.take("max_length").read(options.max_length);
    from.take("activation").read(options.activation);
    from.take("softmax").read(options.softmax);
    from.take("prompt_name").read(options.prompt_name);
    from.take("prompt").read(options.prompt);
    from.take("truncate").read(options.truncate);
    from.take("cache_salt").read(options.cache_salt);
  });
}

TranscribeOptions read_transcribe_options(const char* json) {
  return read<TranscribeOptions>(
      json, [](Object& from, TranscribeOptions& options) { from.take(table_of(options)); });
}

ExportOptions read_export_options(const char* json) {
  return read<ExportOptions>(json, [](Object& from, ExportOptions& options) {
    from.take("dtype").read(options.dtype);
    from.take("quantize").read(options.quantize);
    from.take("tokenizer").read(options.tokenizer);
    from.take("overwrite").read(options.overwrite);
    options.config = from.take("config").json();
  });
}

std::vector<Input> read_inputs(const char* json, std::span<const Array> arrays) {
  const Tensors tensors = borrow_arrays(arrays);
  const auto matrix = [&](const Field& name) -> Matrix {
    if (!name) return {};
    const auto found = tensors.find(name.view());
    if (found == tensors.end()) name.refuse("names no array");
    return {found->second.rows(), found->second.columns(), found->second.to_floats()};
  };
  const JsonText text(required(json, "inputs"), "inputs", kMaxDepth);
  std::vector<Input> inputs;
  for (const Field& object : text.root("inputs").list()) {
    Object from(object);
    Input& input = inputs.emplace_back();
    from.take("tokens").read(input.tokens);
    from.take("token_types").read(input.token_types);
    from.take("positions").read(input.positions);
    from.take("decoder_tokens").read(input.decoder_tokens);
    from.take("past").read(input.past);
    input.embeddings = matrix(from.take("embeddings"));
    input.decoder_embeddings = matrix(from.take("decoder_embeddings"));
    from.finish();
  }
  return inputs;
}

CustomKernel read_kernel(const char* json) {
  return read<CustomKernel>(json, [](Object& from, CustomKernel& kernel) {
    from.take("name").read(kernel.name);
    from.take("glsl").read(kernel.glsl);
    from.take("spirv").read(kernel.spirv);
    from.take("cuda").read(kernel.cuda);
    from.take("parameters").read(kernel.parameters);
    from.take("whole_rows").read(kernel.whole_rows);
  });
}

}  // namespace plancha::c

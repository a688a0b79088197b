
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

namespace plancha::cli {
namespace {

void print_path(const std::string& path, bool json) {
  write_result(json ? json_line({{"path", path}}) : path + "\n");
}

}  // namespace

std::string_view command_for(const ModelInfo& model) {
  switch (model.task) {
    case Task::kCausalLM:
      return "chat";
    case Task::kSeq2SeqLM:
      return "generate";
    case Task::kSequenceClassification:
      return model.labels.size() <= 1 ? "rerank" : "classify";
    case Task::kTokenClassification:
      return "classify";
    case Task::kSpeechRecognition:
      return "transcribe";
    default:
      return "embed";
  }
}

void run_inspect(const Arguments& arguments) {
  const ModelInfo model = inspect(arguments.model, arguments.load);
  if (arguments.json) {
    Json formats = Json::object();
    for (const auto& [format, bytes] : model.formats) formats[format] = bytes;
    return write_result(json_line({{"name", model.name},
                                   {"model_type", model.model_type},
                                   {"task", task_name(model.task)},
                                   {"layers", model.layers},
                                   {"hidden_size", model.hidden_size},
                                   {"heads", model.heads},
                                   {"kv_heads", model.kv_heads},
                                   {"head_dim", model.head_dim},
                                   {"vocab_size", model.vocab_size},
                                   {"context", model.context},
                                   {"labels", model.labels},
                                   {"parameters", model.parameters},
                                   {"weight_bytes", model.weight_bytes},
                                   {"formats", formats},
                                   {"cache_bytes_per_token", model.cache_bytes_per_token},
                                   {"state_bytes", model.state_bytes},
                                   {"images", model.images},
                                   {"fits", model.fits},
                                   {"device", model.device},
                                   {"host_bytes", model.host_bytes},
                                   {"context_that_fits", model.context_that_fits}}));
  }
  std::vector<std::string> formats;
  for (const auto& [format, bytes] : model.formats)
    formats.push_back(format + " " + human_bytes(double(bytes)));
  print_line("model       {}: {}, {}", model.name, model.model_type, task_name(model.task));
  print_line("shape       {} layers of width {}; {} heads of {}, {} for keys and values", model.layers,
             model.hidden_size, model.heads, model.head_dim, model.kv_heads);
  print_line("vocabulary  {} tokens", model.vocab_size);
  print_line("context     {} tokens", model.context);
  if (!model.labels.empty()) print_line("labels      {}", join(model.labels, ", "));
  print_line("parameters  {:.1f} million", double(model.parameters) / 1e6);
  print_line("weights     {} ({})", human_bytes(double(model.weight_bytes)), join(formats, ", "));
  print_line("cache       {} a token, {} for a full context",
             human_bytes(double(model.cache_bytes_per_token)),
             human_bytes(double(model.cache_bytes_per_token) * model.context));
  if (model.state_bytes > 0)
    print_line("state       {} a snapshot, and twice that for each running sequence",
               human_bytes(double(model.state_bytes)));
  if (!model.fits) return print_line("here        {}", model.device);
  print_line("here        fits, with {} {} tokens of context",
             model.context_that_fits < model.context ? "about" : "all", model.context_that_fits);
  print_line("placed on   {}", model.device);
}

void run_tokenize(const Arguments& arguments) {
  const std::string text = text_argument(*arguments.text, true);
  const Tokens ids = Tokenizer(arguments.model, show_transfer).encode(text, !arguments.no_special_tokens);
  write_result(arguments.json ? json_line({{"ids", ids}}) : formatted("{}\n", join(ids, " ")));
}

void run_pull(const Arguments& arguments) {
  print_path(pull(arguments.model, {.progress = show_transfer}), arguments.json);
}

void run_export(const Arguments& arguments) {
  const InterruptScope interrupts;  // so that partial files are removed
  export_model(arguments.model, arguments.output,
               {.dtype = arguments.export_dtype,
                .quantize = arguments.load.quantize,
                .tokenizer = !arguments.no_tokenizer,
                .progress = show_transfer,
                .overwrite = arguments.overwrite});
  print_path(arguments.output, arguments.json);
}

}  // namespace plancha::cli

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plancha/types.h"

// How a model is loaded. Wherever one is named, it is a Hub id, a folder, a .gguf file or repo:QUANT.
namespace plancha {

/// The head on top of a model.
enum class Task {
  kAuto,  // the one that the checkpoint was saved with; none for a sentence-transformers embedder
  kCausalLM,
  kSeq2SeqLM,
  kFeatureExtraction,
  kSequenceClassification,
  kTokenClassification,
  kQuestionAnswering,
  kMaskedLM,
  kSpeechRecognition,
};

/// "auto", "causal-lm", "seq2seq-lm", "feature-extraction", "sequence-classification",
/// "token-classification", "question-answering", "masked-lm" or "speech-recognition".
std::string_view task_name(Task task);
Task parse_task(std::string_view name);

struct LoadOptions {
  std::string device = "auto";      // "cpu", "vulkan[:N]", "cuda[:N]", or a list with commas to split layers
  std::string dtype = "auto";       // "float32", or "stored": float32 only if most weights are
  std::string quantize;             // "q8_0", "q4_0" or "q4_k_m"
  std::optional<int> gpu_layers;    // by default, or if negative, as many as fit
  int threads = 0;                  // of the CPU back end; 0 for every usable core
  std::string tier;                 // one of DeviceInfo::tiers; empty for the best
  int context = 0;                  // most tokens in a sequence; 0 for the model's own limit
  int64_t cache_bytes = 0;          // most memory for keys and values; 0 for what the device has
  std::string cache_type = "auto";  // or "q8": keys and values in 8 bits, for half the memory
  int max_sequences = 256;          // generated at once; the rest wait
  int max_queue = 0;          // requests that may wait before a request fails as kBusy; 0 for any number
  std::string draft;          // a small model with the same vocabulary, for speculative decoding
  bool prompt_lookup = true;  // speculative decoding from repeats in the sequence itself
  ProgressCallback progress;
  // Registered kernels; see kernel.h.
  std::string activation;        // in place of the one that the config names
  std::string logits_processor;  // changes a language model's logits; minus infinity bans a token
  /// Reuse a prefix only by whole pages, so that a caller cannot learn another's prompt a token at a time.
  bool whole_pages = false;
  /// Read special tokens, such as <|im_end|>, in system and developer messages. Elsewhere they are text.
  bool trust_system_messages = false;
  /// Take a Hub model from the cache alone, and make no request.
  bool local_files_only = false;
  std::string cache_dir;             // of the Hub's models, in place of the environment's
  std::optional<std::string> token;  // likewise; an empty one sends none
  std::string subfolder;             // of the folder or the Hub's repository, that holds the model
  std::string config_overrides;      // a JSON object, whose keys replace those of config.json
  /// Speculative decoding by the model's own prediction layer, if it has one and there is no draft.
  bool mtp = true;
  /// The file that holds a GGUF model's vision tower: a path, a file of its repository, or "none". By default
  /// it is looked for beside the model.
  std::string mmproj;
  /// Layers whose experts stay in host memory; by default as few as fit.
  std::optional<int> cpu_experts;
  /// LoRA adapters, each as [NAME=]ADAPTER: a PEFT folder or Hub id, or a GGUF file. A call uses the first,
  /// unless GenerateOptions::lora says otherwise.
  std::vector<std::string> lora;
};

struct ModelInfo {
  std::string name;        // as it was given
  std::string model_type;  // "llama", "bert", ...
  Task task = Task::kAuto;
  std::string config;               // config.json, or its equal for a GGUF file
  std::string generation_config;    // generation_config.json, likewise
  std::vector<std::string> labels;  // of a classifier
  int layers = 0, hidden_size = 0, heads = 0, kv_heads = 0, head_dim = 0, vocab_size = 0, context = 0;
  int64_t parameters = 0, weight_bytes = 0;
  int64_t cache_bytes_per_token = 0;
  int64_t state_bytes = 0;  // of recurrent layers, at any length; a sequence that runs has two such states
  std::vector<std::pair<std::string, int64_t>> formats;  // each weight format and its bytes, largest first
  /// Where it runs, with what in host memory and why, in one line; or the sizes, if it does not fit.
  std::string device;
  std::string path;        // of the folder or GGUF file that it was read from; empty if it is not downloaded
  bool images = false;     // whether a chat may hold images, or an embedder takes them
  bool fits = true;        // in this machine's free memory
  int64_t host_bytes = 0;  // of weight_bytes
  int context_that_fits = 0;  // of one sequence; inspect() estimates it
  /// Their names. The model's own comes first, if it is itself one.
  std::vector<std::string> adapters;
};

/// A model's shape, its memory needs, and where it would run now. No weights are downloaded or loaded.
ModelInfo inspect(const std::string& model, const LoadOptions& options = {});

struct DeviceInfo {
  std::string id;  // as LoadOptions::device takes it
  std::string name;
  std::string kind;  // "discrete GPU", "integrated GPU", "software GPU" or "CPU"
  std::string driver;
  std::vector<std::string> tiers;  // the kernel sets that it can run; the last is the default
  int64_t memory = 0;
};

std::vector<DeviceInfo> devices();

/// Debug lines on standard error, as with GRILLY_DEBUG=1.
void set_debug_logging(bool enabled);

std::string_view version();

}  // namespace plancha

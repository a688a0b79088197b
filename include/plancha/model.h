#pragma once

#include <memory>
#include <span>

#include "plancha/generation.h"
#include "plancha/load.h"
#include "plancha/tokenizer.h"

namespace plancha {

/// Among an Input's tokens: the place of an embedding that stands for none.
constexpr int32_t kNoToken = -1;

/// One sequence, with no padding.
struct Input {
  Tokens tokens;
  Tokens token_types, positions;  // a token each, or empty for the model's defaults
  Tokens decoder_tokens;          // of an encoder-decoder; empty runs the encoder alone
  /// transformers' past_key_values: results leave out this many leading tokens (the decoder's, in an
  /// encoder-decoder). If an earlier call had them, they are in the cache and are not computed again.
  int past = 0;
  /// transformers' inputs_embeds: rows in place of the leading tokens' embeddings. Those tokens may be
  /// kNoToken, or all be left out. Only inputs with the very same rows share their past. For Whisper,
  /// `embeddings` are a window's features, a row a frame.
  Matrix embeddings, decoder_embeddings;
};

/// A row a token, unless noted.
struct Forward {
  /// One row for sequence classification; two columns, start and end, for question answering.
  Matrix logits;
  Matrix last_hidden_state;           // for feature extraction
  Matrix pooler_output;               // one row; for feature extraction, if the checkpoint has a pooler
  std::vector<Matrix> hidden_states;  // if asked for: as in transformers, the embeddings and each layer's
  /// Of an encoder-decoder's encoder, unless Input::past is set.
  Matrix encoder_last_hidden_state;
  std::vector<Matrix> encoder_hidden_states;
};

/// Calls into the caller's code at each step of generate(), on the caller's thread. Sequences advance
/// together. There is a row for each prompt times n, or times num_beams, and `generated` has its new tokens.
struct Hooks {
  /// Changes the scores after the penalties and before temperature and filters.
  std::function<void(std::span<const Tokens> generated, Matrix& scores)> logits_processor;
  /// Says which rows end with the token just added. In a beam search the rows are the candidates.
  std::function<std::vector<bool>(std::span<const Tokens> generated, const Matrix& scores)> stopping_criteria;
  /// Gets each step's tokens, one a row. Not with beams.
  std::function<void(const Tokens& step)> streamer;
  ProgressCallback progress;
};

/// The rest of what transformers' generate() takes.
struct GenerateExtras {
  std::string generation_config;  // if given, the text of one to use instead of the model's
  /// For GenerateOptions::stop and the config's stop_strings. The token that completes one is kept.
  std::optional<Tokenizer> tokenizer;
  bool logits = false, scores = false;  // which to keep of each step
};

struct Generated {
  std::vector<Completion> completions;
  /// A matrix a step, with the rows that Hooks see: as the model gives them, and after every penalty, hook
  /// and filter. A beam search's scores are log-probabilities.
  std::vector<Matrix> logits, scores;
  std::vector<Tokens> beam_indices;  // of each of a beam search's completions: the row of each token
};

/// Counts since the model was loaded, and its state now.
struct Metrics {
  bool healthy = true;  // false from a device's failure until the model has been loaded again
  std::string failure;  // the cause, while unhealthy
  int64_t running = 0, waiting = 0;
  int64_t pages_in_use = 0;  // held by sequences
  int64_t pages_cached = 0;  // idle, and kept for their prefixes
  int64_t pages_allocated = 0, page_bytes = 0;
  int64_t steps = 0, prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0;
  int64_t preemptions = 0, reloads = 0;
  int64_t encoded_images = 0,
          tower_microseconds = 0;  // that a vision tower has read, and the time that it took
};

struct LoadedModel;

/// Token ids in, arrays out. Like every class here it is a handle: copies share one loaded model, and calls
/// from several threads are batched together.
class Model {
 public:
  explicit Model(const std::string& model, Task task = Task::kAuto, const LoadOptions& options = {});
  /// From the text of a config.json and weights in memory, which are copied.
  Model(const std::string& config, std::span<const Array> weights, Task task,
        const LoadOptions& options = {});

  const ModelInfo& info() const;
  Metrics metrics() const;

  std::vector<Forward> forward(std::span<const Input> inputs, bool hidden_states = false,
                               const ProgressCallback& progress = {}) const;

  /// An encoder-decoder's prompts go to its encoder, and its completions follow the decoder's start token.
  Stream stream(std::vector<Tokens> prompts, const GenerateOptions& options = {}) const;
  std::vector<Completion> generate(std::vector<Tokens> prompts, const GenerateOptions& options = {},
                                   const Hooks& hooks = {}) const;
  /// The same from tokens or embeddings, and an encoder-decoder's first tokens. Penalties, bans and stop
  /// strings pass over prompts that have embeddings with no tokens.
  Generated generate_from(std::span<const Input> inputs, const GenerateOptions& options = {},
                          const Hooks& hooks = {}, const GenerateExtras& extras = {}) const;

  /// For Input::embeddings: the tokens' own. If `stored`, as the table has them, before Gemma's scale.
  Matrix input_embeddings(std::span<const int32_t> tokens, bool stored = false) const;

  /// For the library's own use.
  explicit Model(std::shared_ptr<LoadedModel> loaded) : loaded_(std::move(loaded)) {}
  const std::shared_ptr<LoadedModel>& loaded() const { return loaded_; }

 private:
  std::shared_ptr<LoadedModel> loaded_;
};

}  // namespace plancha

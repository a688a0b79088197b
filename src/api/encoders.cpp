#include "plancha/encoders.h"

#include <algorithm>
#include <cmath>

#include "api/batching.h"
#include "api/dual_encoder.h"
#include "api/loading.h"
#include "api/sentence_input.h"
#include "api/vectors.h"
#include "base/error.h"
#include "text/entities.h"

namespace plancha {
namespace {

using engine::Job;

// A model, and how its texts become inputs.
struct Reader {
  Reader(const Checkpoint& checkpoint, const models::BuildOptions& build, const LoadOptions& options,
         std::optional<int> stated_length)
      : loaded(load_with_tokenizer(checkpoint, build, options)) {
    const int context = loaded.model.info().context;
    cut.max_length =
        std::min(context, stated_length.value_or(loaded.tokenizer->model_max_length().value_or(context)));
  }

  engine::Engine& engine() const { return *loaded.model.loaded()->engine; }

  int max_length(int given) const {
    if (given < 0) fail(ErrorKind::kInvalidArgument, "max_length must not be negative, but is {}", given);
    return given > 0 ? std::min(given, INT32_MAX - 1) : cut.max_length;
  }

  static text::Encoding fitted(int length, bool truncate, size_t index,
                               const std::function<text::Encoding(const text::EncodeOptions&)>& tokenize) {
    text::Encoding encoding = tokenize({.max_length = length + (truncate ? 0 : 1)});
    if (std::ssize(encoding.ids) > length)
      fail(ErrorKind::kInvalidArgument,
           "input {} is longer than the context of {} tokens, and truncate is false", index, length);
    return encoding;
  }

  SentenceSettings settings(const models::SentenceModules& modules, int width) const {
    const char* pooling = std::array{"mean", "max", "cls", "last_token"}[int(modules.pooling)];
    return {modules.prompts,    modules.default_prompt, cut.max_length, width,
            modules.dimensions, modules.similarity,     pooling,        modules.normalize};
  }

  Job job(text::Encoding encoding) const {
    if (engine().network().token_types < 2) encoding.type_ids.clear();
    Job job = engine::reading_job(engine(), {std::move(encoding.ids), std::move(encoding.type_ids)});
    job.readout.values = {*engine().network().last_stack().head};
    return job;
  }

  Job classifying_job(text::Encoding encoding) const {
    Job made = job(std::move(encoding));
    made.readout.pooled = engine::classified_token(engine().network(), made);
    made.readout.first = made.readout.pooled->first_row;
    return made;
  }

  Job pooling_job(text::Encoding encoding, models::SentencePooling pooling, int skipped) const {
    Job made = job(std::move(encoding));
    made.readout.pooled = models::pooled_rows(pooling, engine::prompt_tokens(made), skipped);
    made.readout.first = made.readout.pooled->first_row;
    return made;
  }

  TextModel loaded;
  text::EncodeOptions cut;
};

void sigmoid(Matrix& scores) {
  for (float& score : scores.values) score = 1 / (1 + std::exp(-score));
}

void softmax(Matrix& scores) {
  for (int64_t row = 0; row < scores.rows; ++row) engine::log_softmax(scores.row(row));
  for (float& score : scores.values) score = std::exp(score);
}

bool tags_tokens(const Checkpoint& checkpoint) {
  return models::saved_task(checkpoint) == Task::kTokenClassification;
}

models::SentenceModules embedder_modules(const Checkpoint& checkpoint) {
  models::SentenceModules modules = models::read_sentence_modules(checkpoint);
  if (modules.scores)
    fail(ErrorKind::kInvalidArgument, "{} scores pairs of texts, so it cannot embed: rerank with it",
         checkpoint.name);
  return modules;
}

}  // namespace

struct Embedder::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : modules(embedder_modules(checkpoint)),
        reader(checkpoint, {.sentence = &modules}, options, modules.max_length),
        input(checkpoint, modules, *reader.loaded.tokenizer) {
    if (!reader.engine().network().has_image_encoder) return;
    dual.emplace(checkpoint, options, reader.loaded);
    modules.pooling = models::SentencePooling::kLast;
  }

  int width() const {
    const models::Network& network = reader.engine().network();
    return network.program.plans[network.last_stack().plan].values[*network.last_stack().head].width;
  }

  Encoded encode(size_t count, const std::function<text::Encoding(size_t)>& text, int skipped,
                 const EncodeOptions& options) const {
    const auto make_job = [&](size_t index) {
      text::Encoding encoding = text(index);
      if (dual) dual->end_text(encoding.ids);
      Job job = reader.pooling_job(std::move(encoding), modules.pooling, skipped);
      job.cache_salt = options.cache_salt;
      return job;
    };
    return vectors([&] { return read_rows(reader.engine(), count, make_job, options.progress); }, options);
  }

  Encoded vectors(const std::function<Encoded()>& read, const EncodeOptions& options) const {
    if (options.dimensions < 0 || options.dimensions > width())
      fail(ErrorKind::kInvalidArgument, "dimensions must be from 1 to {}, not {}", width(),
           options.dimensions);
    check_precision(options.precision);
    Encoded result = read();
    if (modules.normalize) normalize_rows(result.values);
    if (const int kept = options.dimensions > 0 ? options.dimensions : modules.dimensions)
      keep_columns(result.values, kept);
    if (options.normalize) normalize_rows(result.values);
    reduce_precision(result.values, options.precision);
    return result;
  }

  text::Encoding tokenize(const std::string& prompt, std::span<const std::string> texts, size_t index,
                          const EncodeOptions& options) const {
    return Reader::fitted(
        reader.max_length(options.max_length), options.truncate, index, [&](const auto& cut) {
          return input.encode(prompt, std::array<std::string_view, 1>{texts[index]}, cut.max_length);
        });
  }

  models::SentenceModules modules;
  Reader reader;
  SentenceInput input;
  std::optional<DualEncoder> dual;
};

Embedder::Embedder(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<State>(open_model(model, options), options)) {}

const Model& Embedder::model() const { return state_->reader.loaded.model; }

Tokenizer Embedder::tokenizer() const { return Tokenizer(state_->reader.loaded.tokenizer); }

SentenceSettings Embedder::settings() const {
  return state_->reader.settings(state_->modules, state_->width());
}

int Embedder::dimensions() const {
  return state_->modules.dimensions > 0 ? std::min(state_->modules.dimensions, state_->width())
                                        : state_->width();
}

Encoded Embedder::encode(std::span<const std::string> texts, const EncodeOptions& options) const {
  const SentenceInput& input = state_->input;
  const std::string prompt = input.prompt(options.prompt, options.prompt_name);
  const auto tokenize = [&](size_t i) { return state_->tokenize(prompt, texts, i, options); };
  return state_->encode(texts.size(), tokenize,
                        input.unpooled(prompt, state_->reader.max_length(options.max_length)), options);
}

Encoded Embedder::encode(std::span<const Image> images, const EncodeOptions& options) const {
  if (!state_->dual)
    fail(ErrorKind::kUnsupported, "{} embeds only texts; CLIP and SigLIP models embed images",
         model().info().name);
  return state_->vectors([&] { return state_->dual->encode(images, options.progress); }, options);
}

std::vector<Matrix> Embedder::token_embeddings(std::span<const std::string> texts,
                                               const EncodeOptions& options) const {
  if (options.precision != "float32") fail(ErrorKind::kUnsupported, "token embeddings come only as float32");
  const Reader& reader = state_->reader;
  const std::string prompt = state_->input.prompt(options.prompt, options.prompt_name);
  const auto make_job = [&](size_t i) {
    text::Encoding encoding = state_->tokenize(prompt, texts, i, options);
    if (state_->dual) state_->dual->end_text(encoding.ids);
    Job job = reader.job(std::move(encoding));
    job.readout = {{reader.engine().network().last_stack().hidden_states.back()}, 0, Output{}};
    job.cache_salt = options.cache_salt;
    return job;
  };
  std::vector<Matrix> states;
  read_each(
      reader.engine(), texts.size(), make_job,
      [&](size_t, Matrix& rows) { states.push_back(std::move(rows)); }, options.progress);
  return states;
}

Encoded Embedder::encode(std::span<const Tokens> texts, const EncodeOptions& options) const {
  return state_->encode(texts.size(), [&](size_t i) { return text::Encoding{texts[i]}; }, 0, options);
}

bool Embedder::recognizes(std::span<const int32_t> tokens) const {
  const text::Tokenizer& tokenizer = *state_->reader.loaded.tokenizer;
  if (std::ranges::any_of(tokens, [&](int32_t token) { return token < 0 || token >= tokenizer.size(); }))
    return false;
  const auto [before, after] = text::added_around(tokenizer);
  if (tokens.size() < before.size() + after.size()) return false;
  if (!before.empty() || !after.empty())
    return std::ranges::equal(tokens.first(before.size()), before) &&
           std::ranges::equal(tokens.last(after.size()), after);
  // With no special tokens to go by, the text of the model's own ids gives them again, unless it was cut
  // within a character.
  const std::string text = tokenizer.decode(tokens, false);
  return text.ends_with("\uFFFD") || std::ranges::equal(tokenizer.encode(text).ids, tokens);
}

struct Reranker::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : modules(reranker_modules(checkpoint)),
        reader(checkpoint,
               {.task = Task::kSequenceClassification, .sentence = modules.scores ? &modules : nullptr},
               options, modules.max_length),
        input(checkpoint, modules, *reader.loaded.tokenizer),
        squashed(models::scores_are_squashed(checkpoint, int(reader.loaded.model.info().labels.size()))) {
    input.check_pairs(checkpoint.name);
  }

  models::SentenceModules modules;
  Reader reader;
  SentenceInput input;
  bool squashed;
};

Reranker::Reranker(const std::string& model, const LoadOptions& options) {
  const Checkpoint checkpoint = open_model(model, options);
  if (tags_tokens(checkpoint))
    fail(ErrorKind::kInvalidArgument, "{} tags tokens, so it cannot rerank: classify gives its entities",
         model);
  state_ = std::make_shared<State>(checkpoint, options);
}

const Model& Reranker::model() const { return state_->reader.loaded.model; }

Tokenizer Reranker::tokenizer() const { return Tokenizer(state_->reader.loaded.tokenizer); }

SentenceSettings Reranker::settings() const { return state_->reader.settings(state_->modules, 0); }

Encoded Reranker::predict(std::span<const TextPair> pairs, const ProgressCallback& progress,
                          const RerankOptions& options) const {
  const Reader& reader = state_->reader;
  const SentenceInput& input = state_->input;
  const std::string prompt = input.prompt(options.prompt, options.prompt_name);
  const int length = reader.max_length(options.max_length), skipped = input.unpooled(prompt, length);
  const auto make_job = [&](size_t i) {
    text::Encoding encoding = Reader::fitted(length, options.truncate, i, [&](const auto& cut) {
      return input.encode(prompt, std::array<std::string_view, 2>{pairs[i].first, pairs[i].second},
                          cut.max_length);
    });
    Job job = state_->modules.scores
                  ? reader.pooling_job(std::move(encoding), state_->modules.pooling, skipped)
                  : reader.classifying_job(std::move(encoding));
    job.cache_salt = options.cache_salt;
    return job;
  };
  Encoded result = read_rows(reader.engine(), pairs.size(), make_job, progress);
  if (state_->squashed && options.activation) sigmoid(result.values);
  if (options.softmax && result.values.columns > 1) softmax(result.values);
  return result;
}

struct Classifier::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : reader(checkpoint,
               {tags_tokens(checkpoint) ? Task::kTokenClassification : Task::kSequenceClassification},
               options, {}),
        problem(checkpoint.config.get<std::string>("problem_type", "")) {}

  Reader reader;
  std::string problem;
};

Classifier::Classifier(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<State>(open_model(model, options), options)) {}

const Model& Classifier::model() const { return state_->reader.loaded.model; }

Tokenizer Classifier::tokenizer() const { return Tokenizer(state_->reader.loaded.tokenizer); }

Encoded Classifier::classify(std::span<const std::string> texts, const ProgressCallback& progress,
                             const ClassifyOptions& options) const {
  if (model().info().task == Task::kTokenClassification)
    fail(ErrorKind::kInvalidArgument, "{} tags tokens: call entities()", model().info().name);
  const Reader& reader = state_->reader;
  const auto make_job = [&](size_t i) {
    const text::Tokenizer& tokenizer = *reader.loaded.tokenizer;
    const bool pair = i < options.second_texts.size() && options.second_texts[i];
    Job job = reader.classifying_job(
        Reader::fitted(reader.cut.max_length, options.truncate, i, [&](const auto& cut) {
          return pair ? tokenizer.encode_pair(texts[i], *options.second_texts[i], cut)
                      : tokenizer.encode(texts[i], cut);
        }));
    job.cache_salt = options.cache_salt;
    return job;
  };
  Encoded result = read_rows(reader.engine(), texts.size(), make_job, progress);
  Matrix& scores = result.values;
  if (state_->problem == "regression" || !options.activation) return result;
  (state_->problem == "multi_label_classification" || scores.columns == 1 ? sigmoid : softmax)(scores);
  return result;
}

Tagged Classifier::entities(std::span<const std::string> texts, const ProgressCallback& progress) const {
  if (model().info().task != Task::kTokenClassification)
    fail(ErrorKind::kInvalidArgument, "{} labels whole texts: call classify()", model().info().name);
  const Reader& reader = state_->reader;
  const text::Tokenizer& tokenizer = *reader.loaded.tokenizer;
  std::vector<Tokens> tokens(texts.size());
  const auto make_job = [&](size_t i) {
    text::Encoding encoding = tokenizer.encode(texts[i], reader.cut);
    tokens[i] = encoding.ids;
    return reader.job(std::move(encoding));
  };
  Tagged result;
  const auto take = [&](size_t i, Matrix& scores) {
    softmax(scores);
    result.entities.push_back(text::find_entities(tokenizer, texts[i], std::exchange(tokens[i], {}), scores,
                                                  model().info().labels));
  };
  result.tokens = read_each(reader.engine(), texts.size(), make_job, take, progress);
  return result;
}

}  // namespace plancha

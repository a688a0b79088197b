#include "plancha/encoders.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "api/batching.h"
#include "api/loading.h"
#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace plancha {
namespace {

using engine::Job;
using models::SentencePooling;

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

  TextModel loaded;
  text::EncodeOptions cut;
};

void normalize(Matrix& vectors) {
  for (int64_t row = 0; row < vectors.rows; ++row) {
    float squares = 0;
    for (const float value : vectors.row(row)) squares += value * value;
    const float scale = 1 / std::max(std::sqrt(squares), 1e-12F);
    for (float& value : vectors.row(row)) value *= scale;
  }
}

void keep_columns(Matrix& vectors, int columns) {
  if (columns >= vectors.columns) return;
  for (int64_t row = 1; row < vectors.rows; ++row)
    std::memmove(&vectors.values[row * columns], vectors.row(row).data(), columns * sizeof(float));
  vectors.columns = columns;
  vectors.values.resize(vectors.rows * columns);
}

void sigmoid(Matrix& scores) {
  for (float& score : scores.values) score = 1 / (1 + std::exp(-score));
}

}  // namespace

struct Embedder::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : modules(models::read_sentence_modules(checkpoint)),
        reader(checkpoint, {.task = Task::kFeatureExtraction, .sentence = &modules}, options,
               modules.max_length) {}

  int width() const {
    return modules.dense.empty() ? reader.loaded.model.info().hidden_size : modules.dense.back().outputs;
  }

  std::string prompt(const EncodeOptions& options) const {
    const std::string& name = options.prompt_name.empty() ? modules.default_prompt : options.prompt_name;
    if (options.prompt || name.empty()) return options.prompt.value_or("");
    if (!modules.prompts.contains(name))
      fail(ErrorKind::kInvalidArgument, "this model has no prompt named '{}'", name);
    return modules.prompts.at(name);
  }

  text::Encoding tokenize(const std::string& text) const {
    return reader.loaded.tokenizer->encode(
        modules.lower_case && text::is_utf8(text) ? text::lowercase(text) : text, reader.cut);
  }

  // The leading tokens that pooling leaves out.
  int unpooled(const std::string& prompt) const {
    if (modules.pool_prompt || prompt.empty()) return 0;
    const Tokens tokens = tokenize(prompt).ids;
    return int(tokens.size()) -
           (!tokens.empty() && reader.loaded.tokenizer->is_special(tokens.back()) ? 1 : 0);
  }

  Encoded encode(size_t count, const std::function<text::Encoding(size_t)>& text, int skipped,
                 const EncodeOptions& options) const {
    if (options.dimensions < 0 || options.dimensions > width())
      fail(ErrorKind::kInvalidArgument, "dimensions must be from 1 to {}, not {}", width(),
           options.dimensions);
    const auto make_job = [&](size_t index) {
      Job job = reader.job(text(index));
      const int length = engine::prompt_tokens(job);
      const int first =
          modules.pooling == SentencePooling::kLast ? length - 1 : std::min(skipped, length - 1);
      job.readout.first = first;
      job.readout.pooled = {first, modules.pooling == SentencePooling::kFirst ? 1 : length - first};
      return job;
    };
    Encoded result = read_rows(reader.engine(), count, make_job, options.progress);
    if (modules.normalize) normalize(result.values);
    if (const int kept = options.dimensions > 0 ? options.dimensions : modules.dimensions)
      keep_columns(result.values, kept);
    if (options.normalize) normalize(result.values);
    return result;
  }

  models::SentenceModules modules;
  Reader reader;
};

Embedder::Embedder(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<State>(open_model(model, options), options)) {}

const Model& Embedder::model() const { return state_->reader.loaded.model; }

int Embedder::dimensions() const {
  return state_->modules.dimensions > 0 ? std::min(state_->modules.dimensions, state_->width())
                                        : state_->width();
}

Encoded Embedder::encode(std::span<const std::string> texts, const EncodeOptions& options) const {
  const std::string prompt = state_->prompt(options);
  return state_->encode(
      texts.size(), [&](size_t i) { return state_->tokenize(prompt + texts[i]); }, state_->unpooled(prompt),
      options);
}

Encoded Embedder::encode(std::span<const Tokens> texts, const EncodeOptions& options) const {
  return state_->encode(texts.size(), [&](size_t i) { return text::Encoding{texts[i]}; }, 0, options);
}

struct Reranker::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : reader(checkpoint, {Task::kSequenceClassification}, options,
               models::read_sentence_modules(checkpoint).max_length),
        squashed(models::scores_are_squashed(checkpoint, int(reader.loaded.model.info().labels.size()))) {}

  Reader reader;
  bool squashed;
};

Reranker::Reranker(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<State>(open_model(model, options), options)) {}

const Model& Reranker::model() const { return state_->reader.loaded.model; }

Encoded Reranker::predict(std::span<const TextPair> pairs, const ProgressCallback& progress) const {
  const Reader& reader = state_->reader;
  const auto make_job = [&](size_t i) {
    return reader.classifying_job(
        reader.loaded.tokenizer->encode_pair(pairs[i].first, pairs[i].second, reader.cut));
  };
  Encoded result = read_rows(reader.engine(), pairs.size(), make_job, progress);
  if (state_->squashed) sigmoid(result.values);
  return result;
}

struct Classifier::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : reader(checkpoint, {Task::kSequenceClassification}, options, {}),
        problem(checkpoint.config.get<std::string>("problem_type", "")) {}

  Reader reader;
  std::string problem;
};

Classifier::Classifier(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<State>(open_model(model, options), options)) {}

const Model& Classifier::model() const { return state_->reader.loaded.model; }

Encoded Classifier::classify(std::span<const std::string> texts, const ProgressCallback& progress) const {
  const Reader& reader = state_->reader;
  const auto make_job = [&](size_t i) {
    return reader.classifying_job(reader.loaded.tokenizer->encode(texts[i], reader.cut));
  };
  Encoded result = read_rows(reader.engine(), texts.size(), make_job, progress);
  Matrix& scores = result.values;
  if (state_->problem == "regression") return result;
  if (state_->problem == "multi_label_classification" || scores.columns == 1) {
    sigmoid(scores);
    return result;
  }
  for (int64_t row = 0; row < scores.rows; ++row) engine::log_softmax(scores.row(row));
  for (float& score : scores.values) score = std::exp(score);
  return result;
}

}  // namespace plancha

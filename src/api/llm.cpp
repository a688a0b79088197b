#include "plancha/llm.h"

#include <algorithm>
#include <mutex>

#include "api/stream.h"
#include "base/error.h"
#include "engine/jobs.h"
#include "text/chat/template.h"
#include "text/stop_filter.h"
#include "text/stream_decoder.h"

namespace plancha {
namespace {

// Made on first use, by one thread. A failure is thrown again at the next.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(Make make) const {
    const std::lock_guard lock(mutex_);
    return value_ ? *value_ : value_.emplace(make());
  }

 private:
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
};

// Adds the text to pieces of tokens, on the thread that reads them.
class TextSource : public Stream::Source {
 public:
  struct Setup {
    std::shared_ptr<const text::Tokenizer> tokenizer;
    std::shared_ptr<const engine::Rules> rules;
    text::StopFilter stops;
    std::optional<text::ReplyFormat> format;  // of a chat
    bool continues_text;
  };

  TextSource(std::unique_ptr<Stream::Source> tokens, Setup setup)
      : tokens_(std::move(tokens)), setup_(std::move(setup)) {}

  std::optional<Completion> next(engine::Clock::time_point deadline) override {
    std::optional<Completion> piece = tokens_->next(deadline);
    if (!piece) return {};
    Writer& writer = writers_.try_emplace(piece->index, setup_).first->second;
    std::string text;
    size_t used = 0;
    while (used < piece->tokens.size() && !writer.stops.stopped())
      if (const int32_t token = piece->tokens[used++]; is_shown(token))
        text += writer.stops.push(writer.decoder.push(token));
    if (piece->finish_reason) text += writer.stops.push(writer.decoder.finish());
    if (writer.stops.stopped()) {
      tokens_->stop(piece->index);
      piece->tokens.resize(used);
      piece->logprobs.resize(std::min(used, piece->logprobs.size()));
      piece->finish_reason = FinishReason::kStop;
    } else if (piece->finish_reason) {
      text += writer.stops.finish();
    }

    piece->Reply::append(writer.parser ? writer.parser->feed(text) : Reply{text});
    if (!piece->finish_reason) return piece;
    if (writer.parser) piece->Reply::append(writer.parser->finish());
    if (writer.parser && writer.parser->tool_calls() > 0 && piece->finish_reason == FinishReason::kStop)
      piece->finish_reason = FinishReason::kToolCalls;
    writers_.erase(piece->index);
    return piece;
  }

  bool done() const override { return tokens_->done(); }
  void stop(int index) override { tokens_->stop(index); }
  void cancel() override { tokens_->cancel(); }

 private:
  struct Writer {
    explicit Writer(const Setup& setup)
        : decoder(*setup.tokenizer, setup.continues_text), stops(setup.stops), parser(setup.format) {}
    text::StreamDecoder decoder;
    text::StopFilter stops;
    std::optional<text::ReplyParser> parser;
  };

  bool is_shown(int32_t token) const {
    if (setup_.rules->ends_with(token)) return false;
    return !setup_.tokenizer->is_special(token) ||
           (setup_.format && setup_.format->is_marker(setup_.tokenizer->token_bytes(token)));
  }

  std::unique_ptr<Stream::Source> tokens_;
  Setup setup_;
  std::map<int, Writer> writers_;
};

}  // namespace

struct LLM::State {
  State(Model loaded, std::shared_ptr<const text::Tokenizer> tokens)
      : model(std::move(loaded)), pipeline(std::move(tokens)), tokenizer(pipeline) {}

  text::ChatPrompt prepare(const Conversation& conversation, std::string_view schema,
                           const text::Quote& quote) const {
    return chat_template
        .get([&] { return text::ChatTemplate(pipeline->chat_templates(), pipeline->special_tokens()); })
        .prepare(conversation, schema, quote);
  }

  Stream start(std::vector<Tokens> prompts, const GenerateOptions& options,
               std::optional<text::ReplyFormat> format) const {
    const LoadedModel& loaded = *model.loaded();
    const int vocabulary = loaded.info.vocab_size;
    engine::Rules rules = engine::make_rules(options, loaded.generation, vocabulary);
    if (format && !options.eos_token_ids) {
      for (const int32_t token : pipeline->turn_end_tokens())
        if (token < vocabulary && !rules.ends_with(token)) rules.end_tokens.push_back(token);
    }
    auto jobs = engine::prompt_jobs(*loaded.engine, std::move(prompts), std::move(rules), loaded.generation);
    const bool constrained = !options.json_schema.empty();
    const bool continues_text = !format && loaded.info.task == Task::kCausalLM;
    TextSource::Setup setup{pipeline, jobs.front().rules, text::StopFilter(options.stop), std::move(format),
                            continues_text};

    std::function<text::GrammarMatcher()> constrain;
    if (constrained) {
      const auto grammar = text::compile_schema(options.json_schema);
      const auto index = token_index.get([&] { return text::index_tokens(*pipeline, vocabulary); });
      constrain = [=, ends = setup.rules->end_tokens] { return text::GrammarMatcher(grammar, index, ends); };
    }
    auto tokens = generate_tokens(model.loaded(), std::move(jobs), constrain);
    return Stream(std::make_unique<TextSource>(std::move(tokens), std::move(setup)));
  }

  Model model;
  std::shared_ptr<const text::Tokenizer> pipeline;
  Tokenizer tokenizer;
  Lazy<text::ChatTemplate> chat_template;
  Lazy<std::shared_ptr<const text::TokenIndex>> token_index;
};

LLM::LLM(const std::string& model, const LoadOptions& options) {
  const Checkpoint checkpoint = open_model(model, options);
  auto [loaded, tokenizer] = load_with_tokenizer(checkpoint, {models::generation_task(checkpoint)}, options);
  state_ = std::make_shared<State>(std::move(loaded), std::move(tokenizer));
}

const Model& LLM::model() const { return state_->model; }

const Tokenizer& LLM::tokenizer() const { return state_->tokenizer; }

Completion LLM::generate(std::string_view prompt, const GenerateOptions& options) const {
  const std::string text(prompt);
  return stream({&text, 1}, options).collect().front();
}

Stream LLM::stream(std::span<const std::string> prompts, const GenerateOptions& options) const {
  std::vector<Tokens> tokens;
  for (const std::string& prompt : prompts) tokens.push_back(tokenizer().encode(prompt));
  return stream(std::move(tokens), options);
}

Stream LLM::stream(std::vector<Tokens> prompts, const GenerateOptions& options) const {
  return state_->start(std::move(prompts), options, {});
}

Completion LLM::chat(const Conversation& conversation, const GenerateOptions& options) const {
  return stream(conversation, options).collect().front();
}

Stream LLM::stream(const Conversation& conversation, const GenerateOptions& options) const {
  const text::Tokenizer& pipeline = *state_->pipeline;
  text::ChatPrompt prompt = state_->prepare(conversation, options.json_schema,
                                            [&](std::string_view text) { return pipeline.quote(text); });
  GenerateOptions constrained = options;
  constrained.json_schema = std::move(prompt.schema);
  Tokens tokens = pipeline.encode(prompt.text, {.add_special_tokens = false, .quoted = true}).ids;
  return state_->start({std::move(tokens)}, constrained, std::move(prompt.format));
}

std::string LLM::prompt(const Conversation& conversation) const {
  return state_->prepare(conversation, {}, {}).text;
}

}  // namespace plancha

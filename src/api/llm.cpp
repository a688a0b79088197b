#include "plancha/llm.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "api/chat_images.h"
#include "api/lazy.h"
#include "api/marks.h"
#include "api/stream.h"
#include "base/error.h"
#include "engine/jobs.h"
#include "text/chat/reply_parser.h"
#include "text/chat/template.h"
#include "text/stop_filter.h"
#include "text/stream_decoder.h"

namespace plancha {
namespace {

// An agent sends the same tools at every turn, and their grammar takes milliseconds to compile.
class RecentFormats {
 public:
  std::shared_ptr<const text::ReplyFormat> get(text::ReplyLayout layout, const std::string& salt) const {
    std::unique_lock lock(mutex_);
    for (const auto& [its_salt, format] : recent_)
      if (its_salt == salt && format->layout == layout) return format;
    lock.unlock();
    auto format = std::make_shared<const text::ReplyFormat>(std::move(layout));
    if (!format->grammar) return format;
    lock.lock();
    if (recent_.size() == kKept) recent_.pop_front();
    return recent_.emplace_back(salt, std::move(format)).second;
  }

 private:
  static constexpr size_t kKept = 4;
  mutable std::mutex mutex_;
  mutable std::deque<std::pair<std::string, std::shared_ptr<const text::ReplyFormat>>> recent_;
};

// Adds the text to pieces of tokens, on the thread that reads them.
class TextSource : public Stream::Source {
 public:
  struct Setup {
    std::shared_ptr<const text::Tokenizer> tokenizer;
    std::shared_ptr<const engine::Rules> rules;
    text::StopFilter stops;
    std::shared_ptr<const text::ReplyFormat> format;  // of a chat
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
      piece->stop_string = writer.stops.found();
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
        : decoder(*setup.tokenizer, setup.continues_text), stops(setup.stops) {
      if (setup.format) parser.emplace(setup.format);
    }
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

std::shared_ptr<const text::Grammar> grammar_of(const GenerateOptions& options) {
  if (options.regex) return text::compile_regex(*options.regex);
  if (options.choices) return text::compile_choices(*options.choices);
  return options.json_schema.empty() ? nullptr : text::compile_schema(options.json_schema);
}

}  // namespace

struct LLM::State {
  State(Model loaded, std::shared_ptr<const text::Tokenizer> tokens, const LoadOptions& options)
      : model(std::move(loaded)),
        pipeline(std::move(tokens)),
        tokenizer(pipeline),
        trust_system(options.trust_system_messages),
        images(*model.loaded(), *pipeline) {}

  text::ChatPrompt prepare(const Conversation& conversation, const text::PromptStyle& style) const {
    return chat_template
        .get([&] { return text::ChatTemplate(pipeline->chat_templates(), pipeline->special_tokens()); })
        .prepare(conversation, images.style(style));
  }

  std::pair<text::ChatPrompt, ChatTokens> encode(const Conversation& conversation, bool constrained) const {
    const text::Quote quote = [&](std::string_view text) { return pipeline->quote(text); };
    text::ChatPrompt prompt = prepare(conversation, {constrained, quote, trust_system});
    ChatTokens tokens = images.lay_out(prompt, conversation.images, [&](std::string_view piece) {
      return encode(piece, {.add_special_tokens = false, .quoted = true});
    });
    return {std::move(prompt), std::move(tokens)};
  }

  // A prompt that is somewhat too long is counted for its error. One far too long is not read to its end.
  Tokens encode(std::string_view prompt, text::EncodeOptions options) const {
    constexpr int kCounted = 1 << 14;
    const int context = model.info().context;
    options.max_length = std::min(context, INT32_MAX - kCounted) + kCounted;
    Tokens tokens = pipeline->encode(prompt, options).ids;
    if (std::ssize(tokens) == options.max_length)
      fail(ErrorKind::kInvalidArgument, "the prompt has at least {} tokens, but the context holds {}",
           tokens.size(), context);
    return tokens;
  }

  // What ends a turn in one family, such as <|end|>, may part two messages of a reply in another.
  Tokens turn_ends(const text::ChatPrompt& prompt) const {
    Tokens ends = pipeline->turn_end_tokens();
    std::erase_if(ends, [&, markers = prompt.layout.markers()](int32_t token) {
      return prompt.layout.has_headers && markers.contains(pipeline->token_bytes(token));
    });
    for (const std::string_view name : prompt.turn_ends)
      if (const std::optional<int32_t> token = pipeline->find(name)) ends.push_back(*token);
    return ends;
  }

  Stream start(std::vector<Tokens> prompts, const GenerateOptions& options,
               std::optional<text::ChatPrompt> chat, bool continues_text,
               std::vector<PendingImage> pending = {}) const {
    const LoadedModel& loaded = *model.loaded();
    auto jobs = generation_jobs(loaded, std::move(prompts), options,
                                chat && !options.eos_token_ids ? turn_ends(*chat) : Tokens());
    std::shared_ptr<const text::Grammar> grammar = grammar_of(options);
    std::shared_ptr<const text::ReplyFormat> format;
    if (chat) {
      jobs.front().images = images.prepare(std::move(pending), options.cache_salt);
      jobs.front().marks = chat_marks(*pipeline, jobs.front().tokens, chat->reasoning_open);
      format = grammar ? std::make_shared<const text::ReplyFormat>(std::move(chat->layout), grammar)
                       : formats.get(std::move(chat->layout), options.cache_salt);
      grammar = format->grammar;
    }
    const bool is_demanded = format && !format->layout.is_free;
    if (is_demanded && jobs.front().rules->beams > 1)
      fail(ErrorKind::kUnsupported, "beam search cannot force a tool call");
    std::vector<std::string> stops =
        is_demanded ? std::vector<std::string>() : own_stop_strings(loaded, options);
    stops.insert(stops.end(), options.stop.begin(), options.stop.end());
    // A grammar sees each token with its leading space, so the text must keep it.
    continues_text =
        (continues_text && loaded.info.task == Task::kCausalLM) || options.regex || options.choices;
    TextSource::Setup setup{pipeline, jobs.front().rules, text::StopFilter(stops), std::move(format),
                            continues_text};

    std::function<text::GrammarMatcher()> constrain;
    if (grammar) {
      const auto index =
          token_index.get([&] { return text::index_tokens(*pipeline, loaded.info.vocab_size); });
      constrain = [=, ends = setup.rules->end_tokens] { return text::GrammarMatcher(grammar, index, ends); };
    }
    auto tokens = generate_tokens(model.loaded(), std::move(jobs), constrain);
    return Stream(std::make_unique<TextSource>(std::move(tokens), std::move(setup)));
  }

  Model model;
  std::shared_ptr<const text::Tokenizer> pipeline;
  Tokenizer tokenizer;
  bool trust_system;
  ChatImages images;
  Lazy<text::ChatTemplate> chat_template;
  Lazy<std::shared_ptr<const text::TokenIndex>> token_index;
  RecentFormats formats;
};

LLM::LLM(const std::string& model, const LoadOptions& options) {
  const Checkpoint checkpoint = open_model(model, options);
  auto [loaded, tokenizer] = load_with_tokenizer(checkpoint, {models::generation_task(checkpoint)}, options);
  state_ = std::make_shared<State>(std::move(loaded), std::move(tokenizer), options);
}

const Model& LLM::model() const { return state_->model; }

const Tokenizer& LLM::tokenizer() const { return state_->tokenizer; }

Completion LLM::generate(std::string_view prompt, const GenerateOptions& options) const {
  const std::string text(prompt);
  return stream({&text, 1}, options).collect().front();
}

Stream LLM::stream(std::span<const std::string> prompts, const GenerateOptions& options) const {
  std::vector<Tokens> tokens;
  for (const std::string& prompt : prompts) tokens.push_back(state_->encode(prompt, {}));
  return stream(std::move(tokens), options);
}

Stream LLM::stream(std::vector<Tokens> prompts, const GenerateOptions& options) const {
  return state_->start(std::move(prompts), options, {}, true);
}

Completion LLM::chat(const Conversation& conversation, const GenerateOptions& options) const {
  return stream(conversation, options).collect().front();
}

Stream LLM::stream(const Conversation& conversation, const GenerateOptions& options) const {
  auto [prompt, input] = state_->encode(conversation, options.constrained());
  return state_->start({std::move(input.tokens)}, options, std::move(prompt),
                       conversation.continue_final_message, std::move(input.images));
}

std::string LLM::prompt(const Conversation& conversation) const {
  return state_->prepare(conversation, {}).text;
}

Tokens LLM::encode(std::string_view prompt) const { return state_->encode(prompt, {}); }

Tokens LLM::encode(const Conversation& conversation) const {
  return state_->encode(conversation, false).second.tokens;
}

}  // namespace plancha

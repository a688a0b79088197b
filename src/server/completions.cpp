// OpenAI's /v1/completions.
#include "server/choices.h"
#include "server/logprobs.h"
#include "server/options.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

constexpr int kCompletionTokens = 16;  // OpenAI's default
constexpr int64_t kMaxEchoedScores = 2'000'000;

/// A prompt that comes before its completions.
struct Echo {
  std::string text;
  Tokens tokens;
  std::vector<TokenScores> scores;  // of each token but the first
};

size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

class CompletionWriter : public ChoiceWriter {
 public:
  CompletionWriter(const Body& body, const GenerationRequest& request, std::vector<Echo> echoes)
      : ChoiceWriter(body, request, "cmpl-", "text_completion"),
        echoes_(std::move(echoes)),
        copies_(request.options.n) {}

 private:
  void describe(const Completion& piece, bool first, Json& choice) override {
    const Echo* echo = first && !echoes_.empty() ? &echoes_[piece.index / copies_] : nullptr;
    choice["text"] = (echo != nullptr ? echo->text : "") + piece.content;
    Json& table = choice["logprobs"];
    if (!logprobs_) return;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      table[key] = Json::array();
    size_t& offset = offsets_[piece.index];
    if (echo != nullptr) {
      add_prompt(*echo, table);
      offset = count_characters(echo->text);
    }
    for (const TokenScores& scores : piece.logprobs) {
      add_token(scores.chosen.token, &scores, offset, table);
      offset += count_characters(tokenizer_.token_bytes(scores.chosen.token));
    }
  }

  /// The tokenizer may have added special tokens and a leading space, which take no room in the text.
  void add_prompt(const Echo& echo, Json& table) const {
    std::string_view rest = echo.text;
    for (size_t i = 0, offset = 0; i < echo.tokens.size(); ++i) {
      add_token(echo.tokens[i], i > 0 ? &echo.scores[i - 1] : nullptr, offset, table);
      const std::string bytes = tokenizer_.token_bytes(echo.tokens[i]);
      size_t size = bytes.size();
      if (!rest.starts_with(bytes))
        size = tokenizer_.decode({&echo.tokens[i], 1}).empty() ? 0 : size - size_t(bytes.starts_with(' '));
      const std::string_view taken = rest.substr(0, size);
      offset += count_characters(taken);
      rest.remove_prefix(taken.size());
    }
  }

  void add_token(int32_t token, const TokenScores* scores, size_t offset, Json& table) const {
    table["tokens"].push_back(spelling(token));
    table["text_offset"].push_back(offset);
    table["token_logprobs"].push_back(scores != nullptr ? Json(logprob(scores->chosen)) : Json());
    Json& likeliest = table["top_logprobs"].emplace_back();
    if (scores == nullptr) return;
    for (const TokenScore& score : scores->alternatives)
      likeliest.emplace(spelling(score.token), logprob(score));
    likeliest.emplace(spelling(token), logprob(scores->chosen));
  }

  /// Parts of characters are spelled as OpenAI does, or they would all be one key.
  std::string spelling(int32_t token) const {
    const std::string bytes = tokenizer_.token_bytes(token);
    if (simdjson::validate_utf8(bytes)) return bytes;
    return "bytes:" + join(std::vector<uint8_t>(bytes.begin(), bytes.end()), "", "\\x{:02x}");
  }

  std::vector<Echo> echoes_;
  int copies_;
  std::map<int, size_t> offsets_;  // in characters, of each choice's next token
};

std::vector<Echo> read_echoes(const Call& call, const Body& body, const GenerationRequest& request,
                              Inputs prompts) {
  std::vector<Echo> echoes;
  if (!body["echo"].flag()) return echoes;
  const auto& tokens = std::get<std::vector<Tokens>>(request.prompt);
  int64_t length = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    echoes.push_back(
        {prompts.texts.empty() ? request.llm.tokenizer().decode(tokens[i]) : std::move(prompts.texts[i]),
         tokens[i]});
    length += std::ssize(tokens[i]);
  }
  const std::optional<int> alternatives = request.options.logprobs;
  if (!alternatives) return echoes;
  if (length * request.options.n * (*alternatives + 1) > kMaxEchoedScores)
    body["echo"].refuse(formatted("would give more than {} log-probabilities", kMaxEchoedScores));
  auto scores = request.llm.score(
      tokens, {*alternatives, request.cache_salt, while_wanted(call.request), request.served->lora});
  for (size_t i = 0; i < echoes.size(); ++i) echoes[i].scores = std::move(scores[i]);
  return echoes;
}

}  // namespace

Response completions(const Call& call) {
  const Body body(call.request);
  GenerationRequest request(call, body);
  refuse_unsupported(body.root(), Fields::kCompletion);
  GenerateOptions& options = request.options = read_options(body.root(), "max_tokens");
  options.max_new_tokens =
      int(body["max_tokens"].integer(0).value_or(options.max_new_tokens.value_or(kCompletionTokens)));
  options.logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
  Inputs prompts(body["prompt"]);
  if (prompts.size() * options.n > kMaxInputs)
    body["n"].refuse(formatted("times the prompts must be at most {}", kMaxInputs));

  if (std::string suffix = body["suffix"].optional_text().value_or(""); !suffix.empty()) {
    if (prompts.texts.empty()) body["suffix"].refuse("needs a prompt of text");
    if (body["echo"].flag() || options.max_new_tokens == 0)
      body["suffix"].refuse("cannot go with 'echo', or a 'max_tokens' of 0");
    request.prompt = Gaps{std::move(prompts.texts), std::move(suffix)};
  } else {
    for (const std::string& text : prompts.texts) prompts.tokens.push_back(request.llm.encode(text));
    request.prompt = std::move(prompts.tokens);
  }
  const auto writer =
      std::make_shared<CompletionWriter>(body, request, read_echoes(call, body, request, std::move(prompts)));
  return generate(call, std::move(request), writer);
}

}  // namespace plancha::server

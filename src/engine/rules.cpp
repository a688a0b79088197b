#include "engine/rules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "base/arithmetic.h"
#include "base/error.h"
#include "options/table.h"

namespace plancha::engine {
namespace {

constexpr float kColdest = 1e-6F;  // below this, scores over the temperature could overflow

template <class T>
T checked(std::string_view name, T value, double least, double most) {
  if (value >= least && value <= most) return value;
  fail(ErrorKind::kInvalidArgument, "{} must be from {} to {}, not {}", name, least, most, value);
}

// Settings of transformers that would change the reply, each with the value at which it does nothing.
void refuse_unsupported(const Config& defaults) {
  constexpr std::pair<std::string_view, std::string_view> kIdle[] = {
      {"typical_p", "1"},
      {"epsilon_cutoff", "0"},
      {"eta_cutoff", "0"},
      {"top_h", ""},
      {"encoder_repetition_penalty", "1"},
      {"encoder_no_repeat_ngram_size", "0"},
      {"num_beam_groups", "1"},
      {"guidance_scale", "1"},
      {"penalty_alpha", "0"},
      {"sequence_bias", "[]"},
      {"begin_suppress_tokens", "[]"},
      {"forced_bos_token_id", ""},
      {"forced_eos_token_id", ""},
      {"exponential_decay_length_penalty", ""},
      {"renormalize_logits", "false"},
      {"token_healing", "false"},
      {"watermarking_config", ""},
      {"max_time", ""},
      {"dola_layers", ""},
      {"force_words_ids", "[]"},
      {"constraints", "[]"},
  };
  for (const auto& [key, idle] : kIdle) {
    if (!defaults.has(key)) continue;
    const std::string value = defaults.get(key).dump();
    if (value != idle && value != formatted("{}.0", idle))
      defaults.refuse(key, formatted("= {:.40} is not supported", value), ErrorKind::kUnsupported);
  }
}

template <class T>
void take_default(const Config& defaults, std::string_view name, T& value) {
  if constexpr (std::same_as<T, std::optional<EarlyStopping>>) {
    using enum EarlyStopping;
    if (const auto given = defaults.find(name); given && !value)
      value = given->is_string() ? kNever : given->as<bool>() ? kTrue : kFalse;
  } else if constexpr (std::same_as<T, std::optional<bool>> || std::same_as<T, std::optional<int>> ||
                       std::same_as<T, std::optional<float>>) {
    if (!value) value = defaults.find<typename T::value_type>(name);
  }
}

GenerateOptions with_defaults(GenerateOptions options, const Config& defaults) {
  if (!options.do_sample && (options.temperature || options.top_k || options.top_p || options.min_p))
    options.do_sample = true;
  const OptionTable table = table_of(options);
  for (const Option& option : table)
    if (option.is(Option::kTransformers))
      std::visit([&](auto* value) { take_default(defaults, option.name, *value); }, option.value);
  check_limits(table);
  return options;
}

Sampling read_filters(const GenerateOptions& options) {
  const Sampling filters{.temperature = options.temperature.value_or(1),
                         .top_k = std::max(options.top_k.value_or(50), 0),
                         .top_p = options.top_p.value_or(1),
                         .min_p = options.min_p.value_or(0)};
  const bool samples = options.do_sample.value_or(false);
  return samples && filters.temperature >= kColdest && filters.top_p > 0 ? filters : Sampling{};
}

void read_tokens(Rules& rules, const GenerateOptions& options, const Config& defaults) {
  const auto outside = [&](int32_t token) { return token < 0 || token >= rules.vocab_size; };
  // A model can never produce an end token that its files put outside its vocabulary.
  rules.end_tokens = defaults.get<Tokens>("eos_token_id", {});
  std::erase_if(rules.end_tokens, outside);
  rules.end_tokens = options.eos_token_ids.value_or(rules.end_tokens);
  for (const int32_t token : rules.end_tokens) checked("eos_token_id", token, 0, rules.vocab_size - 1);
  for (const int32_t token : options.stop_token_ids)
    if (!rules.ends_with(checked("a token in stop_token_ids", token, 0, rules.vocab_size - 1)))
      rules.end_tokens.push_back(token);
  rules.pad_token = options.pad_token_id.value_or(rules.end_tokens.empty() ? 0 : rules.end_tokens.front());
  for (const auto& [token, bias] : options.logit_bias)
    rules.bias[checked("a token in logit_bias", token, 0, rules.vocab_size - 1)] =
        bias == kBanned ? bias : checked("a bias in logit_bias", bias, -1e9, 1e9);
  for (const int32_t token : defaults.get<Tokens>("suppress_tokens", {}))
    if (!outside(token)) rules.bias[token] = kBanned;
}

void read_bad_words(Rules& rules, const GenerateOptions& options, const Config& defaults) {
  std::vector<Tokens> stated;
  for (const Config& word : defaults.get<std::vector<Config>>("bad_words_ids", {}))
    stated.push_back(word.as<Tokens>());
  for (const Tokens& word : options.bad_words_ids.value_or(stated)) {
    if (word.empty()) fail(ErrorKind::kInvalidArgument, "a word in bad_words_ids is empty");
    for (const int32_t token : word) checked("a token in bad_words_ids", token, 0, rules.vocab_size - 1);
    if (word.size() > 1) rules.bad_words.push_back(word);
    if (word.size() == 1 && !rules.ends_with(word.front())) rules.bias[word.front()] = kBanned;
  }
}

// Each token of `tokens` once, rising.
template <class Visit>
void for_each_distinct(std::span<const int32_t> tokens, int vocab_size, Visit visit) {
  std::vector<uint64_t> seen(ceil_div(vocab_size, 64));
  for (const int32_t token : tokens) seen[token / 64] |= uint64_t(1) << token % 64;
  for (int word = 0; word < int(seen.size()); ++word)
    for (uint64_t bits = seen[word]; bits != 0; bits &= bits - 1) visit(word * 64 + std::countr_zero(bits));
}

}  // namespace

Rules make_rules(const GenerateOptions& given, const Config& defaults, int vocab_size) {
  refuse_unsupported(defaults);
  const GenerateOptions options = with_defaults(given, defaults);
  Rules rules{
      .filters = read_filters(options),
      .repetition_penalty = options.repetition_penalty.value_or(1),
      .presence_penalty = options.presence_penalty,
      .frequency_penalty = options.frequency_penalty,
      .repetition_window = options.repetition_window < 0 ? SIZE_MAX : size_t(options.repetition_window),
      .no_repeat_ngram_size = options.no_repeat_ngram_size.value_or(0),
      .vocab_size = vocab_size,
      .max_new_tokens = options.max_new_tokens,
      .min_new_tokens = options.min_new_tokens.value_or(0),
      .max_length = defaults.get<int>("max_length", 0),
      .min_length = given.min_new_tokens ? 0 : defaults.get<int>("min_length", 0),
      .seed = options.seed ? *options.seed : mix(std::random_device()(), std::random_device()()),
      .n = options.n,
      .logprobs = options.logprobs.has_value(),
      .beams = options.num_beams.value_or(1),
      .length_penalty = options.length_penalty.value_or(1),
      .early_stopping = options.early_stopping.value_or(EarlyStopping::kFalse)};
  read_tokens(rules, options, defaults);
  read_bad_words(rules, options, defaults);
  rules.filters.alternatives = checked("logprobs", options.logprobs.value_or(0), 0, kMaxAlternatives);
  if (rules.beams > 1 && rules.n > rules.beams)
    fail(ErrorKind::kInvalidArgument, "{} sequences cannot be returned from {} beams", rules.n, rules.beams);
  if (rules.beams > 1 && (rules.logprobs || options.constrained()))
    fail(ErrorKind::kUnsupported, "beam search takes neither logprobs nor a JSON schema, a regex or choices");
  if (int(!options.json_schema.empty()) + options.regex.has_value() + options.choices.has_value() > 1)
    fail(ErrorKind::kInvalidArgument, "give only one of json_schema, regex and choices");
  return rules;
}

bool Rules::need_history() const {
  return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0 ||
         no_repeat_ngram_size > 0 || !bad_words.empty();
}

bool Rules::ends_with(int32_t token) const { return std::ranges::count(end_tokens, token) > 0; }

int Rules::length_limit(int prompt_length, int context) const {
  if (max_new_tokens) return prompt_length + std::min(*max_new_tokens, context - prompt_length);
  return max_length > prompt_length ? std::min(max_length, context) : context;
}

Sampling Rules::sampling(std::span<const int32_t> history, int prompt_length, int generated,
                         int stream) const {
  Sampling result = filters;
  result.key = mix(mix(mix(0, seed), stream), generated);
  std::vector<Adjustment>& changes = result.adjustments;
  const auto seen = history.subspan(sees_prompt ? 0 : std::min<size_t>(prompt_length, history.size()));
  if (repetition_penalty != 1)
    for_each_distinct(seen.last(std::min(seen.size(), repetition_window)), vocab_size,
                      [&](int32_t token) { changes.push_back({token, repetition_penalty}); });
  const auto sorted = std::ssize(changes);

  for (const auto& [token, amount] : bias) changes.push_back({token, 1, amount});
  if (generated < min_new_tokens || prompt_length + generated < min_length)
    for (const int32_t token : end_tokens) changes.push_back({token, 1, kBanned});
  if (presence_penalty != 0)
    for_each_distinct(history.subspan(prompt_length), vocab_size,
                      [&](int32_t token) { changes.push_back({token, 1, -presence_penalty}); });
  if (frequency_penalty != 0)
    for (const int32_t token : history.subspan(prompt_length))
      changes.push_back({token, 1, -frequency_penalty});
  for (size_t start = 0, size = no_repeat_ngram_size; size > 0 && start + size <= seen.size(); ++start)
    if (std::ranges::equal(seen.subspan(start, size - 1), seen.last(size - 1)))
      changes.push_back({seen[start + size - 1], 1, kBanned});
  for (const std::span<const int32_t> word : bad_words)  // a draft's vocabulary may be smaller
    if (const size_t lead = word.size() - 1; lead <= seen.size() && word.back() < vocab_size &&
                                             std::ranges::equal(word.first(lead), seen.last(lead)))
      changes.push_back({word.back(), 1, kBanned});

  const auto by_token = [](const Adjustment& a, const Adjustment& b) { return a.token < b.token; };
  std::sort(changes.begin() + sorted, changes.end(), by_token);
  std::inplace_merge(changes.begin(), changes.begin() + sorted, changes.end(), by_token);
  size_t kept = 0;
  for (const Adjustment& change : changes) {
    if (kept > 0 && changes[kept - 1].token == change.token) {
      changes[kept - 1].bias += change.bias;
    } else {
      changes[kept++] = change;
    }
  }
  changes.resize(kept);
  return result;
}

void log_softmax(std::span<float> scores) {
  const float largest = std::ranges::max(scores);
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - largest);
  const auto shift = float(std::log(sum));
  for (float& score : scores) score = score - largest - shift;
}

void apply_adjustments(std::span<const Adjustment> adjustments, std::span<float> scores) {
  for (const auto& [token, penalty, bias] : adjustments)
    scores[token] = (scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty) + bias;
}

}  // namespace plancha::engine

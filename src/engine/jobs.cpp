#include "engine/jobs.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/frames.h"
#include "engine/given_rows.h"

namespace plancha::engine {
namespace {

// `room` tokens must fit after these.
void check_text(const Engine& engine, const Tokens& tokens, std::string_view what, int room = 0) {
  if (tokens.empty()) fail(ErrorKind::kInvalidArgument, "the {} is empty", what);
  if (std::ssize(tokens) + room > engine.context())
    fail(ErrorKind::kInvalidArgument, "the {} has {} tokens, but the context holds {}{}", what, tokens.size(),
         engine.context(), room > 0 ? ", the reply included" : "");
  check_ids(tokens, engine.network().vocab_size, "token id");
}

void check_column(const Tokens& ids, const Tokens& tokens, int limit, std::string_view what) {
  if (!ids.empty() && ids.size() != tokens.size())
    fail(ErrorKind::kInvalidArgument, "there are {} {}s for {} tokens", ids.size(), what, tokens.size());
  check_ids(ids, limit, what);
}

Tokens positions_of(const Engine& engine, const Input& input) {
  const models::Network& network = engine.network();
  if (!input.positions.empty() && network.position_rows == 0 && network.ropes.empty())
    fail(ErrorKind::kInvalidArgument, "this model takes no position ids");
  check_column(input.positions, input.tokens,
               network.position_rows > 0 ? network.position_rows : network.context, "position id");
  Tokens positions = input.positions;
  if (const auto pad = network.position_pad; pad && positions.empty()) {
    int last = *pad;
    for (const int32_t token : input.tokens) positions.push_back(token == *pad ? *pad : ++last);
  }
  // Only a sequence with the usual positions can share its pages.
  int usual = 0;
  return std::ranges::all_of(positions, [&](int position) { return position == usual++; }) ? Tokens()
                                                                                           : positions;
}

Job reading_job_of_sound(const Engine& engine, const Input& input) {
  if (input.past != 0 || input.decoder_embeddings.rows != 0 || !input.positions.empty())
    fail(ErrorKind::kUnsupported, "a speech model takes no past, position ids or decoder's embeddings");
  Job job = hearing_job(*engine.network().hearing, input.embeddings);
  if (!input.decoder_tokens.empty()) check_text(engine, input.decoder_tokens, "decoder's input");
  job.tokens = input.decoder_tokens;
  job.prompt_length = int(job.tokens.size());
  return job;
}

}  // namespace

void check_ids(std::span<const int32_t> ids, int limit, std::string_view what) {
  for (const int32_t id : ids)
    if (id < 0 || id >= limit)
      fail(ErrorKind::kInvalidArgument, "{} {} is out of range: this model takes 0 to {}", what, id,
           limit - 1);
}

Job reading_job(const Engine& engine, const Input& input) {
  const models::Network& network = engine.network();
  if (network.hearing) return reading_job_of_sound(engine, input);
  check_text(engine, input.tokens, "input");
  Job job{.positions = positions_of(engine, input)};
  // DistilBERT has no table for the types that its tokenizer gives, and transformers ignores them.
  if (network.token_types > 0 || network.decoder) job.token_types = input.token_types;
  check_column(job.token_types, input.tokens, std::max(network.token_types, 1), "token type id");
  (network.encoder ? job.source : job.tokens) = input.tokens;
  if (!input.decoder_tokens.empty()) {
    if (!network.encoder || !network.decoder)
      fail(ErrorKind::kInvalidArgument, "this model takes no decoder ids");
    check_text(engine, input.decoder_tokens, "decoder's input");
    job.tokens = input.decoder_tokens;
  }
  job.prompt_length = int(job.tokens.size());
  if (input.past < 0 || input.past >= std::max(job.prompt_length, 1))
    fail(ErrorKind::kInvalidArgument, "a past of {} tokens leaves none of the decoder's {} to compute",
         input.past, job.prompt_length);
  job.readout.first = input.past;
  give_rows(job, network, input);
  return job;
}

Output classified_token(const models::Network& network, const Job& job) {
  if (const auto pooling = network.classifier_pooling)
    return models::pooled_rows(*pooling, prompt_tokens(job), job.readout.first);
  int token = std::max(int(job.tokens.size()) - 1, 0);
  while (token > job.readout.first && job.tokens[token] == network.classifier_pad) --token;
  return {token};
}

std::vector<Job> prompt_jobs(const Engine& engine, std::vector<Tokens> prompts, Rules rules,
                             const Config& defaults) {
  const models::Network& network = engine.network();
  if (!network.generates() || network.hearing)
    fail(ErrorKind::kInvalidArgument, "a model with a {} head does not generate", task_name(network.task));
  if (prompts.empty()) fail(ErrorKind::kInvalidArgument, "the batch is empty");
  const auto shared_rules = std::make_shared<const Rules>(std::move(rules));
  std::vector<Job> jobs;
  for (Tokens& prompt : prompts) {
    check_text(engine, prompt, "prompt", network.encoder ? 0 : 1);
    Job& job = jobs.emplace_back(Job{.tokens = std::move(prompt), .rules = shared_rules});
    if (network.encoder) {
      job.source = std::exchange(
          job.tokens, {defaults.get<int>("decoder_start_token_id", defaults.get<int>("pad_token_id", 0))});
      check_text(engine, job.tokens, "decoder's start", 1);
    }
    job.prompt_length = int(job.tokens.size());
    job.length_limit = job.rules->length_limit(job.prompt_length, engine.context());
    job.stream = int(jobs.size() - 1) * job.rules->n;
  }
  engine.check_queue();
  return jobs;
}

void start_decoder(Job& job, const Engine& engine, const Tokens& tokens) {
  if (job.source.empty()) fail(ErrorKind::kInvalidArgument, "this model takes no decoder ids");
  check_text(engine, tokens, "decoder's start", 1);
  job.tokens = tokens;
  job.prompt_length = int(tokens.size());
  job.length_limit = job.rules->length_limit(job.prompt_length, engine.context());
}

Job continued(const Job& prompt, std::span<const int32_t> generated) {
  Job job{.source = prompt.source,
          .tokens = prompt.tokens,
          .prompt_length = prompt.prompt_length,
          .cache_salt = prompt.cache_salt,
          .adapter = prompt.adapter,
          .lineage = prompt.lineage,
          .marks = prompt.marks,
          .rules = prompt.rules,
          .stream = prompt.stream,
          .length_limit = prompt.length_limit,
          .given = prompt.given,
          .images = prompt.images};
  job.tokens.insert(job.tokens.end(), generated.begin(), generated.end());
  return job;
}

Job logits_job(const Engine& engine, const Job& prompt, std::span<const int32_t> generated) {
  Job job = continued(prompt, generated);
  job.rules = nullptr;
  job.readout = {.values = {*engine.network().decoder->head}, .first = int(job.tokens.size()) - 1};
  return job;
}

TokenScores token_scores(const Choice& choice) {
  TokenScores scores{{choice.chosen.token, choice.chosen.log_probability}};
  for (const auto& [token, score] : choice.alternatives) scores.alternatives.push_back({token, score});
  return scores;
}

int prompt_tokens(const Job& job) { return job.source.empty() ? job.prompt_length : int(job.source.size()); }

std::vector<std::vector<Matrix>> read_values(const Ticket& ticket, const std::function<void()>& tick) {
  std::vector<std::vector<Matrix>> results;
  for (Event& event : ticket.wait(tick)) {
    for (const Matrix& matrix : event.values)
      if (!std::ranges::all_of(matrix.values, [](float value) { return std::isfinite(value); }))
        fail(ErrorKind::kDevice, "the model's output is not finite");
    results.push_back(std::move(event.values));
  }
  return results;
}

}  // namespace plancha::engine

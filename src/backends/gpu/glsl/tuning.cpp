#include "backends/gpu/glsl/tuning.h"

#include <algorithm>
#include <sstream>

#include "backends/gpu/glsl/cache_file.h"
#include "base/arithmetic.h"
#include "base/log.h"

namespace plancha::glsl {
namespace {

// A step of meaningless tokens on cache page 0: prompts, or a token for each of many sequences.
Batch blank_batch(const Program& program, int plan, int tokens, bool is_prompt) {
  Batch batch{.plan = plan, .tokens = std::vector<int32_t>(tokens)};
  const int length = is_prompt ? std::min(tokens, 512) : 1;
  for (int row = 0; row < tokens; row += length) {
    batch.spans.push_back({0,
                           length,
                           std::vector(cache_groups(program.cache_layers).size(),
                                       std::vector<int>(ceil_div(length, kPageTokens))),
                           {0},
                           1});
    batch.outputs.push_back({row + length - 1});
  }
  const Plan& steps = program.plans[plan];
  if (!steps.ops.empty() && std::holds_alternative<Sample>(steps.ops.back()))
    batch.samplings.resize(batch.outputs.size());
  return batch;
}

// Which a step needs only if it is to run.
Batch with_blank_inputs(const Program& program, Batch batch) {
  const Plan& plan = program.plans[batch.plan];
  for (const Value input : plan.inputs) {
    const ValueShape& shape = plan.values[input];
    batch.inputs.emplace_back(shape.width *
                              (shape.rows == Rows::kTokens ? batch.tokens.size() : batch.outputs.size()));
  }
  return batch;
}

int longest_step(const Program& program, int plan, int step_rows) {
  const Plan& it = program.plans[plan];
  // One that takes a mask and rows in place of tokens seldom runs, and has another plan's kernels.
  if (it.inputs.size() >= 2 && !it.ops.empty() && std::holds_alternative<Embed>(it.ops.front())) return 0;
  if (it.ops.empty() || std::holds_alternative<Sample>(it.ops.back())) return step_rows;
  return step_rows * encoder_rows_factor(it.values[0].width);
}

std::string text_of(const Launch& it) {
  return formatted("{} {} {} {} {} {}", it.threads, it.rows, it.tokens, it.row_workers, it.depth, it.splits);
}

// Round i runs every problem's candidate i.
void tune_step(GlslRunner& runner, const Target& target, const Batch& batch, Tuning& tuning) {
  const size_t most_rounds = target.settings.get("tune_candidates", 10);
  std::map<std::string, std::vector<Launch>> tried;
  size_t rounds = 1;
  const auto start_round = [&](size_t round) {
    runner.retarget([&](Target& changed) {
      changed.choose = [&, round](const Problem& problem) {
        const auto& all = tried[problem.name()] = candidates(target.device, problem);
        rounds = std::max(rounds, std::min(all.size(), most_rounds));
        return all[std::min(round, all.size() - 1)];
      };
    });
  };
  for (size_t round = 0; round < rounds; ++round) start_round(round), runner.prepare(batch);

  std::map<std::string, double> fastest;
  for (size_t round = 0; round < rounds; ++round) {
    start_round(round);
    std::vector<OpTime> times;
    for (int run = 0; run < 3; ++run) runner.profile(true), runner.submit(batch), runner.wait();
    times = runner.profile(true);
    for (const auto& [name, all] : tried) {
      if (round >= all.size()) continue;
      OpTime sum;
      for (const OpTime& time : times)
        if ((time.name + " ").find(name + " ") != std::string::npos)
          sum.calls += time.calls, sum.seconds += time.seconds;
      log_debug("{} launched as {}: {:.1f} us", name, text_of(all[round]),
                1e6 * sum.seconds / double(sum.calls));
      // A gain within the noise is not worth leaving the rule for.
      if (round == 0 || sum.seconds < 0.98 * fastest[name])
        fastest[name] = sum.seconds, tuning[name] = all[round];
    }
  }
  runner.profile(false);
}

}  // namespace

Tuning read_tuning(const Limits& device) {
  Tuning tuning;
  std::istringstream lines(read_cache_file(device, "tuning"));
  std::string name;
  for (Launch it{};
       lines >> name >> it.threads >> it.rows >> it.tokens >> it.row_workers >> it.depth >> it.splits;)
    tuning[name] = it;
  return tuning;
}

Tuning tune(GlslRunner& runner, const Target& target, int step_rows) {
  constexpr int kMostSequences = 64;
  Tuning tuning = read_tuning(target.device);
  runner.grow_cache(1);
  const int only = target.settings.get("tune_tokens", 0);
  for (int plan = 0; plan < runner.plans(); ++plan)
    for (int tokens = 1; tokens <= longest_step(target.program, plan, step_rows); tokens *= 2)
      if (only == 0 || (only & tokens))
        tune_step(runner, target,
                  with_blank_inputs(target.program,
                                    blank_batch(target.program, plan, tokens, tokens > kMostSequences)),
                  tuning);

  std::string text;
  for (const auto& [name, launch] : tuning) text += formatted("{} {}\n", name, text_of(launch));
  write_cache_file(target.device, "tuning", text);
  return tuning;
}

void prepare_all_sizes(GlslRunner& runner, const Program& program, int step_rows) {
  for (int tokens = 1; tokens <= step_rows * encoder_rows_factor(0); tokens *= 2)
    for (int plan = 0; plan < runner.plans(); ++plan)
      for (const bool is_prompt : {true, false})
        if ((is_prompt ? tokens > 1 : tokens <= 128) && tokens <= longest_step(program, plan, step_rows))
          runner.prepare(blank_batch(program, plan, tokens, is_prompt));
}

}  // namespace plancha::glsl

#include <algorithm>
#include <limits>
#include <random>
#include <set>
#include <utility>

#include "api/batching.h"
#include "api/loading.h"
#include "backends/footprint.h"
#include "base/error.h"
#include "plancha/measure.h"

namespace plancha {
namespace {

using engine::Clock;
using engine::Job;
using engine::Scheduler;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Each phase is a request of its own, which finds the phases before it in the cache. So a batch starts to
// decode all at once. The cache is emptied between runs.
class Bench {
 public:
  Bench(const LoadedModel& model, const BenchOptions& options)
      : engine_(*model.engine),
        network_(engine_.network()),
        options_(options),
        state_{"benchmark", 0, int64_t(options.repeats) + 1} {
    engine_.call([&](Device&, Scheduler& it) {
      idle_limit_ = it.cache().set_idle_limit(std::numeric_limits<int>::max());
    });
  }

  ~Bench() {
    try {
      engine_.call([&](Device&, Scheduler& it) {
        it.cache().forget();
        it.cache().set_idle_limit(idle_limit_);
        it.runner().profile(false);
      });
    } catch (const Error&) {
      return;  // the device has failed, and is set up afresh
    }
  }

  BenchResult measure() {
    std::vector<double> prefill, decode, texts, bandwidths, shares, costs;
    std::function<double()> probe;
    for (double before = 0; state_.done < state_.total; ++state_.done) {
      const BenchResult once = run(false);
      // On either side of each run, as a shared machine's bandwidth changes from one second to the next.
      double after = 0;
      if (once.decode_tokens_per_s > 0) {
        engine_.call([&](Device& device, Scheduler&) {
          if (!probe) probe = device.bandwidth_probe(), probe();
          after = probe();
        });
      }
      const double bandwidth = (std::exchange(before, after) + after) / 2;
      if (state_.done == 0) continue;  // the warm-up
      prefill.push_back(once.prefill_tokens_per_s);
      decode.push_back(once.decode_tokens_per_s);
      texts.push_back(once.texts_per_s);
      costs.push_back(once.guessing_cost);
      bandwidths.push_back(bandwidth);
      shares.push_back(after > 0 ? once.decode_tokens_per_s / options_.batch * step_bytes() / bandwidth : 0);
    }
    BenchResult result = options_.profile ? run(true) : BenchResult();
    result.prefill_tokens_per_s = median(prefill);
    result.decode_tokens_per_s = median(decode);
    result.texts_per_s = median(texts);
    result.guessing_cost = median(costs);
    result.experts_per_step = experts_per_step_;
    result.bandwidth = median(bandwidths);
    result.bandwidth_share = median(shares);
    return result;
  }

 private:
  BenchResult run(bool profile) {
    engine_.call([&](Device&, Scheduler& it) { it.cache().forget(); });
    return network_.generates() ? run_generator(profile) : run_reader(profile);
  }

  BenchResult run_reader(bool profile) {
    std::uniform_int_distribution lengths(options_.shortest > 0 ? options_.shortest : options_.prompt,
                                          options_.prompt);
    std::vector<Input> texts(options_.batch);
    for (Input& text : texts) add_random(text.tokens, lengths(random_));
    const auto make_job = [&](size_t index) {
      Job job = engine::reading_job(engine_, texts[index]);
      const models::Stack& stack = network_.encoder ? *network_.encoder : *network_.decoder;
      if (!stack.selected)
        fail(ErrorKind::kUnsupported, "an encoder-decoder is timed with its language-model head");
      job.readout = {{*stack.selected}, 0, Output{0, engine::prompt_tokens(job)}};
      return job;
    };
    BenchResult result;
    int64_t tokens = 0;
    const double seconds = timed(profile, result.prefill_profile, [&] {
      tokens = read_rows(engine_, texts.size(), make_job, [&](const Progress&) { tick_(); }).tokens;
    });
    result.prefill_tokens_per_s = double(tokens) / seconds;
    result.texts_per_s = options_.batch / seconds;
    return result;
  }

  BenchResult run_generator(bool profile) {
    BenchResult result;
    std::vector<Tokens> texts(options_.batch);
    for (Tokens& text : texts) add_random(text, options_.depth);
    if (options_.depth > 0) generate(texts, 1, 0);
    if (options_.prompt > 0) {
      for (Tokens& text : texts) add_random(text, options_.prompt);
      const double seconds =
          timed(profile, result.prefill_profile, [&] { generate(texts, 1, options_.depth); });
      result.prefill_tokens_per_s = double(options_.prompt) * options_.batch / seconds;
    }
    if (options_.new_tokens > 0) {
      if (!network_.encoder || options_.prompt == 0)
        for (Tokens& text : texts) add_random(text, 1);
      std::vector<Tokens> continued;
      const double seconds = timed(profile, result.decode_profile, [&] {
        continued = generate(texts, options_.new_tokens, options_.depth + options_.prompt);
      });
      result.decode_tokens_per_s = double(options_.new_tokens) * options_.batch / seconds;
      if (state_.done == 0) experts_per_step_ = count_experts(continued);
      if (network_.prediction && options_.batch == 1 && !profile)
        result.guessing_cost = guessing_cost(texts, seconds / options_.new_tokens);
    }
    return result;
  }

  // The time that the same tokens take beyond a plain step each time is shared among the guesses.
  double guessing_cost(const std::vector<Tokens>& texts, double plain_seconds) {
    const Metrics before = engine_.metrics();
    std::vector<OpProfile> none;
    const double seconds = timed(false, none, [&] { generate(texts, options_.new_tokens, 0, true); });
    const Metrics after = engine_.metrics();
    const auto guesses = double(after.drafted_tokens - before.drafted_tokens);
    const double extra = seconds / plain_seconds - double(after.steps - before.steps);
    return guesses > 0 ? 1 + extra / guesses * engine::Predictor::kGuesses : 0;
  }

  // Timed steps keep their routes on the device, so the last few are read again to see them.
  double count_experts(const std::vector<Tokens>& texts) {
    constexpr int kMostSteps = 4;
    engine::Readout routes;
    int chosen = 0;
    for (const Op& op : network_.program.plans[network_.decoder->plan].ops)
      if (const auto* route = std::get_if<Route>(&op))
        routes.values.push_back(route->out), chosen = route->chosen;
    if (chosen == 0 || texts.size() == 1) return chosen;
    const int steps = std::min(options_.new_tokens, kMostSteps);
    std::vector<Job> jobs;
    for (const Tokens& text : texts) {
      jobs.push_back(engine::reading_job(engine_, {.tokens = {text.begin(), text.end() - 1}}));
      routes.first = int(text.size()) - 1 - steps;
      jobs.back().readout = routes;
    }
    std::set<std::tuple<size_t, int, float>> touched;  // by layer, step and expert
    for (const std::vector<Matrix>& layers : engine::read_values(engine_.submit(std::move(jobs)), tick_))
      for (size_t layer = 0; layer < layers.size(); ++layer)
        for (int step = 0; step < steps; ++step)
          for (int slot = 0; slot < chosen; ++slot)
            touched.emplace(layer, step, layers[layer].values[step * layers[layer].columns + slot]);
    return double(touched.size()) / double(steps * routes.values.size());
  }

  // Returns the texts with their new tokens.
  std::vector<Tokens> generate(std::vector<Tokens> texts, int count, int cached, bool guesses = false) {
    std::vector<Job> jobs = engine::prompt_jobs(engine_, texts, {.max_new_tokens = count}, {});
    for (size_t i = 0; !network_.adapters.empty() && i < jobs.size(); ++i)
      jobs[i].adapter = int(i % network_.adapters.size());
    for (Job& job : jobs) job.speculate = job.insists = guesses;
    const engine::Ticket ticket = engine_.submit(std::move(jobs));
    for (int64_t left = int64_t(count) * options_.batch; left > 0; tick_()) {
      for (const engine::Event& event : ticket.take(Clock::now() + std::chrono::milliseconds(100))) {
        if (event.cached_tokens < cached)
          fail(ErrorKind::kOutOfMemory, "the cache cannot hold {} sequences of {} tokens", options_.batch,
               cached);
        texts[event.job].push_back(event.choice.chosen.token);
        --left;
      }
    }
    return texts;
  }

  double timed(bool profile, std::vector<OpProfile>& times, const std::function<void()>& phase) {
    if (profile) engine_.call([](Device&, Scheduler& it) { it.runner().profile(true); });
    const auto start = Clock::now();
    phase();
    const std::chrono::duration<double> seconds = Clock::now() - start;
    if (profile) {
      engine_.call([&](Device&, Scheduler& it) {
        for (const OpTime& op : it.runner().profile(false)) times.push_back({op.name, op.calls, op.seconds});
      });
      std::ranges::sort(times, std::greater(), &OpProfile::seconds);
    }
    return seconds.count();
  }

  void add_random(Tokens& text, int count) {
    std::uniform_int_distribution<int32_t> ids(0, network_.vocab_size - 1);
    std::generate_n(std::back_inserter(text), count, [&] { return ids(random_); });
  }

  // What a decode step must read: its matrices and chosen experts once, and each sequence's keys, values and
  // state.
  double step_bytes() const {
    const Program& program = network_.program;
    double bytes = options_.batch * double(state_bytes(program, {0, network_.layers}));
    for (const Op& op : program.plans[network_.decoder->plan].ops) {
      const auto size = [&](Weight weight) { return double(program.weights[weight].bytes()); };
      for (const Weight matrix : operands(op, Operand::kMatrix)) bytes += size(matrix);
      for (const Weight stack : operands(op, Operand::kStack))
        bytes += size(stack) * experts_per_step_ / std::get<Experts>(op).count;
      if (const auto* route = std::get_if<Route>(&op)) bytes += size(route->router);
    }
    const double tokens = options_.depth + options_.prompt + options_.new_tokens / 2.0;
    const double token_bytes = options_.batch * double(engine_.metrics().page_bytes) / kPageTokens;
    for (const CacheGroup& group : cache_groups(program.cache_layers))
      bytes += token_bytes * (group.window > 0 ? std::min<double>(tokens, group.window) : tokens);
    return bytes;
  }

  engine::Engine& engine_;
  const models::Network& network_;
  const BenchOptions& options_;
  Progress state_;
  std::function<void()> tick_ = ticker(options_.progress, state_);
  std::mt19937 random_;
  int idle_limit_ = 0;
  double experts_per_step_ = 0;  // as counted in the warm-up
};

}  // namespace

BenchResult benchmark(const Model& model, const BenchOptions& options) {
  constexpr int kLargestBatch = 1 << 20;
  const models::Network& network = model.loaded()->engine->network();
  const bool generates = network.generates();
  if (std::min({options.prompt, options.new_tokens, options.depth, options.shortest}) < 0 ||
      options.repeats < 1 || options.batch < 1 || options.batch > kLargestBatch ||
      options.shortest > options.prompt || (options.prompt == 0 && (!generates || options.new_tokens == 0)))
    fail(ErrorKind::kInvalidArgument,
         "a benchmark needs some tokens, a batch of 1 to {}, a repeat, and no negative size", kLargestBatch);
  if (options.depth > 0 && (network.encoder || !generates))
    fail(ErrorKind::kInvalidArgument, "a depth applies only to a causal language model");
  const int64_t reply = generates ? int64_t(options.new_tokens) + 1 : 0;
  const int64_t length =
      network.encoder ? std::max<int64_t>(options.prompt, reply) : reply + options.depth + options.prompt;
  if (length > model.info().context)
    fail(ErrorKind::kInvalidArgument, "the benchmark needs {} tokens, but the context holds {}", length,
         model.info().context);
  return Bench(*model.loaded(), options).measure();
}

int tune(const Model& model) {
  int kernels = 0;
  model.loaded()->engine->call([&](Device&, Scheduler& it) {
    it.cache().forget();
    kernels = it.runner().tune();
  });
  return kernels;
}

}  // namespace plancha

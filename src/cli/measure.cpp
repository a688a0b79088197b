#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

namespace plancha::cli {
namespace {

Json to_json(const BenchOptions& shape, const BenchResult& result, const ModelInfo& model) {
  Json line = {{"model", model.name},
               {"device", model.device},
               {"prompt", shape.prompt},
               {"new", shape.new_tokens},
               {"batch", shape.batch},
               {"depth", shape.depth},
               {"prefill_tokens_per_s", result.prefill_tokens_per_s},
               {"decode_tokens_per_s", result.decode_tokens_per_s},
               {"texts_per_s", result.texts_per_s},
               {"bandwidth_bytes_per_s", result.bandwidth},
               {"bandwidth_share", result.bandwidth_share},
               {"experts_per_step", result.experts_per_step},
               {"guessing_cost", result.guessing_cost}};
  for (const auto& [key, ops] :
       {std::pair("prefill_profile", result.prefill_profile), {"decode_profile", result.decode_profile}})
    for (const OpProfile& op : ops)
      line[key].push_back({{"op", op.name}, {"calls", op.calls}, {"seconds", op.seconds}});
  return line;
}

void print_profile(std::string_view phase, const std::vector<OpProfile>& ops) {
  if (ops.empty()) return;
  double total = 0;
  for (const OpProfile& op : ops) total += op.seconds;
  print_line("  {:>7} {:>10} {:>8} {:>10}  {}", "share", "ms", "calls", "us a call", phase);
  for (const OpProfile& op : ops)
    print_line("  {:6.1f}% {:10.3f} {:8} {:10.1f}  {}", 100 * op.seconds / total, 1e3 * op.seconds, op.calls,
               1e6 * op.seconds / double(op.calls), op.name);
}

void print_result(const BenchOptions& shape, const BenchResult& result) {
  std::string line = formatted("prompt {}, new {}, batch {}, depth {}: prefill {:.1f} tokens/s", shape.prompt,
                               shape.new_tokens, shape.batch, shape.depth, result.prefill_tokens_per_s);
  if (result.texts_per_s > 0) line += formatted(", {:.1f} texts/s", result.texts_per_s);
  if (result.decode_tokens_per_s > 0)
    line += formatted(", decode {:.1f} tokens/s ({:.0f}% of {}/s)", result.decode_tokens_per_s,
                      100 * result.bandwidth_share, human_bytes(result.bandwidth));
  if (result.experts_per_step > 0)
    line += formatted(", {:.1f} experts a layer and step", result.experts_per_step);
  if (result.guessing_cost > 0)
    line += formatted(", three guesses and their check {:.2f} steps", result.guessing_cost);
  print_line("{}", line);
  print_profile("prefill", result.prefill_profile);
  print_profile("decode", result.decode_profile);
}

}  // namespace

void run_bench(const Arguments& arguments) {
  const Model model(arguments.model, Task::kAuto, arguments.load);
  note_device(model);
  BenchOptions shape = arguments.bench;
  shape.progress = show_progress;
  for (const int depth : arguments.depths)
    for (const int batch : arguments.batches)
      for (const int prompt : arguments.prompts)
        for (const int new_tokens : arguments.new_tokens) {
          shape.depth = depth, shape.batch = batch, shape.prompt = prompt, shape.new_tokens = new_tokens;
          const BenchResult result = benchmark(model, shape);
          arguments.json ? write_result(json_line(to_json(shape, result, model.info())))
                         : print_result(shape, result);
        }
}

void run_tune(const Arguments& arguments) {
  const Model model(arguments.model, Task::kAuto, arguments.load);
  note_device(model);
  const int kernels = tune(model);
  if (arguments.json) return write_result(json_line({{"tuned_kernels", kernels}}));
  print_line("tuned {} kernels", kernels);
}

void run_perplexity(const Arguments& arguments) {
  const std::string text = read_text(arguments.input);
  const Tokenizer tokenizer(arguments.model, show_transfer);
  Tokens tokens = tokenizer.encode(text, false);
  if (arguments.max_tokens > 0 && arguments.max_tokens < std::ssize(tokens))
    tokens.resize(arguments.max_tokens);

  PerplexityOptions options = arguments.perplexity;
  options.progress = show_progress;
  // A model that was trained with BOS gets one in each window.
  if (const Tokens marked = tokenizer.encode("a");
      marked.size() > 1 && marked[0] != tokenizer.encode("a", false).at(0))
    options.first_token = marked[0];
  const Model model(arguments.model, Task::kCausalLM, arguments.load);
  note_device(model);
  if (!arguments.reference.empty()) {
    LoadOptions unquantised = arguments.load;
    unquantised.quantize.clear();
    unquantised.cache_type = "auto";
    unquantised.dtype = arguments.reference_dtype;
    options.reference = Model(arguments.reference, Task::kCausalLM, unquantised);
  }

  const Perplexity result = perplexity(model, tokens, options);
  Json line = {{"perplexity", result.perplexity}, {"tokens", result.tokens}};
  std::string words = formatted("perplexity {:.4f} over {} tokens\n", result.perplexity, result.tokens);
  if (options.reference) {
    line.update({{"reference_perplexity", result.reference_perplexity},
                 {"mean_kl", result.mean_kl},
                 {"same_top", result.same_top}});
    words +=
        formatted("reference {:.4f}; mean KL divergence {:.6f}; the same top token {:.2f}% of the time\n",
                  result.reference_perplexity, result.mean_kl, 100 * result.same_top);
  }
  write_result(arguments.json ? json_line(line) : words);
}

}  // namespace plancha::cli

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"
#include "cli/hints.h"
#include "options/speech.h"
#include "server/server.h"

namespace plancha::cli {
namespace {

constexpr int kFailed = 1, kMisused = 2, kInterrupted = 130;
constexpr const char* kModelHelp = "A Hub id or URL, a folder, a .gguf file or repo:QUANT";
constexpr int kServerQueue = 256;
constexpr int kRawCompletionTokens = 256;  // a base model may never stop by itself

CLI::Validator at_least(int lowest) {
  return CLI::Range(lowest, std::numeric_limits<int>::max()).description("");
}

CLI::Option* add_text(CLI::App& command, const char* name, std::optional<std::string>& text,
                      const char* help) {
  return add_words(command, name, help, [&text](const std::string& word) { text = word; });
}

// CLI11 splits a word such as "[a, b]" into a list. A zero byte, which no argument holds, hides the bracket.
void parse_verbatim(CLI::App& app, std::span<char*> words) {
  for (CLI::App* command : app.get_subcommands({}))
    for (CLI::Option* option : command->get_options())
      option->transform([](const std::string& word) { return word.substr(0, word.find('\0')); });
  std::vector<std::string> reversed(words.rbegin(), words.rend());
  for (std::string& word : reversed)
    if (word.starts_with('[')) word += '\0';
  app.parse(reversed);
}

// A model that one command refuses may suit another.
void run_or_advise(std::string_view name, const std::function<void(const Arguments&)>& run,
                   const Arguments& arguments) {
  if (arguments.load.lora.size() > 1 && name != "serve" && name != "bench" && name != "inspect")
    fail(ErrorKind::kInvalidArgument, "'plancha {}' takes one --lora", name);
  try {
    run(arguments);
  } catch (const Error& error) {
    const std::string_view better = better_command(name, arguments.model, error);
    if (better.empty()) throw;
    fail(error.kind(), "{}. Try 'plancha {} {}'", error.what(), better, arguments.model);
  }
}

class CommandLine {
 public:
  CommandLine() {
    arguments_.load.progress = show_transfer;
    app.set_version_flag("--version", std::string(version()));
    app.require_subcommand(0, 1);
    app.get_formatter()->column_width(34);
    add_generation();
    add_encoders();
    add_speech();
    add_files();
    add_measures();
    add_server();
    add_completion();
  }

  CLI::App app{"Runs Hugging Face and GGUF models on any GPU, or on the CPU.", "plancha"};

 private:
  CLI::App& add(const char* name, const char* help, const std::function<void(const Arguments&)>& run) {
    CLI::App& command = *app.add_subcommand(name, help);
    command.callback([this, name, run] { run_or_advise(name, run, arguments_); });
    command.add_flag("--json", arguments_.json, "Print the result as JSON");
    command.add_flag_callback(
        "-v,--verbose", [] { set_debug_logging(true); }, "Debug lines on standard error");
    return command;
  }

  CLI::App& with_model(CLI::App& command) {
    command.add_option("MODEL", arguments_.model, kModelHelp)->required();
    return command;
  }

  CLI::App& with_loading(CLI::App& command, bool generates = false) {
    for (const Option& option : table_of(arguments_.load))
      if (!option.is(Option::kNoFlag) && (generates || !option.is(Option::kGenerating)))
        add_flag(command, option)->group("Loading");
    return command;
  }

  void with_generation(CLI::App& command) {
    GenerateOptions& options = arguments_.generate;
    with_loading(command, true).option_defaults()->group("Generation (defaults come from the model)");
    for (const Option& option : table_of(options))
      if (!option.is(Option::kNoFlag)) add_flag(command, option);
    command.add_flag_callback(
        "--ignore-eos", [&options] { options.eos_token_ids.emplace(); }, "Go on past the end token");
    command.add_flag_callback(
        "--logprobs", [&options] { options.logprobs = 0; }, "With --json, each token's log-probability");
  }

  void with_images(CLI::App& command, const char* help) {
    command.add_option("--image", arguments_.images, help)->type_name("FILE")->allow_extra_args(false);
  }

  CLI::App& with_texts(CLI::App& command) {
    command.add_option("TEXT", arguments_.texts, "Texts, or - for the lines of standard input");
    command.add_option("-f,--file", arguments_.input, "A file with a text on each line");
    command.add_option("-o,--output", arguments_.output,
                       "A .npy or JSON Lines file, in place of standard output");
    return command;
  }

  void add_generation() {
    CLI::App& chat = with_model(add("chat", "Reply to a prompt, or hold a conversation", run_chat));
    add_text(chat, "PROMPT", arguments_.text, "One message, which follows what is piped in");
    with_images(chat, "An image for the first message; may be repeated");
    chat.add_option("--system", arguments_.system, "The system message");
    chat.add_option("--template-variables", arguments_.template_variables,
                    R"(JSON, such as {"enable_thinking": false})");
    with_generation(chat);

    CLI::App& generate = with_model(add("generate", "Continue a text, or give T5's output", run_generate));
    generate.preparse_callback([this](size_t) { arguments_.generate.max_new_tokens = kRawCompletionTokens; });
    add_text(generate, "PROMPT", arguments_.text, "The text, or - for standard input")->required();
    with_generation(generate);
  }

  void add_encoders() {
    CLI::App& embed =
        with_loading(with_texts(with_model(add("embed", "Turn texts or images into vectors", run_embed))));
    with_images(embed, "An image, for CLIP and SigLIP; may be repeated");
    embed.add_option("--prompt-name", arguments_.encode.prompt_name,
                     "One of the model's prompts, such as query");
    add_text(embed, "--prompt", arguments_.encode.prompt, "A text to put before each");
    embed.add_flag("--normalize", arguments_.encode.normalize, "Scale each vector to unit length");
    embed.add_option("--dimensions", arguments_.encode.dimensions, "Keep this many leading ones")
        ->check(at_least(1));

    with_loading(
        with_texts(with_model(add("classify", "Label texts, or find their entities", run_classify))));

    CLI::App& rerank = with_model(add("rerank", "Score texts against a query", run_rerank));
    add_text(rerank, "QUERY", arguments_.text, "What the texts should answer")->required();
    with_loading(with_texts(rerank));
    rerank.add_option("--prompt-name", arguments_.encode.prompt_name, "One of the model's prompts");
    add_text(rerank, "--prompt", arguments_.encode.prompt,
             "An instruction, or a text to put before the query");
    rerank.add_option("--top", arguments_.top, "Print only the best N, best first")->check(at_least(1));
  }

  void add_speech() {
    CLI::App& command = with_model(add("transcribe", "Write down the speech in recordings", run_transcribe));
    command.add_option("FILE", arguments_.texts, "Audio or video files, or - for standard input")->required();
    command.add_option("--format", arguments_.format, "txt, srt or vtt")
        ->check(CLI::IsMember({"txt", "srt", "vtt"}).description(""))
        ->excludes("--json");
    command.add_option("-o,--output-dir", arguments_.output,
                       "A folder for a file each, in place of standard output");
    for (const Option& option : table_of(arguments_.transcribe)) add_flag(command, option);
    with_loading(command);
  }

  void add_files() {
    CLI::App& tokenize = with_model(add("tokenize", "Print a text's token ids", run_tokenize));
    add_text(tokenize, "TEXT", arguments_.text, "The text, or - for standard input")->required();
    tokenize.add_flag("--no-special-tokens", arguments_.no_special_tokens, "Add no BOS, [CLS] or the like");

    with_model(add("pull", "Download a model, and print its path", run_pull));
    add("list", "List the cached models, with their sizes", run_list);
    CLI::App& rm = add("rm", "Delete cached models, after saying what goes", run_rm);
    rm.add_option("MODEL", arguments_.texts, "As 'plancha list' names it")->required();
    rm.add_flag("-y,--yes", arguments_.yes, "Do not ask");
    with_loading(
        with_model(add("inspect", "Show a model's shape, and whether it fits this machine", run_inspect)));

    CLI::App& save = with_model(add("export", "Write a self-contained folder or a GGUF file", run_export));
    save.add_option("OUT", arguments_.output, "A folder, or a file that ends in .gguf")->required();
    save.add_option("--dtype", arguments_.export_dtype, "float32, float16 or bfloat16; by default as stored");
    save.add_option("--quantize", arguments_.load.quantize, "For a GGUF file: q8_0, q4_0 or q4_k_m");
    save.add_flag("--no-tokenizer", arguments_.no_tokenizer, "Leave the tokenizer out");
    save.add_flag("--overwrite", arguments_.overwrite, "Replace another model that is there");

    add("devices", "List the devices and their kernel tiers", run_devices)
        .add_flag("--check", arguments_.check, "Test every tier, and print a report for a bug");
  }

  void add_measures() {
    CLI::App& bench =
        with_loading(with_model(add("bench", "Measure speed; lists give every combination", run_bench)));
    const auto add_list = [&](const char* name, std::vector<int>& values, int lowest, const char* help) {
      bench.add_option(name, values, help)
          ->delimiter(',')
          ->allow_extra_args(false)
          ->check(at_least(lowest))
          ->capture_default_str();
    };
    add_list("--prompt", arguments_.prompts, 0, "Prompt tokens of each sequence");
    add_list("--new", arguments_.new_tokens, 0, "New tokens of each sequence");
    add_list("--batch", arguments_.batches, 1, "Sequences at once");
    add_list("--depth", arguments_.depths, 0, "Tokens in the cache before the prompt");
    bench
        .add_option("--shortest", arguments_.bench.shortest,
                    "An encoder's texts are from this to --prompt long")
        ->check(at_least(1));
    bench.add_option("--repeats", arguments_.bench.repeats, "Runs after the warm-up; figures are medians")
        ->check(at_least(1))
        ->capture_default_str();
    bench.add_flag("--profile", arguments_.bench.profile, "Also give the time by op");

    with_loading(with_model(add("tune", "Find and keep the fastest kernels for a model on a GPU", run_tune)));

    CLI::App& quality =
        with_loading(with_model(add("perplexity", "Measure quality on a text", run_perplexity)));
    quality.add_option("FILE", arguments_.input, "The text's file, or - for standard input")->required();
    quality.add_option("--reference", arguments_.reference, "A second model, for the KL divergence from it");
    quality.add_option("--reference-dtype", arguments_.reference_dtype,
                       "Its --dtype; --quantize never applies to it");
    quality.add_option("--window", arguments_.perplexity.window, "Tokens in each sequence")
        ->check(at_least(2))
        ->capture_default_str();
    quality
        .add_option("--skip", arguments_.perplexity.skip, "Leading predictions of a window that do not count")
        ->check(at_least(0));
    quality.add_option("--max-tokens", arguments_.max_tokens, "Use only the start of the text")
        ->check(at_least(2));
  }

  void add_server() {
    CLI::App& command =
        add("serve", "Answer HTTP APIs, and serve a chat page", [this](const Arguments& arguments) {
          server_.load = arguments.load;
          serve(server_);
        });
    command.remove_option(command.get_option("--json"));
    command.add_option("MODEL", server_.models,
                       formatted("{}; with none, cached models load on demand", kModelHelp));
    command.add_option("--max-loaded", server_.max_loaded, "With no MODEL: the most that are loaded at once")
        ->check(at_least(1))
        ->excludes("MODEL")
        ->capture_default_str();
    command
        .add_option("--idle-seconds", server_.idle_seconds,
                    "With no MODEL: unload one after this long, or if negative never")
        ->excludes("MODEL")
        ->capture_default_str();
    command.add_option("--name", server_.names, "What requests call a model; one for each, in order")
        ->allow_extra_args(false);
    command.add_option("--host", server_.host, "The address to listen on")->capture_default_str();
    command.add_option("--port", server_.port, "0 takes any that is free")
        ->check(CLI::Range(0, 65535))
        ->capture_default_str();
    add_words(command, "--api-key",
              "A key that clients must give; may be repeated. By default PLANCHA_API_KEY",
              [this](const std::string& key) { server_.api_keys.push_back(key); })
        ->take_all();
    command
        .add_option("--allow-origin", server_.allowed_origins, "A web origin that may call the server, or *")
        ->allow_extra_args(false);
    command.add_option("--max-body", server_.max_body_bytes, "The largest request, such as 64MB")
        ->transform(byte_size())
        ->capture_default_str();
    command.add_option("--drain-seconds", server_.drain_seconds, "Time for requests to finish after SIGTERM")
        ->check(at_least(0))
        ->capture_default_str();
    command.preparse_callback([this](size_t) { arguments_.load.max_queue = kServerQueue; });
    with_loading(command, true);
  }

  void add_completion() {
    CLI::App& command =
        *app.add_subcommand("completion", "Print a script that lets a shell complete commands and models");
    add_words(command, "SHELL", "bash, zsh or fish",
              [this](const std::string& word) { arguments_.text = word; })
        ->check(CLI::IsMember({"bash", "zsh", "fish"}).description(""))
        ->required();
    command.callback([this] { write_result(completion_script(*arguments_.text)); });
  }

  Arguments arguments_;
  ServerOptions server_;
};

int report(const std::string& cause, int status) {
  note("error: " + cause);
  return status;
}

int run(std::span<char*> words) {
  CommandLine line;
  try {
    if (!words.empty() && words[0] == kCompleteCommand)
      return write_result(completions(line.app, words.subspan(1))), 0;
    parse_verbatim(line.app, words);
    if (line.app.get_subcommands().empty()) return std::fputs(line.app.help().c_str(), stderr), kMisused;
    clear_progress();
    return 0;
  } catch (const CLI::Success& request) {
    return line.app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string unknown = line.app.remaining_size(true) > 0 ? explain_unknown(line.app, words) : "";
    if (!unknown.empty()) return report(unknown, kMisused);
    return report(formatted("{} (see --help)", error.what()), kMisused);
  } catch (const Error& error) {
    return report(error.what(), error.kind() == ErrorKind::kCancelled ? kInterrupted : kFailed);
  } catch (const std::bad_alloc&) {
    return report("out of memory", kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), kFailed);
  }
}

}  // namespace
}  // namespace plancha::cli

int main(int count, char** words) { return plancha::cli::run({words + 1, words + count}); }

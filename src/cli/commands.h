#pragma once

#include "plancha/plancha.hpp"

namespace plancha::cli {

/// What the command line said. Each command reads the part that main.cpp offers it.
struct Arguments {
  std::string model;
  LoadOptions load;
  bool json = false;

  std::optional<std::string> text;  // a prompt or a query; "-" is standard input
  GenerateOptions generate;
  std::string system, template_variables;
  bool no_special_tokens = false;
  std::vector<std::string> images;  // files

  std::vector<std::string> texts;
  std::string input, output;  // files
  EncodeOptions encode;
  int top = 0;

  TranscribeOptions transcribe;
  std::string format = "txt";

  std::string export_dtype;
  bool no_tokenizer = false, overwrite = false;
  bool check = false, yes = false;

  BenchOptions bench;
  std::vector<int> prompts{bench.prompt}, new_tokens{bench.new_tokens}, batches{bench.batch},
      depths{bench.depth};

  PerplexityOptions perplexity;
  std::string reference, reference_dtype = "auto";
  int max_tokens = 0;
};

void run_chat(const Arguments& arguments);
void run_generate(const Arguments& arguments);

void run_embed(const Arguments& arguments);
void run_classify(const Arguments& arguments);
void run_rerank(const Arguments& arguments);

void run_transcribe(const Arguments& arguments);

void run_bench(const Arguments& arguments);
void run_tune(const Arguments& arguments);
void run_perplexity(const Arguments& arguments);

void run_devices(const Arguments& arguments);
void run_inspect(const Arguments& arguments);
void run_tokenize(const Arguments& arguments);
void run_pull(const Arguments& arguments);
void run_export(const Arguments& arguments);
void run_list(const Arguments& arguments);
void run_rm(const Arguments& arguments);

/// The one that a model was made for, such as "chat".
std::string_view command_for(const ModelInfo& model);

}  // namespace plancha::cli

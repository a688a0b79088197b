#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/recipe.h"
#include "models/rope.h"
#include "models/sentence.h"
#include "plan/program.h"
#include "plancha/load.h"

namespace plancha::models {

/// One plan of a model, and the values in it that can be asked for.
struct Stack {
  int plan = 0;
  /// As in transformers: the embeddings, then each layer's output, the last after any final norm. Under a
  /// language-model head the last has a row an output, so that only the wanted rows are normed.
  std::vector<Value> hidden_states;
  std::optional<Value> selected;  // the outputs before the head
  std::optional<Value> head;      // logits, a pooler's output or a sentence's embedding
  /// The same plan with two inputs, for steps in which the caller gives rows: 0 at those and 1 elsewhere, and
  /// the rows themselves, times `scale`.
  struct Given {
    int plan, width;
    float scale;
  };
  std::optional<Given> given;
};

/// A decoder's own layer for guessing further tokens. Row i of its plan takes token i + 1 and, as the plan's
/// one input, the hidden state at token i; it samples a guess at token i + 2. It has the decoder's rotary
/// tables, and no state layer.
struct Prediction {
  int plan = 0;
  int cache_layer = 0;  // its own
  Value source = 0;     // in the decoder's plan: the input's rows, one a token, after the final norm
  Value hidden = 0;     // a row an output: the input that goes with the guess, to guess again
  Value logits = 0;     // a row an output
  int vocab_size = 0;   // it guesses among the tokens below this, which are the commonest
};

struct Tower;

/// An encoder that takes a window of sound in place of tokens. Each row of its plan's one input has the
/// kRowFrames frames around every second one, with zeros past the window's ends.
struct Hearing {
  static constexpr int kFramesPerRow = 2, kRowFrames = 5;
  int bands = 0, rows = 0;
  /// A head of the decoder's cross-attention that follows the speech.
  struct Head {
    Value queries;  // of its layer
    int first_column;
  };
  std::vector<Head> heads;
  Value keys = 0;  // in the encoder's plan: those heads', side by side

  int frames() const { return rows * kFramesPerRow; }
};

/// A model as the engine sees it. It has an encoder, a decoder or both.
struct Network {
  Program program;
  Task task = Task::kAuto;
  std::optional<Stack> encoder, decoder;
  std::optional<Prediction> prediction;
  std::shared_ptr<const Tower> tower;  // if it reads images
  std::optional<Hearing> hearing;
  int layers = 0, hidden_size = 0, heads = 0, vocab_size = 0;
  int context = 0;
  std::vector<Rope> ropes;                // one for each table of Batch::rotations
  int position_rows = 0;                  // of the position table, if there is one
  std::optional<int32_t> position_pad;    // RoBERTa: positions count on from this token's id, and skip it
  int token_types = 0;                    // rows of that table, if there is one
  std::optional<int32_t> classifier_pad;  // a decoder classifies at its last token that is not this one
  std::optional<SentencePooling> classifier_pooling;  // in place of that token, or of an encoder's first
  float last_hidden_scale = 1;  // undoes a factor that was folded into the decoder's final norm
  float hidden_scale = 1;       // likewise, for the states before the last
  std::vector<std::string> labels;
  std::vector<std::string> adapters;  // their names
  /// With adapters, each plan has a twin this much further on. That has two more inputs: a route to each
  /// token's adapter, and one to each output's.
  int adapted_plans = 0;
  bool embeds_first_state = false;  // transformers' embedding module itself scales or norms the table's rows
  bool has_image_encoder = false;   // which BuildOptions::image_encoder builds

  const Stack& last_stack() const { return decoder ? *decoder : *encoder; }
  bool generates() const { return task == Task::kCausalLM || task == Task::kSeq2SeqLM || hearing; }
};

struct BuildOptions {
  Task task = Task::kAuto;
  std::optional<Recipe> recipe;
  const SentenceModules* sentence = nullptr;  // the head is these modules, whatever the task
  std::optional<Custom> activation, logits_processor;
  bool given_embeddings = false;
  bool image_encoder = false;  // CLIP's or SigLIP's, in place of that of texts; its plan's input is patches
  bool prediction = true;      // whether to build Network::prediction, where the checkpoint has one
};

/// The head that a checkpoint was saved with.
Task saved_task(const Checkpoint& checkpoint);
/// kCausalLM or kSeq2SeqLM, as the family has it.
Task generation_task(const Checkpoint& checkpoint);

Network build_network(const Checkpoint& checkpoint, BuildOptions options);

}  // namespace plancha::models

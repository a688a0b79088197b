#ifndef PLANCHA_PLANCHA_H
#define PLANCHA_PLANCHA_H

/* The C API, for C, Java, Rust, Python and others. It mirrors the C++ one, whose headers say more.
 *
 * - Text is UTF-8. `options` is a JSON object whose keys are the fields of the C++ struct that the function
 *   names, or NULL. An unknown key is an error.
 * - `texts`, `sizes` and `count` are a list of texts. `sizes` may be NULL if each text ends with a NUL.
 * - `tokens`, `lengths` and `count` are a list of sequences of ids, laid one after the other.
 * - What a function hands out through its last parameter is the caller's to free; on failure it is NULL.
 *   Freeing NULL does nothing.
 * - Models and tokenizers are safe from several threads; streams and decoders are for one at a time. */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum plancha_status {
  PLANCHA_OK = 0,
  PLANCHA_INVALID_ARGUMENT = 1,
  PLANCHA_NOT_FOUND = 2,
  PLANCHA_BAD_FILE = 3,
  PLANCHA_UNSUPPORTED = 4,
  PLANCHA_IO = 5,
  PLANCHA_OUT_OF_MEMORY = 6,
  PLANCHA_DEVICE = 7,
  PLANCHA_BUSY = 8,
  PLANCHA_CANCELLED = 9,
  PLANCHA_INTERNAL = 10
} plancha_status;

/* One line on the last failure of this thread, valid until its next. */
const char* plancha_last_error(void);
const char* plancha_version(void);

/* Results. What they return lives as long as they do, and is NULL if there is none at that index. */

typedef struct plancha_result plancha_result;

const char* plancha_result_json(const plancha_result* result);
/* `size` may be NULL. */
const char* plancha_result_text(const plancha_result* result, size_t index, size_t* size);
const int32_t* plancha_result_tokens(const plancha_result* result, size_t index, size_t* count);
const float* plancha_result_matrix(const plancha_result* result, size_t index, size_t* rows, size_t* columns);
void plancha_result_free(plancha_result* result);

/* A weight in memory, under its Hugging Face name. */
typedef struct plancha_array {
  const char* name;
  const char* dtype; /* "float32", "float16" or "bfloat16" */
  const int64_t* shape;
  size_t rank;
  const void* data;
  size_t bytes;
} plancha_array;

/* A JPEG, PNG or WebP file's bytes or, if it has a width and height, rows of red, green and blue bytes. They
 * are read before the call returns. */
typedef struct plancha_image {
  const void* bytes;
  size_t size;
  int width, height;
} plancha_image;

/* Callbacks run on the thread that made the call. One that returns non-zero cancels the call. */

typedef enum plancha_event_kind {
  PLANCHA_EVENT_PROGRESS = 0, /* about ten times a second while a call waits */
  PLANCHA_EVENT_TEXT = 1,     /* a new piece of a completion */
  /* These come only to those who ask for them when they generate from tokens; see Hooks in model.h. */
  PLANCHA_EVENT_LOGITS = 2,   /* change `scores` */
  PLANCHA_EVENT_STOPPING = 4, /* set `stop` for the rows that end here */
  PLANCHA_EVENT_STEP = 8,     /* `tokens` has one new token a row */
  PLANCHA_EVENT_WEIGHT = 16   /* from plancha_read_weights */
} plancha_event_kind;

typedef struct plancha_event {
  plancha_event_kind kind;
  void* user;
  const char* text; /* the piece, or what is in progress */
  size_t index;     /* of the piece's completion */
  int64_t done, total;
  size_t rows, length, vocabulary;
  const int32_t* tokens; /* [rows, length]: the new ones */
  float* scores;         /* [rows, vocabulary] */
  uint8_t* stop;         /* [rows] */
  const plancha_array* weight;
} plancha_event;

/* May be NULL wherever one is taken. */
typedef int (*plancha_callback)(const plancha_event* event);

/* Models */

typedef struct plancha_model plancha_model;
typedef struct plancha_tokenizer plancha_tokenizer;

typedef enum plancha_model_kind {
  PLANCHA_LLM = 0,        /* for plancha_generate and plancha_chat */
  PLANCHA_EMBEDDER = 1,   /* for plancha_embed and plancha_embed_tokens */
  PLANCHA_RERANKER = 2,   /* for plancha_rerank */
  PLANCHA_CLASSIFIER = 3, /* for plancha_classify */
  PLANCHA_BARE = 4,       /* for the functions on token ids alone; its options take a "task" as well */
  PLANCHA_TRANSCRIBER = 5 /* for plancha_transcribe */
} plancha_model_kind;

/* JSON: a list of DeviceInfo. */
plancha_status plancha_devices(plancha_result** result);

/* JSON: under "load" and "generate", each option's name, type, limits and help. */
plancha_status plancha_options(plancha_result** result);

/* JSON: ModelInfo, which says whether plancha_load would find room. No weights are downloaded or loaded. */
plancha_status plancha_inspect(const char* name, const char* options, plancha_callback callback, void* user,
                               plancha_result** result);

/* `name` is a Hub id, a folder, a .gguf file or repo:QUANT. Options: LoadOptions. */
plancha_status plancha_load(plancha_model_kind kind, const char* name, const char* options,
                            plancha_callback callback, void* user, plancha_model** model);
/* A bare model from the text of a config.json and weights, which are copied. */
plancha_status plancha_load_arrays(const char* config, const plancha_array* weights, size_t count,
                                   const char* options, plancha_callback callback, void* user,
                                   plancha_model** model);
/* JSON: ModelInfo, with Metrics under "metrics" and an embedder's or reranker's SentenceSettings under
 * "sentence". */
plancha_status plancha_model_info(const plancha_model* model, plancha_result** result);
void plancha_model_free(plancha_model* model);

/* Generation. A stream starts at once and may outlive its model. Freeing it cancels what is unfinished. */

typedef struct plancha_stream plancha_stream;

/* Continues each text as it stands. Options: GenerateOptions. */
plancha_status plancha_generate(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                size_t count, const char* options, plancha_stream** stream);
/* `messages` is a JSON list in OpenAI's shape. Options: GenerateOptions, and the rest of Conversation. */
plancha_status plancha_chat(const plancha_model* model, const char* messages, const char* options,
                            plancha_stream** stream);
/* The same, with an image for each part {"type": "image"} in the messages. */
plancha_status plancha_chat_with(const plancha_model* model, const char* messages,
                                 const plancha_image* images, size_t count, const char* options,
                                 plancha_stream** stream);
/* Reads to the end, calling back with each piece. JSON: a list of Completion. Text and tokens: of each. */
plancha_status plancha_stream_collect(plancha_stream* stream, plancha_callback callback, void* user,
                                      plancha_result** result);
/* The next piece, as a result like the above with one completion. NULL if the time or the stream ran out. */
plancha_status plancha_stream_next(plancha_stream* stream, int milliseconds, plancha_result** result);
int plancha_stream_done(const plancha_stream* stream);
void plancha_stream_free(plancha_stream* stream);

/* Encoders. Matrix 0 has a row an input. */

/* Options: EncodeOptions. */
plancha_status plancha_embed(const plancha_model* model, const char* const* texts, const size_t* sizes,
                             size_t count, const char* options, plancha_callback callback, void* user,
                             plancha_result** result);
plancha_status plancha_embed_tokens(const plancha_model* model, const int32_t* tokens, const size_t* lengths,
                                    size_t count, const char* options, plancha_callback callback, void* user,
                                    plancha_result** result);
/* For CLIP and SigLIP. */
plancha_status plancha_embed_images(const plancha_model* model, const plancha_image* images, size_t count,
                                    const char* options, plancha_callback callback, void* user,
                                    plancha_result** result);
/* A matrix for each text instead, with a row a token. */
plancha_status plancha_embed_each_token(const plancha_model* model, const char* const* texts,
                                        const size_t* sizes, size_t count, const char* options,
                                        plancha_callback callback, void* user, plancha_result** result);
/* Matrix 0, of `first` [rows, width] and `second` [others, width]; see encoders.h. */
plancha_status plancha_similarity(const char* name, const float* first, size_t rows, const float* second,
                                  size_t others, size_t width, int pairwise, plancha_result** result);
/* Texts 0 and 1 are the first pair, and so on. */
plancha_status plancha_rerank(const plancha_model* model, const char* const* texts, const size_t* sizes,
                              size_t count, plancha_callback callback, void* user, plancha_result** result);
/* The same. Options: RerankOptions. */
plancha_status plancha_rerank_with(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                   size_t count, const char* options, plancha_callback callback, void* user,
                                   plancha_result** result);
/* A model that tags tokens gives no matrix. Its JSON is a Tagged. */
plancha_status plancha_classify(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                size_t count, plancha_callback callback, void* user, plancha_result** result);

/* Speech; see speech.h */

/* A recording: the first of these three that is not NULL. */
typedef struct plancha_audio {
  const char* path;
  const void* bytes;    /* of a file */
  const float* samples; /* of one channel */
  size_t count;         /* of the bytes or the samples */
  int sampling_rate;    /* of the samples */
} plancha_audio;

/* Options: TranscribeOptions. Each segment's text is an event. JSON: a list of Transcript. Texts 3 i, 3 i + 1
 * and 3 i + 2 are recording i's txt, srt and vtt files. */
plancha_status plancha_transcribe(const plancha_model* model, const plancha_audio* audios, size_t count,
                                  const char* options, plancha_callback callback, void* user,
                                  plancha_result** result);
/* Matrix 0. */
plancha_status plancha_audio_features(const plancha_model* model, const plancha_audio* audio,
                                      plancha_result** result);

/* Token ids in, arrays out, for a model of any kind */

/* `inputs` is a JSON list of Input. JSON: a list of Forward, with each matrix that it has as an index. */
plancha_status plancha_forward(const plancha_model* model, const char* inputs, int hidden_states,
                               plancha_callback callback, void* user, plancha_result** result);
/* The same, where an input's "embeddings" and "decoder_embeddings" name one of the arrays [rows, width]. */
plancha_status plancha_forward_with(const plancha_model* model, const char* inputs,
                                    const plancha_array* arrays, size_t count, int hidden_states,
                                    plancha_callback callback, void* user, plancha_result** result);
/* Matrix 0: a row a token. */
plancha_status plancha_input_embeddings(const plancha_model* model, const int32_t* tokens, size_t count,
                                        int stored, plancha_result** result);
/* `events` is a sum of the kinds to ask for. Options and result are those of generation above. */
plancha_status plancha_generate_tokens(const plancha_model* model, const int32_t* tokens,
                                       const size_t* lengths, size_t count, const char* options, int events,
                                       plancha_callback callback, void* user, plancha_result** result);
/* The same from inputs as plancha_forward_with takes them. Options: GenerateOptions and GenerateExtras, whose
 * tokenizer comes beside them and may be NULL. JSON: a Generated, with each matrix as an index. */
plancha_status plancha_generate_from(const plancha_model* model, const char* inputs,
                                     const plancha_array* arrays, size_t count, const char* options,
                                     const plancha_tokenizer* tokenizer, int events,
                                     plancha_callback callback, void* user, plancha_result** result);
/* The mean loss of logits [rows, columns]. With "cross-entropy", `targets` has a column's index for each row;
 * with "binary-cross-entropy" and "squared-error" it has the shape of the logits. */
plancha_status plancha_loss(const char* name, const float* logits, const float* targets, size_t rows,
                            size_t columns, float* loss);

/* Tokenizers */

typedef struct plancha_decoder plancha_decoder;

plancha_status plancha_tokenizer_load(const char* name, plancha_callback callback, void* user,
                                      plancha_tokenizer** tokenizer);
/* An LLM's own. */
plancha_status plancha_model_tokenizer(const plancha_model* model, plancha_tokenizer** tokenizer);
int plancha_tokenizer_size(const plancha_tokenizer* tokenizer);
/* One text, or a pair; `max_length` 0 cuts nothing. Tokens 0 are the ids, and tokens 1 their types. */
plancha_status plancha_tokenize(const plancha_tokenizer* tokenizer, const char* const* texts,
                                const size_t* sizes, size_t count, int add_special_tokens, int max_length,
                                plancha_result** result);
/* Text 0. */
plancha_status plancha_detokenize(const plancha_tokenizer* tokenizer, const int32_t* tokens, size_t count,
                                  int skip_special_tokens, plancha_result** result);
/* Text 0. Options: the rest of Conversation. */
plancha_status plancha_apply_chat_template(const plancha_tokenizer* tokenizer, const char* messages,
                                           const char* options, int add_generation_prompt,
                                           plancha_result** result);
void plancha_tokenizer_free(plancha_tokenizer* tokenizer);

/* Decodes a token at a time. Text 0 of each result is a piece, and the pieces join to the whole text. */
plancha_status plancha_decoder_new(const plancha_tokenizer* tokenizer, int skip_special_tokens,
                                   plancha_decoder** decoder);
plancha_status plancha_decoder_push(plancha_decoder* decoder, int32_t token, plancha_result** result);
plancha_status plancha_decoder_finish(plancha_decoder* decoder, plancha_result** result);
void plancha_decoder_free(plancha_decoder* decoder);

/* Custom kernels; see kernel.h */

typedef struct plancha_runner plancha_runner;

typedef struct plancha_kernel_call {
  void* user;
  const float *x, *y, *z;
  float* result;
  size_t rows, width;
  const float* parameters; /* eight */
} plancha_kernel_call;

/* Returns NULL, or why it failed, which is read at once. It must stay valid while anything may use it. */
typedef const char* (*plancha_kernel_function)(const plancha_kernel_call* call);

/* Options: CustomKernel, but for `cpu`, which may be NULL. */
plancha_status plancha_register_kernel(const char* options, plancha_kernel_function cpu, void* user);
plancha_status plancha_runner_new(const char* device, plancha_runner** runner);
/* Each of the `count` inputs is [rows, width], as is matrix 0. */
plancha_status plancha_run_kernel(const plancha_runner* runner, const char* name, const float* const* inputs,
                                  size_t count, size_t rows, size_t width, const float* parameters,
                                  size_t parameter_count, plancha_result** result);
void plancha_runner_free(plancha_runner* runner);

/* Files; see files.h */

/* Text 0: the path of the folder or GGUF file. */
plancha_status plancha_pull(const char* name, int pytorch, plancha_callback callback, void* user,
                            plancha_result** result);
/* JSON: a list of CachedModel, with `model_type`, `task` and `parameters` in place of `info`. */
plancha_status plancha_cached_models(plancha_result** result);
/* JSON: Removal. */
plancha_status plancha_remove_model(const char* name, int dry_run, plancha_result** result);
/* Options: ExportOptions, whose weights come beside them. */
plancha_status plancha_export(const char* name, const char* output, const char* options,
                              const plancha_array* weights, size_t count, plancha_callback callback,
                              void* user);
plancha_status plancha_read_weights(const char* path, plancha_callback callback, void* user);
plancha_status plancha_write_weights(const char* path, const plancha_array* weights, size_t count);
/* These take JSON and give JSON. */
plancha_status plancha_to_grilly_config(const char* config, plancha_result** result);
plancha_status plancha_from_grilly_config(const char* grilly_config, plancha_result** result);
plancha_status plancha_grilly_layers(const char* grilly_config, plancha_result** result);

#ifdef __cplusplus
}
#endif

#endif

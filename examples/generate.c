/* generate_c MODEL PROMPT: streams a continuation through the C API. */
#include <plancha/plancha.h>
#include <stdio.h>

static int print_piece(const plancha_event* event) {
  if (event->kind == PLANCHA_EVENT_TEXT) fputs(event->text, stdout);
  return fflush(stdout); /* non-zero cancels */
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const char* prompt = argv[2];
  plancha_model* model = NULL;
  plancha_stream* stream = NULL;
  plancha_result* result = NULL;

  const int failed =
      plancha_load(PLANCHA_LLM, argv[1], NULL, NULL, NULL, &model) ||
      plancha_generate(model, &prompt, NULL, 1, "{\"max_new_tokens\": 20, \"temperature\": 0}", &stream) ||
      plancha_stream_collect(stream, print_piece, NULL, &result);
  if (failed) fprintf(stderr, "%s\n", plancha_last_error());

  plancha_result_free(result);
  plancha_stream_free(stream);
  plancha_model_free(model);
  return failed;
}

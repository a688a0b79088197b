#include "api/c/boundary.h"

#include <new>

namespace plancha::c {
namespace {

// Of a fixed size, so that reporting a failure cannot fail.
thread_local char last_error[2048];

plancha_status remember(plancha_status status, std::string_view message) {
  last_error[message.copy(last_error, sizeof last_error - 1)] = '\0';
  return status;
}

template <class T>
const T* item(const plancha_result* result, std::vector<T> plancha_result::* items, size_t index) {
  return result && index < (result->*items).size() ? &(result->*items)[index] : nullptr;
}

void set(size_t* out, size_t value) {
  if (out) *out = value;
}

}  // namespace

plancha_status current_status() noexcept {
  static_assert(int(ErrorKind::kInvalidArgument) + 1 == PLANCHA_INVALID_ARGUMENT &&
                int(ErrorKind::kCancelled) + 1 == PLANCHA_CANCELLED);
  try {
    throw;
  } catch (const Error& error) {
    return remember(plancha_status(int(error.kind()) + 1), error.what());
  } catch (const std::bad_alloc&) {
    return remember(PLANCHA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return remember(PLANCHA_INTERNAL, error.what());
  } catch (...) {
    return remember(PLANCHA_INTERNAL, "an unknown exception");
  }
}

std::vector<std::string> read_texts(const char* const* texts, const size_t* sizes, size_t count) {
  std::vector<std::string> result;
  for (const char* text : list(texts, count, "texts")) {
    required(text, "a text");
    result.push_back(sizes ? std::string(text, *sizes++) : std::string(text));
  }
  return result;
}

std::vector<Tokens> read_sequences(const int32_t* tokens, const size_t* lengths, size_t count) {
  std::vector<Tokens> sequences;
  for (const size_t length : list(lengths, count, "lengths")) {
    const std::span sequence = list(tokens, length, "tokens");
    sequences.emplace_back(sequence.begin(), sequence.end());
    tokens += length;
  }
  return sequences;
}

std::vector<Image> read_images(const plancha_image* images, size_t count) {
  std::vector<Image> result;
  for (const plancha_image& image : list(images, count, "images")) {
    const auto bytes = list(static_cast<const char*>(image.bytes), image.size, "an image's bytes");
    result.push_back({{bytes.data(), bytes.size()}, image.width, image.height});
  }
  return result;
}

std::vector<Array> read_arrays(const plancha_array* arrays, size_t count) {
  std::vector<Array> result;
  for (const plancha_array& array : list(arrays, count, "weights")) {
    const std::span shape = list(array.shape, array.rank, "a weight's shape");
    result.push_back({required(array.name, "a weight's name"),
                      required(array.dtype, "a weight's dtype"),
                      {shape.begin(), shape.end()},
                      list(static_cast<const std::byte*>(array.data), array.bytes, "a weight's data")});
  }
  return result;
}

void Listener::tell(plancha_event event) const {
  event.user = user;
  if (callback && callback(&event) != 0) fail(ErrorKind::kCancelled, "cancelled by the callback");
}

ProgressCallback Listener::progress() const {
  return [listener = *this](const Progress& progress) {
    listener.tell({.kind = PLANCHA_EVENT_PROGRESS,
                   .text = progress.what.c_str(),
                   .done = progress.done,
                   .total = progress.total});
  };
}

}  // namespace plancha::c

using namespace plancha::c;

const char* plancha_last_error() { return last_error; }

const char* plancha_version() { return PLANCHA_VERSION; }

const char* plancha_result_json(const plancha_result* result) {
  return result ? result->json.c_str() : nullptr;
}

const char* plancha_result_text(const plancha_result* result, size_t index, size_t* size) {
  const std::string* text = item(result, &plancha_result::texts, index);
  set(size, text ? text->size() : 0);
  return text ? text->c_str() : nullptr;
}

const int32_t* plancha_result_tokens(const plancha_result* result, size_t index, size_t* count) {
  const plancha::Tokens* tokens = item(result, &plancha_result::tokens, index);
  set(count, tokens ? tokens->size() : 0);
  return tokens ? tokens->data() : nullptr;
}

const float* plancha_result_matrix(const plancha_result* result, size_t index, size_t* rows,
                                   size_t* columns) {
  const plancha::Matrix* matrix = item(result, &plancha_result::matrices, index);
  set(rows, matrix ? matrix->rows : 0);
  set(columns, matrix ? matrix->columns : 0);
  return matrix ? matrix->values.data() : nullptr;
}

void plancha_result_free(plancha_result* result) { delete result; }

#include "server/errors.h"

#include "options/fields.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

ApiError translate(ErrorKind kind, const std::string& message) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      // Agents shorten their history when they see this code.
      return {400,
              message.find("the context") != std::string::npos ? "context_length_exceeded" : "invalid_value",
              message};
    case ErrorKind::kUnsupported:
      return {400, "unsupported", message};
    case ErrorKind::kBusy:
      return {429, "queue_full", message};
    case ErrorKind::kDevice:
    case ErrorKind::kOutOfMemory:
      return {503, "device_failure", message};
    default:
      return {500, "internal_error", message};
  }
}

Json openai_error(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  const Json param = error.param.empty() ? Json() : Json(error.param);
  return {{"error", {{"message", error.message}, {"type", type}, {"param", param}, {"code", error.code}}}};
}

Json anthropic_error(const ApiError& error) {
  const std::map<int, const char*> types = {{401, "authentication_error"}, {403, "permission_error"},
                                            {404, "not_found_error"},      {413, "request_too_large"},
                                            {429, "rate_limit_error"},     {500, "api_error"},
                                            {503, "overloaded_error"}};
  const char* type = types.contains(error.status) ? types.at(error.status) : "invalid_request_error";
  // Agents shorten their history when they see these words.
  const std::string lead = error.code == "context_length_exceeded" ? "prompt is too long: " : "";
  Json cause{{"type", type}, {"message", lead + error.message}};
  // On this, Anthropic's client sends whole conversations instead.
  if (error.param == "thread")
    cause["details"] = {{"error_code", "thread_unsupported_request"}, {"unsupported", Json::array()}};
  return {{"type", "error"}, {"error", std::move(cause)}};
}

Json error_body(const ApiError& error, Api api) {
  switch (api) {
    case Api::kAnthropic:
      return anthropic_error(error);
    case Api::kOllama:
      return {{"error", error.message}};
    case Api::kTei:
      return {{"error", error.message},
              {"error_type", error.status == 429   ? "Overloaded"
                             : error.status == 503 ? "Unhealthy"
                             : error.status >= 500 ? "Backend"
                                                   : "Validation"}};
    case Api::kCohere:
      return {{"id", new_id("")}, {"message", error.message}};
    default:
      return openai_error(error);
  }
}

}  // namespace

ApiError current_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const FieldError& error) {
    const char* code = error.missing ? "missing_required_parameter" : "invalid_value";
    return {400, error.path.empty() ? "invalid_json" : code, error.what(), error.path};
  } catch (const Error& error) {
    return translate(error.kind(), error.what());
  } catch (const std::exception& error) {
    return {500, "internal_error", error.what()};
  }
}

Api api_of(std::string_view method, std::string_view path) {
  if (path.starts_with("/v1/messages")) return Api::kAnthropic;
  if (path.starts_with("/api/")) return Api::kOllama;
  if (path.starts_with("/v2/")) return Api::kCohere;
  const bool tei =
      has_word("/embed /rerank /predict /similarity /info", path) || (method == "POST" && path == "/");
  return tei ? Api::kTei : Api::kOpenAi;
}

Response error_response(const ApiError& error, Api api) {
  Response response{.status = error.status, .body = dump(error_body(error, api))};
  if (api == Api::kTei && error.status == 400 && error.code != "invalid_json") response.status = 422;
  if (error.status == 429 || error.status == 503) response.headers["Retry-After"] = "1";
  if (error.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  return response;
}

}  // namespace plancha::server

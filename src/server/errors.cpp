#include "server/errors.h"

#include "options/fields.h"
#include "server/output.h"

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

Response error_response(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  const Json param = error.param.empty() ? Json() : Json(error.param);
  Response response{
      .status = error.status,
      .body = dump(
          {{"error", {{"message", error.message}, {"type", type}, {"param", param}, {"code", error.code}}}})};
  if (error.status == 429 || error.status == 503) response.headers["Retry-After"] = "1";
  if (error.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  return response;
}

}  // namespace plancha::server

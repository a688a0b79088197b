#pragma once

#include <string>

#include "server/http.h"

namespace plancha::server {

/// A failure in the terms of OpenAI's API.
struct ApiError {
  int status;
  std::string code, message;
  std::string param;  // the request's field at fault, if one is
};

/// With the status by which proxies log it; nobody is there to read it.
inline ApiError client_left() { return {499, "client_left", "the client closed the connection"}; }

/// The exception being handled.
ApiError current_error();

/// Each has its own shape of error.
enum class Api { kOpenAi, kAnthropic, kOllama, kTei, kCohere };
Api api_of(std::string_view method, std::string_view path);
Response error_response(const ApiError& error, Api api = Api::kOpenAi);

}  // namespace plancha::server

#pragma once

#include <string>
#include <vector>

#include "plancha/load.h"

namespace plancha {

struct ServerOptions {
  std::vector<std::string> models;
  std::vector<std::string> names;  // what requests call the first models; by default as they were given
  LoadOptions load;
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 for any that is free
  std::vector<std::string>
      api_keys;  // by default the lines of PLANCHA_API_KEY; with neither, none is asked for
  std::vector<std::string> allowed_origins;  // of web pages that may call the server; "*" for all
  int64_t max_body_bytes = 16 << 20;
  int drain_seconds = 30;  // that requests get to finish in, once the server is told to stop
};

/// Loads the models, and answers OpenAI's HTTP API until SIGTERM or SIGINT. It ends the process itself if
/// work that cannot be interrupted outlasts the drain.
void serve(const ServerOptions& options);

}  // namespace plancha

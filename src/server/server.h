#pragma once

#include <string>
#include <vector>

#include "plancha/load.h"

namespace plancha {

struct ServerOptions {
  std::vector<std::string> models;  // with none, those in the Hub's cache are loaded on demand
  std::vector<std::string> names;   // what requests call the first models; by default as they were given
  LoadOptions load;
  int max_loaded = 3;      // of the models that are loaded on demand
  int idle_seconds = 300;  // after which one of those is unloaded; negative for never
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 for any that is free
  std::vector<std::string>
      api_keys;  // by default the lines of PLANCHA_API_KEY; with neither, none is asked for
  std::vector<std::string> allowed_origins;  // of web pages that may call the server; "*" for all
  int64_t max_body_bytes = 32 << 20;
  int drain_seconds = 30;  // that requests get to finish in, once the server is told to stop
};

/// Loads the models, and answers OpenAI's HTTP API until SIGTERM or SIGINT. It ends the process itself if
/// work that cannot be interrupted outlasts the drain.
void serve(const ServerOptions& options);

}  // namespace plancha

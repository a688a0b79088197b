#pragma once

#include <vector>

#include "checkpoint/http.h"

namespace plancha {

/// Gets a large file over several connections, a range on each, and still hands it over in order. So what has
/// been written is always the file's start, from which any program can resume.
class PieceDownloader {
 public:
  PieceDownloader(const std::string& token, int64_t size);

  /// Whether what follows `from` is worth more than one connection.
  bool suits(int64_t from) const { return size_ - from > piece_bytes_; }
  /// As HttpClient::get. The callbacks run on the caller's thread.
  HttpReply get(const HttpRequest& request);
  /// Bytes that have arrived, and wait for those before them.
  int64_t ahead() const { return ahead_; }

 private:
  int64_t size_, piece_bytes_, ahead_ = 0;
  std::vector<HttpClient> clients_;
};

}  // namespace plancha

#include "checkpoint/pieces.h"

#include <algorithm>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "base/error.h"

namespace plancha {
namespace {

// Each piece is a request, which the Hub counts, and may wait in memory.
constexpr int64_t kConnections = 6, kSmallestPiece = 8 << 20, kLargestPiece = 32 << 20;

// The bytes from `from` up to `to`, which a thread of its own fetches.
class Piece {
 public:
  Piece(HttpClient& client, const std::string& url, int64_t from, int64_t to) {
    std::packaged_task<HttpReply(std::stop_token)> task(
        [=, this, &client](const std::stop_token& stop) { return fetch(client, {url, from, to}, stop); });
    reply = task.get_future();
    thread_ = std::jthread(std::move(task));
  }

  std::string take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(arrived_, {});
  }

  int64_t waiting_bytes() {
    const std::lock_guard lock(mutex_);
    return std::ssize(arrived_);
  }

  void cancel() { thread_.request_stop(); }

  std::future<HttpReply> reply;

 private:
  // A cut connection is taken up again while it gets somewhere. Other failures are the caller's to retry.
  HttpReply fetch(HttpClient& client, HttpRequest request, const std::stop_token& stop) {
    int64_t done = request.from;
    request.on_wait = [&] {
      if (stop.stop_requested()) fail(ErrorKind::kCancelled, "the piece is not needed");
    };
    request.on_data = [&](std::string_view data) {
      if ((done += std::ssize(data)) > *request.to)
        fail(ErrorKind::kIo, "the Hub sent more than was asked for");
      const std::lock_guard lock(mutex_);
      arrived_ += data;
    };
    for (;; request.from = done) {
      HttpReply last = client.get(request);
      if (done == request.to) return {};
      if (last.failure.empty()) last.failure = "the connection was cut";
      if (done == request.from) return last;
    }
  }

  std::mutex mutex_;
  std::string arrived_;
  std::jthread thread_;  // last, so that it ends first
};

struct Window : std::deque<Piece> {
  ~Window() { std::ranges::for_each(*this, &Piece::cancel); }  // all at once, before any is waited for
};

}  // namespace

PieceDownloader::PieceDownloader(const std::string& token, int64_t size)
    : size_(size),
      piece_bytes_(std::clamp(size / 64, kSmallestPiece, kLargestPiece)),
      clients_(kConnections, HttpClient(token)) {}

HttpReply PieceDownloader::get(const HttpRequest& request) {
  constexpr size_t kSlice = 256 << 10;  // so that the caller can refuse a file by its start
  Window window;
  for (int64_t next = request.from, started = 0; next < size_ || !window.empty();) {
    for (; next < size_ && std::ssize(window) < kConnections; next += piece_bytes_)
      window.emplace_back(clients_[started++ % kConnections], request.url, next,
                          std::min(next + piece_bytes_, size_));
    Piece& first = window.front();
    const bool ended = first.reply.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
    const std::string data = first.take();
    for (size_t at = 0; at < data.size(); at += kSlice)
      request.on_data(std::string_view(data).substr(at, kSlice));
    for (Piece& piece : window) ahead_ += piece.waiting_bytes();
    request.on_wait();
    ahead_ = 0;
    if (!ended) continue;
    if (HttpReply reply = first.reply.get(); !reply.failure.empty()) return reply;
    window.pop_front();
  }
  return {};
}

}  // namespace plancha

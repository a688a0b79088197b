#include "checkpoint/http.h"

#include <curl/curl.h>

#include "base/error.h"
#include "base/os.h"

namespace plancha {
namespace {

constexpr long kConnectSeconds = 10, kStallSeconds = 30, kMaxRedirects = 10;

// Exceptions must not pass through libcurl, so callbacks park them here.
struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  std::exception_ptr thrown;
  bool range_ignored = false;

  bool succeeds(const std::function<void()>& call) {
    try {
      if (call) call();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }
};

size_t receive(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  long status = 0;
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &status);
  transfer.range_ignored = transfer.request.to && status == 200;
  if (transfer.range_ignored) return 0;
  return transfer.succeeds([&] { transfer.request.on_data({data, size}); }) ? size : 0;
}

int tick(void* context, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
         curl_off_t /*unused*/) {
  auto& transfer = *static_cast<Transfer*>(context);
  return transfer.succeeds(transfer.request.on_wait) ? 0 : 1;
}

// libcurl's default is a path on the machine that built it, which a wheel leaves behind.
std::optional<std::string> certificate_file() {
  if (auto chosen = environment("SSL_CERT_FILE")) return chosen;
  for (const char* file :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"})
    if (std::error_code unreadable; std::filesystem::exists(file, unreadable)) return file;
  return std::nullopt;
}

std::shared_ptr<void> open_handle(const std::string& token) {
  CURL* curl = curl_easy_init();
  if (!curl) fail(ErrorKind::kIo, "libcurl did not start");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "plancha");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  const long stall_seconds =
      std::strtol(environment("HF_HUB_DOWNLOAD_TIMEOUT").value_or("").c_str(), nullptr, 10);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_seconds > 0 ? stall_seconds : kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, tick);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (const auto certificates = certificate_file())
    curl_easy_setopt(curl, CURLOPT_CAINFO, certificates->c_str());
  if (!token.empty()) {
    // libcurl withholds this once a redirect changes the host, the port or the scheme.
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  return {curl, curl_easy_cleanup};
}

// Empty if the last reply had none.
std::string_view header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

std::optional<std::chrono::seconds> retry_after(CURL* curl) {
  // Such as "api";r=0;t=55: no request remains for 55 seconds.
  std::string limit(header(curl, "RateLimit"));
  std::erase(limit, ' ');
  constexpr std::string_view kSpent = ";r=0;t=";
  curl_off_t seconds = 0;
  if (const size_t at = limit.find(kSpent); at != limit.npos)
    return std::chrono::seconds(std::strtoll(limit.c_str() + at + kSpent.size(), nullptr, 10));
  if (header(curl, "Retry-After").empty()) return std::nullopt;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  return std::chrono::seconds(seconds);
}

}  // namespace

HttpReply HttpClient::get(const HttpRequest& request) {
  if (!handle_) handle_ = open_handle(token_);
  CURL* curl = handle_.get();
  Transfer transfer{request, curl};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, request.url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, curl_off_t(request.to ? 0 : request.from));
  curl_easy_setopt(curl, CURLOPT_RANGE,
                   request.to ? formatted("{}-{}", request.from, *request.to - 1).c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, long(request.time_limit.count()));
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);

  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  HttpReply reply{.status = int(status),
                  .cannot_resume = code == CURLE_RANGE_ERROR || transfer.range_ignored};
  if (status >= 400 || (code == CURLE_OK && status >= 300)) {
    reply.failure = formatted("HTTP status {}", status);
  } else if (code != CURLE_OK) {
    reply.failure = code == CURLE_PARTIAL_FILE ? "the connection was cut" : curl_easy_strerror(code);
  }
  reply.link = header(curl, "Link");
  if (status >= 400) reply.retry_after = retry_after(curl);
  return reply;
}

std::string url_escape(std::string_view part) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, std::string(part).c_str(), 0), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string url_unescape(std::string_view part) {
  int size = 0;
  const std::unique_ptr<char, void (*)(void*)> plain(
      curl_easy_unescape(nullptr, std::string(part).c_str(), 0, &size), curl_free);
  if (!plain) throw std::bad_alloc();
  return {plain.get(), size_t(size)};
}

}  // namespace plancha

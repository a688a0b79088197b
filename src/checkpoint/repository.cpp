#include "checkpoint/repository.h"

#include <openssl/evp.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "checkpoint/cache.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/pieces.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kSha1Digits = 40, kSha256Digits = 64;
constexpr int kMaxPages = 100;
constexpr auto kLongestWait = 310s;  // the Hub counts requests over five minutes

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string hash_file(const fs::path& path, size_t digits, const std::function<void()>& on_wait) {
  constexpr int64_t kPiece = 4 << 20;
  const InputFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), digits == kSha1Digits ? EVP_sha1() : EVP_sha256());
  const std::string git_header = formatted("blob {}", file.size());
  if (digits == kSha1Digits) EVP_DigestUpdate(context.get(), git_header.c_str(), git_header.size() + 1);
  for (int64_t done = 0; done < file.size(); done += kPiece, on_wait()) {
    const std::string piece = file.text(done, kPiece);
    EVP_DigestUpdate(context.get(), piece.data(), piece.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  EVP_DigestFinal(context.get(), digest.data(), nullptr);
  std::string text;
  for (size_t i = 0; i < digits / 2; ++i) text += formatted("{:02x}", digest[i]);
  return text;
}

int64_t size_or_zero(const fs::path& path) {
  std::error_code missing;
  const auto size = fs::file_size(path, missing);
  return missing ? 0 : int64_t(size);
}

void write_text(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

std::optional<FileNames> read_listing(const fs::path& path) {
  try {
    const std::vector<std::string> names =
        Config::parse(InputFile(path).text(), path.string()).get("files").keys();
    return FileNames(names.begin(), names.end());
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

bool CacheRecord::rules_out(std::string_view file) const {
  if (listing) return !listing->contains(file);
  // transformers always leaves a record. Plancha 0.1.0 left none, and took every file; but a guess about the
  // pooling would go unnoticed.
  if (absent.empty()) return file != "modules.json";
  // transformers lists these, and takes all that there are, whenever it asks for the default template.
  if (file.starts_with("additional_chat_templates/"))
    return cached.contains("chat_template.jinja") || absent.contains("chat_template.jinja");
  return absent.contains(file);
}

Repository::Repository(std::string id, std::string revision, FileProgress progress, const HubAccess& access)
    : id_(std::move(id)),
      revision_(std::move(revision)),
      endpoint_(hub_endpoint()),
      root_(repository_folder(id_)),
      progress_(progress ? std::move(progress) : [](std::string_view, int64_t, int64_t) {}),
      http_(access.token ? *access.token : hub_token()) {
  if (!access.cache_folder.empty()) root_ = access.cache_folder / root_.filename();
  commit_ = is_hash(revision_, kSha1Digits) ? revision_ : first_word(root_ / "refs" / revision_);
  if (is_hash(commit_, kSha1Digits)) files_ = list_files(snapshot(), kSnapshotDepth);
}

void Repository::connect(Patience patience) {
  std::string url = formatted("{}/api/models/{}/revision/{}", endpoint_, id_, url_escape(revision_));
  const Config model = get_page(url, patience);
  commit_ = model.get<std::string>("sha");
  if (!is_hash(commit_, kSha1Digits)) model.refuse("sha", "is not a commit");
  connected_ = true;
  files_.clear();
  for (const Config& file : model.get<std::vector<Config>>("siblings"))
    if (const auto name = file.get<std::string>("rfilename"); stays_inside(name)) files_.insert(name);
}

void Repository::remember() const {
  if (!connected_) return;
  const fs::path reference = root_ / "refs" / revision_, listing = root_ / "listings" / (commit_ + ".json");
  if (revision_ != commit_ && first_word(reference) != commit_) write_text(reference, commit_);
  if (read_listing(listing)) return;
  // Shaped as huggingface_hub's trees, but kept apart: with one of those, it would refuse this snapshot
  // offline for the files that we do not need.
  nlohmann::json files;
  for (const std::string& name : files_) files[name] = nlohmann::json::object();
  try {
    write_text(listing, Config({{"files", files}}, "").dump());
  } catch (const std::runtime_error& error) {
    log_debug("{}", error.what());  // a cache may be read-only
  }
}

CacheRecord Repository::record() const {
  CacheRecord record{.cached = files_, .absent = list_files(root_ / ".no_exist" / commit_, kSnapshotDepth)};
  for (const char* folder : {"listings", "trees"})
    if (!record.listing) record.listing = read_listing(root_ / folder / (commit_ + ".json"));
  // Only a download of the whole repository takes this file.
  if (!record.listing && files_.contains(".gitattributes")) record.listing = files_;
  return record;
}

void Repository::fetch(const std::string& name, const Preview& preview) {
  if (!files_.contains(name)) fail(ErrorKind::kNotFound, "{} has no {}", id_, name);
  const fs::path link = snapshot() / name;
  if (fs::exists(link)) return;

  const Blob blob = find_blob(name);
  const fs::path path = root_ / "blobs" / blob.hash,
                 locks = root_.parent_path() / ".locks" / root_.filename();
  for (const fs::path& folder : {path.parent_path(), link.parent_path(), locks})
    fs::create_directories(folder);
  const FileLock lock(locks / (blob.hash + ".lock"));
  for (; !lock.try_lock(); std::this_thread::sleep_for(100ms))
    progress_(name, size_or_zero(path.string() + ".incomplete"), blob.size);
  if (!fs::exists(path)) download(name, blob, path, preview);
  if (!fs::exists(link)) {
    fs::remove(link);  // it may dangle
    std::error_code no_links;
    fs::create_symlink(path.lexically_relative(link.parent_path()), link, no_links);
    if (no_links) fs::rename(path, link);
  }
}

std::string Repository::url_of(const std::string& name) const {
  std::string escaped;
  for (const fs::path& part : fs::path(name)) escaped += "/" + url_escape(part.string());
  return formatted("{}/{}/resolve/{}{}", endpoint_, id_, commit_, escaped);
}

std::string Repository::read(const std::string& name, int64_t from, int64_t to) {
  const std::string what = id_ + "/" + name;
  std::string bytes;
  HttpRequest request{.url = url_of(name), .to = to};
  request.on_wait = [&] { progress_(name, 0, 0); };
  request.on_data = [&](std::string_view data) {
    if (std::ssize(bytes += data) > to - from)
      fail(ErrorKind::kIo, "the Hub sent more of {} than was asked", what);
  };
  for (int failures = 1; (request.from = from + std::ssize(bytes)) < to; ++failures) {
    HttpReply reply = http_.get(request);
    if (reply.cannot_resume)
      fail(ErrorKind::kIo, "{} does not send parts of files, so {} must be pulled first", endpoint_, id_);
    if (reply.failure.empty()) reply.failure = "the connection was cut";
    if (std::ssize(bytes) < to - from) wait_to_retry(reply, what, failures, {});
  }
  return bytes;
}

Config Repository::get_page(std::string& url, Patience patience) {
  std::string body;
  HttpRequest request{.url = url, .time_limit = patience.time_limit};
  request.on_data = [&](std::string_view data) {
    body += data;
    if (body.size() > kMaxHeaderBytes) fail(ErrorKind::kIo, "the Hub's listing of {} is too long", id_);
  };
  HttpReply reply;
  for (int failures = 1; !(reply = http_.get(request)).failure.empty(); ++failures) {
    wait_to_retry(reply, id_, failures, patience);
    body.clear();
  }
  // Only a page on the same host may be given the token.
  const bool more =
      reply.link.starts_with("<" + endpoint_ + "/") && reply.link.find("rel=\"next\"") != std::string::npos;
  url = more ? reply.link.substr(1, reply.link.find('>') - 1) : "";
  return Config::parse(body, "the Hub's listing of " + id_);
}

void Repository::wait_to_retry(const HttpReply& reply, std::string_view what, int failures,
                               Patience patience) const {
  const bool limited = patience.time_limit > 0ms;
  const bool passing =
      reply.status < 400 || reply.status == 408 || reply.status == 429 || reply.status >= 500;
  // With a copy in the cache, a Hub that cannot be reached at all is not worth a second wait.
  if (!passing || failures >= patience.tries || (limited && reply.status == 0)) refuse(reply, what);
  std::chrono::milliseconds wait = 150ms * (1 << failures);
  if (const auto asked = reply.retry_after) {
    if (*asked > kLongestWait || (limited && *asked > patience.time_limit))
      refuse({reply.status, formatted("{}, and it asks for a wait of {} s", reply.failure, asked->count())},
             what);
    if (*asked > 2s) log_info("waiting {} s, as the Hub asks ({})", asked->count(), reply.failure);
    wait = std::max(*asked, 0s);
  }
  for (; wait > 0ms; wait -= 50ms) {
    progress_(what, 0, 0);  // which may throw, to cancel
    std::this_thread::sleep_for(50ms);
  }
}

void Repository::refuse(const HttpReply& reply, std::string_view what) const {
  // The Hub answers alike for a model that is not there and one that this user may not see.
  if (reply.status == 401 || reply.status == 403 || reply.status == 404)
    fail(ErrorKind::kNotFound,
         "{} was not found here or on the Hub ({}): check the name, and set HF_TOKEN if it is private or "
         "gated{}",
         what, reply.failure, what == id_ ? cached_suggestion(id_) : "");
  fail(ErrorKind::kIo, "cannot download {} from {}: {}", what, endpoint_, reply.failure);
}

Repository::Blob Repository::find_blob(const std::string& name) {
  if (listing_.empty()) {
    std::string url = formatted("{}/api/models/{}/tree/{}?recursive=true", endpoint_, id_, commit_);
    for (int page = 0; !url.empty() && page < kMaxPages; ++page)
      for (const Config& entry : get_page(url, {}).as<std::vector<Config>>())
        listing_.emplace(entry.get<std::string>("path"), entry);
  }
  if (!listing_.contains(name)) fail(ErrorKind::kIo, "the Hub's listing of {} lacks {}", id_, name);
  const Config& entry = listing_.at(name);
  const Config stored = entry.get<Config>("lfs", entry);
  const Blob blob{stored.get<std::string>("oid"), stored.get<int64_t>("size")};
  if (blob.hash.starts_with('*')) refuse({403, "it is gated"}, id_);
  if (!is_hash(blob.hash, entry.has("lfs") ? kSha256Digits : kSha1Digits))
    stored.refuse("oid", "is not a hash");
  if (blob.size < 0) stored.refuse("size", "is negative");
  return blob;
}

void Repository::download(const std::string& name, const Blob& blob, const fs::path& path,
                          const Preview& preview) {
  const std::string what = id_ + "/" + name;
  const fs::path partial = path.string() + ".incomplete";
  AtomicFile file(path, partial);
  int64_t done = size_or_zero(partial);
  if (const auto room = int64_t(fs::space(partial).available); room < blob.size - done)
    fail(ErrorKind::kIo, "{} needs {} MB, but the disk of {} has {} MB free", what,
         (blob.size - done) / 1000000, root_.parent_path().string(), room / 1000000);

  HttpRequest request{url_of(name)};
  PieceDownloader pieces(hub_token(), blob.size);
  bool takes_ranges = true;
  request.on_wait = [&] { progress_(name, done + pieces.ahead(), blob.size); };
  int64_t next_preview = preview ? 1 << 16 : INT64_MAX;
  request.on_data = [&](std::string_view data) {
    if (std::ssize(data) > blob.size - done) fail(ErrorKind::kIo, "{} is longer than the Hub said", what);
    file.write(data);
    done += std::ssize(data);
    if (done >= next_preview) next_preview = preview(partial, blob.size) ? INT64_MAX : 2 * done;
  };
  int failures = 0;  // since the last try that got further
  for (int64_t furthest = done; done < blob.size;) {
    request.from = done;
    HttpReply reply = takes_ranges && pieces.suits(done) ? pieces.get(request) : http_.get(request);
    if (reply.cannot_resume) {
      fs::resize_file(partial, done = 0);
      takes_ranges = false;
    }
    if (reply.failure.empty()) reply.failure = "the connection was cut";
    failures = done > furthest ? 0 : failures + 1;
    furthest = std::max(furthest, done);
    if (failures > 0 && done < blob.size) wait_to_retry(reply, what, failures, {});
  }
  if (hash_file(partial, blob.hash.size(), request.on_wait) != blob.hash) {
    fs::remove(partial);
    fail(ErrorKind::kIo, "{} arrived damaged: its hash is not the one that the Hub lists", what);
  }
  file.commit();
}

}  // namespace plancha

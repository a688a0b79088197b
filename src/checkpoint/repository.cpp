#include "checkpoint/repository.h"

#include <openssl/evp.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/os.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kSha1Digits = 40, kSha256Digits = 64;
constexpr int kMaxFruitlessTries = 3, kMaxPages = 100, kSnapshotDepth = 8;

fs::path hugging_face_home() { return environment("HF_HOME").value_or(user_cache_folder() / "huggingface"); }

// Empty if the file is not there.
std::string first_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::string find_token() {
  const fs::path file = environment("HF_TOKEN_PATH").value_or(hugging_face_home() / "token");
  std::string token = environment("HF_TOKEN").value_or(first_word(file));
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });  // a pasted line break would end the header
  return token;
}

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string hash_file(const fs::path& path, size_t digits, const std::function<void()>& on_wait) {
  constexpr size_t kPiece = 32 << 20;
  const MappedFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), digits == kSha1Digits ? EVP_sha1() : EVP_sha256());
  const std::string git_header = formatted("blob {}", file.bytes().size());
  if (digits == kSha1Digits) EVP_DigestUpdate(context.get(), git_header.c_str(), git_header.size() + 1);
  for (auto rest = file.bytes(); !rest.empty(); on_wait()) {
    const auto piece = rest.first(std::min(kPiece, rest.size()));
    EVP_DigestUpdate(context.get(), piece.data(), piece.size());
    file.evict(piece);
    rest = rest.subspan(piece.size());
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

}  // namespace

Repository::Repository(std::string id, std::string revision, FileProgress progress)
    : id_(std::move(id)),
      revision_(std::move(revision)),
      endpoint_(environment("HF_ENDPOINT").value_or("https://huggingface.co")),
      progress_(progress ? std::move(progress) : [](std::string_view, int64_t, int64_t) {}),
      http_(find_token()) {
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  std::string folder = "models--" + id_;
  if (const size_t slash = folder.find('/'); slash != folder.npos) folder.replace(slash, 1, "--");
  root_ = fs::path(environment("HF_HUB_CACHE").value_or(hugging_face_home() / "hub")) / folder;
  commit_ = is_hash(revision_, kSha1Digits) ? revision_ : first_word(root_ / "refs" / revision_);
  if (is_hash(commit_, kSha1Digits)) files_ = list_files(snapshot(), kSnapshotDepth);
}

void Repository::connect(std::chrono::milliseconds time_limit) {
  std::string url = formatted("{}/api/models/{}/revision/{}", endpoint_, id_, url_escape(revision_));
  const Config model = get_page(url, time_limit);
  commit_ = model.get<std::string>("sha");
  if (!is_hash(commit_, kSha1Digits)) model.refuse("sha", "is not a commit");
  files_.clear();
  for (const Config& file : model.get<std::vector<Config>>("siblings"))
    if (const auto name = file.get<std::string>("rfilename"); stays_inside(name)) files_.insert(name);
}

void Repository::remember() const {
  const fs::path reference = root_ / "refs" / revision_;
  if (revision_ == commit_ || first_word(reference) == commit_) return;
  fs::create_directories(reference.parent_path());
  AtomicFile file(reference);
  file.write(commit_);
  file.commit();
}

fs::path Repository::fetch(const std::string& name) {
  if (!files_.contains(name)) fail(ErrorKind::kNotFound, "{} has no {}", id_, name);
  fs::path link = snapshot() / name;
  if (fs::exists(link)) return link;

  const Blob blob = find_blob(name);
  const fs::path path = root_ / "blobs" / blob.hash,
                 locks = root_.parent_path() / ".locks" / root_.filename();
  for (const fs::path& folder : {path.parent_path(), link.parent_path(), locks})
    fs::create_directories(folder);
  const FileLock lock(locks / (blob.hash + ".lock"));
  for (; !lock.try_lock(); std::this_thread::sleep_for(100ms))
    progress_(name, size_or_zero(path.string() + ".incomplete"), blob.size);
  if (!fs::exists(path)) download(name, blob, path);
  if (!fs::exists(link)) {
    fs::remove(link);  // it may dangle
    std::error_code no_links;
    fs::create_symlink(path.lexically_relative(link.parent_path()), link, no_links);
    if (no_links) fs::rename(path, link);
  }
  return link;
}

Config Repository::get_page(std::string& url, std::chrono::milliseconds time_limit) {
  std::string body;
  const HttpReply reply =
      http_.get({.url = url, .time_limit = time_limit, .on_data = [&](std::string_view data) {
                   body += data;
                   if (body.size() > kMaxHeaderBytes)
                     fail(ErrorKind::kIo, "the Hub's listing of {} is too long", id_);
                 }});
  if (!reply.failure.empty()) refuse(reply, id_);
  // Only a page on the same host may be given the token.
  const bool more =
      reply.link.starts_with("<" + endpoint_ + "/") && reply.link.find("rel=\"next\"") != std::string::npos;
  url = more ? reply.link.substr(1, reply.link.find('>') - 1) : "";
  return Config::parse(body, "the Hub's listing of " + id_);
}

void Repository::refuse(const HttpReply& reply, std::string_view what) const {
  // The Hub answers alike for a model that is not there and one that this user may not see.
  if (reply.status == 401 || reply.status == 403 || reply.status == 404)
    fail(ErrorKind::kNotFound,
         "{} was not found here or on the Hub ({}): check the name, and set HF_TOKEN if it is private or "
         "gated",
         what, reply.failure);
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

void Repository::download(const std::string& name, const Blob& blob, const fs::path& path) {
  const std::string what = id_ + "/" + name;
  const fs::path partial = path.string() + ".incomplete";
  AtomicFile file(path, partial);
  int64_t done = size_or_zero(partial);
  if (const auto room = int64_t(fs::space(partial).available); room < blob.size - done)
    fail(ErrorKind::kIo, "{} needs {} MB, but the disk of {} has {} MB free", what,
         (blob.size - done) / 1000000, root_.parent_path().string(), room / 1000000);

  std::string escaped;
  for (const fs::path& part : fs::path(name)) escaped += "/" + url_escape(part.string());
  HttpRequest request{formatted("{}/{}/resolve/{}{}", endpoint_, id_, commit_, escaped)};
  request.on_wait = [&] { progress_(name, done, blob.size); };
  request.on_data = [&](std::string_view data) {
    if (std::ssize(data) > blob.size - done) fail(ErrorKind::kIo, "{} is longer than the Hub said", what);
    file.write(data);
    done += std::ssize(data);
  };
  for (int64_t fruitless = 0, furthest = done; done < blob.size;) {
    std::this_thread::sleep_for(fruitless * 300ms);
    request.from = done;
    HttpReply reply = http_.get(request);
    if (reply.cannot_resume) fs::resize_file(partial, done = 0);
    if (reply.failure.empty()) reply.failure = "the connection was cut";
    fruitless = done > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, done);
    const bool refused = reply.status >= 400 && reply.status < 500 && reply.status != 429;
    if (refused || (done < blob.size && fruitless == kMaxFruitlessTries)) refuse(reply, what);
  }
  if (hash_file(partial, blob.hash.size(), request.on_wait) != blob.hash) {
    fs::remove(partial);
    fail(ErrorKind::kIo, "{} arrived damaged: its hash is not the one that the Hub lists", what);
  }
  file.commit();
}

}  // namespace plancha

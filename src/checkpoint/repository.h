#pragma once

#include "checkpoint/folder.h"
#include "checkpoint/http.h"

namespace plancha {

constexpr int kSnapshotDepth = 8;  // of folders

/// How long the Hub is waited for.
struct Patience {
  int tries = 5;
  std::chrono::milliseconds time_limit{};  // of a try, and of a wait that the Hub asks for; 0 for none
};

/// What the cache knows of the files that a commit has on the Hub.
struct CacheRecord {
  std::optional<FileNames> listing;
  FileNames cached, absent;  // the second are those that huggingface_hub asked for in vain

  bool rules_out(std::string_view file) const;
};

/// A revision of a model on the Hub, and its place in the cache that huggingface_hub shares:
/// blobs/HASH holds a file, snapshots/COMMIT/NAME links to it, and refs/REVISION names the commit.
class Repository {
 public:
  /// Starts from what the cache holds, which may be nothing.
  Repository(std::string id, std::string revision, FileProgress progress, const HubAccess& access = {});

  /// Asks the Hub for the revision's commit and its files. From then on fetch() may download.
  void connect(Patience patience);
  /// Records the commit as the revision's, and its files, once all that is needed of it is in the cache.
  void remember() const;
  CacheRecord record() const;

  const std::string& id() const { return id_; }
  const FileNames& files() const { return files_; }
  std::filesystem::path snapshot() const { return root_ / "snapshots" / commit_; }

  /// Sees the start of a download, again as that doubles until it returns true, and throws to refuse the
  /// file.
  using Preview = std::function<bool(const std::filesystem::path& partial, int64_t size)>;
  /// Downloads one of files(), unless the cache has it.
  void fetch(const std::string& name, const Preview& preview = {});
  int64_t size_of(const std::string& name) { return find_blob(name).size; }
  /// Bytes [from, to) of a file on the Hub. The cache does not keep them.
  std::string read(const std::string& name, int64_t from, int64_t to);

 private:
  struct Blob {
    std::string hash;  // SHA-256 of a large file, else Git's SHA-1
    int64_t size;
  };

  /// Sets `url` to the next page's, or clears it.
  Config get_page(std::string& url, Patience patience);
  /// After a failure: waits as the Hub asks, or longer each time. Throws if another try is of no use.
  void wait_to_retry(const HttpReply& reply, std::string_view what, int failures, Patience patience) const;
  [[noreturn]] void refuse(const HttpReply& reply, std::string_view what) const;
  std::string url_of(const std::string& name) const;
  Blob find_blob(const std::string& name);
  void download(const std::string& name, const Blob& blob, const std::filesystem::path& path,
                const Preview& preview);

  std::string id_, revision_, endpoint_, commit_;
  std::filesystem::path root_;
  FileProgress progress_;
  HttpClient http_;
  bool connected_ = false;
  FileNames files_;
  std::map<std::string, Config> listing_;
};

}  // namespace plancha

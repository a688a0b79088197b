#pragma once

#include "checkpoint/folder.h"
#include "checkpoint/http.h"

namespace plancha {

/// A revision of a model on the Hub, and its place in the cache that huggingface_hub shares:
/// blobs/HASH holds a file, snapshots/COMMIT/NAME links to it, and refs/REVISION names the commit.
class Repository {
 public:
  /// Starts from what the cache holds, which may be nothing.
  Repository(std::string id, std::string revision, FileProgress progress);

  /// Asks the Hub for the revision's commit and its files. From then on fetch() may download.
  void connect(std::chrono::milliseconds time_limit);
  /// Records the commit as the revision's, once all that is needed of it is in the cache.
  void remember() const;

  const std::string& id() const { return id_; }
  const FileNames& files() const { return files_; }
  std::filesystem::path snapshot() const { return root_ / "snapshots" / commit_; }

  /// The path of one of files(), downloaded if need be.
  std::filesystem::path fetch(const std::string& name);

 private:
  struct Blob {
    std::string hash;  // SHA-256 of a large file, else Git's SHA-1
    int64_t size;
  };

  /// Sets `url` to the next page's, or clears it.
  Config get_page(std::string& url, std::chrono::milliseconds time_limit);
  [[noreturn]] void refuse(const HttpReply& reply, std::string_view what) const;
  Blob find_blob(const std::string& name);
  void download(const std::string& name, const Blob& blob, const std::filesystem::path& path);

  std::string id_, revision_, endpoint_, commit_;
  std::filesystem::path root_;
  FileProgress progress_;
  HttpClient http_;
  FileNames files_;
  std::map<std::string, Config> listing_;
};

}  // namespace plancha

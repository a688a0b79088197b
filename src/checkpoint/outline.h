#pragma once

#include "checkpoint/repository.h"

// A model's outline is its folder with hollow weight files: each has its header and its size, and otherwise
// zeros that take no room on the disk. That is enough to build the model's plan.
namespace plancha {

/// A temporary folder for an outline.
class OutlineFolder {
 public:
  OutlineFolder();
  ~OutlineFolder();
  OutlineFolder(const OutlineFolder&) = delete;
  OutlineFolder& operator=(const OutlineFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// Of a GGUF or safetensors file on the Hub. `preview` sees the start of it first.
void write_hollow_file(Repository& repository, const std::string& name, const std::filesystem::path& outline,
                       const Repository::Preview& preview);

/// Links the files that the cache has.
void complete_outline(const Repository& repository, const std::filesystem::path& outline);

}  // namespace plancha

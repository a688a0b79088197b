#pragma once

#include "checkpoint/folder.h"

// How models, and the GGUF files among a repository's, are named on the Hub.
namespace plancha {

struct HubName {
  std::string id;
  std::optional<std::string> revision;
  std::string quant;  // or a GGUF file's name; empty for the default
};

/// Of ID[@REVISION][:QUANT], also after "hf.co/", or of the address of a model's page or file. Throws if it
/// is neither.
HubName parse_hub_name(std::string_view model);

/// The first part of each language model among the files.
std::vector<std::string> gguf_models(const FileNames& files);
/// Those of `models` that a quantisation or a file's name means. An empty one means Q4_K_M, or the nearest.
std::vector<std::string> matching_ggufs(const std::vector<std::string>& models, const std::string& quant);
/// The mmproj file that goes with a model: one whose name has no word, besides its format, that the model's
/// lacks. If the files are all `one_model`'s, any other will do.
std::optional<std::string> projector_for(const FileNames& files, const std::string& model, bool one_model);
/// The shortest way to name one of `models`: its quantisation if that is enough, else its file.
std::string gguf_label(const std::vector<std::string>& models, const std::string& file);

}  // namespace plancha

#pragma once

#include <list>

#include "engine/tower_pass.h"
#include "plancha/model.h"

namespace plancha::engine {

/// What a tower makes of an image.
struct Encoding {
  media::Digest digest;
  std::vector<std::vector<float>> results;  // as Tower::results; empty until it has been encoded
  std::vector<int> cells;                   // as in TowerInput
  std::optional<Error> error;

  int64_t bytes() const { return results.empty() ? 0 : 4 * std::ssize(results) * std::ssize(results[0]); }
};

/// A model's tower, which is loaded when an image first needs it, and the images that it has seen. For one
/// thread.
class Vision {
 public:
  /// `threads` are for the CPU, should the device have no room.
  Vision(const models::Tower& tower, Device& device, Precision precision, int threads, Metrics& metrics)
      : tower_(tower), device_(device), precision_(precision), threads_(threads), metrics_(metrics) {}

  /// A number that is no token, and that no other image has. It stands for the image in the prefix tree.
  int32_t key(const media::Digest& digest);
  /// One that is kept, or else one that advance() fills in while anything holds it.
  std::shared_ptr<const Encoding> encoding(const std::shared_ptr<const media::PreparedImage>& image);
  /// Runs a step of the tower, if an image waits. It is `shared` if other requests wait for that step.
  void advance(bool shared);
  /// Gives the device its memory back. Returns whether it had any.
  bool unload();

 private:
  static constexpr int32_t kFirstKey = 1 << 24;

  struct Work {
    std::weak_ptr<Encoding> encoding;
    std::shared_ptr<const media::PreparedImage> image;
    std::optional<TowerPass> pass;
    std::vector<int> pages;
    bool is_cramped = false;  // the device had no memory for it in one piece
  };

  void load();
  int64_t budget(const Work& work, bool shared) const;
  void give_pages(Work& work);
  void run(Work& work, bool shared);
  void keep(std::shared_ptr<Encoding> encoding);

  const models::Tower& tower_;
  Device& device_;
  Precision precision_;
  int threads_;
  Metrics& metrics_;
  std::unique_ptr<Device> host_;  // if the tower is there instead
  std::unique_ptr<Runner> runner_;

  std::map<media::Digest, int32_t> keys_;
  int64_t keys_given_ = 0;
  std::list<std::shared_ptr<Encoding>> kept_;  // the last to be used first
  std::list<Work> queue_;
  bool oldest_first_ = false;
};

}  // namespace plancha::engine

#include "engine/ledger.h"

#include <numeric>

#include "base/error.h"

namespace plancha::test {
namespace {

constexpr int kPredictingPlan = 1;

void require(bool holds, const char* fault) {
  if (!holds) throw Error(ErrorKind::kDevice, fault);
}

// A hidden state is a hash, a byte to a float.
void append_state(std::vector<float>& rows, uint64_t hash, int width) {
  for (int i = 0; i < width; ++i, hash >>= 8) rows.push_back(float(hash & 0xff));
}

uint64_t hash_in(const float* row) {
  uint64_t hash = 0;
  for (int i = 7; i >= 0; --i) hash = hash << 8 | uint64_t(row[i]);
  return hash;
}

class Book : public Runner {
 public:
  Book(const Program& program, LedgerOptions options)
      : options_(std::move(options)),
        groups_(cache_groups(program.cache_layers)),
        layout_(program.cache_layers, [](const CacheLayer& it) { return 2 * 4 * kPageTokens * it.head_dim; }),
        state_pages_(int(program.state_layers.size())),
        width_(program.plans.front().values.front().width) {}

  bool is_draft = false;

  int64_t page_bytes() const override { return layout_.bytes; }
  int state_pages() const override { return state_pages_; }
  void grow_cache(int pages) override { pages_.resize(pages); }
  std::vector<OpTime> profile(bool) override { return {}; }

  void submit(Batch batch) override {
    refused_ = options_.refuses && options_.refuses(batch);
    if (refused_ && options_.kind != DeviceKind::kCpu) refuse();
    for (const auto [from, to] : batch.page_copies) pages_.at(to) = pages_.at(from);
    for (int32_t& token : batch.tokens) {
      if (token < 0) token = last_.at(sampled_token(token)).chosen.token;
      if (refused_) token = kVocabulary;
    }
    const bool predicts = batch.plan == kPredictingPlan;
    const std::vector<uint64_t> hashes = predicts ? predict(batch) : decode(batch);
    last_.clear();
    std::vector<float> hidden;
    for (const Output& output : batch.outputs) {
      const uint64_t hash = hashes[output.first_row];
      const bool misses = (predicts || is_draft) && hash / kVocabulary % options_.misses == 0;
      last_.push_back({{int32_t((hash % kVocabulary + misses) % kVocabulary)}});
      if (predicts) append_state(hidden, hash, width_);
    }
    if (!predicts && !batch.wanted.empty())
      for (const uint64_t hash : hashes) append_state(hidden, hash, width_);
    if (!refused_) results_.push_back({last_, {hidden}});
  }

  StepResult wait() override {
    if (refused_) refuse();
    StepResult result = std::move(results_.front());
    results_.pop_front();
    return result;
  }

 private:
  static constexpr size_t kState = 1000;  // in place of a group
  struct Slot {
    uint64_t before, hash;
    size_t group;
    int32_t token;
    int32_t predicted = -1;  // the token whose keys the prediction layer has here
  };

  void refuse() {
    refused_ = false;
    fail(ErrorKind::kOutOfMemory, "the step was refused");
  }

  Slot& slot(const Span& span, size_t group, int index) {
    return pages_.at(span.pages.at(group).at(index / kPageTokens))[index % kPageTokens];
  }

  // All is written before anything is checked, as spans run side by side.
  std::vector<uint64_t> decode(const Batch& batch) {
    std::vector<uint64_t> hashes;
    for (const Span& span : batch.spans) {
      uint64_t hash = span.start == 0 ? 0 : slot(span, 0, span.start - 1).hash;
      for (int index = span.start; index < span.start + span.length; ++index) {
        const int32_t token = batch.tokens[hashes.size()];
        const uint64_t before = hash;
        hashes.push_back(hash = engine::mix(hash, token));
        for (size_t group = 0; group < groups_.size(); ++group) {
          Slot& it = slot(span, group, index);
          it = {before, hash, group, token, it.predicted};
        }
      }
      require(std::ssize(span.write_state) == state_pages_, "a span has no state to write");
      require(state_pages_ == 0 || span.guesses <= std::min(span.length - 1, kMaxStateGuesses),
              "too many rows are undecided");
      // Slot i of each page is the state once i guesses are accepted.
      for (size_t part = 0; part < span.write_state.size(); ++part) {
        auto& page = pages_.at(span.write_state[part]) = {};
        for (int i = 0; i <= span.guesses; ++i) page[i] = {part, hashes.end()[i - 1 - span.guesses], kState};
      }
    }
    for (const Span& span : batch.spans) check(span);
    return hashes;
  }

  void check(const Span& span) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      const int window = groups_[group].window, first = window > 0 ? std::max(span.start - window + 1, 0) : 0;
      uint64_t hash = first == 0 ? 0 : slot(span, group, first).before;
      for (int index = first; index < span.start + span.length; ++index) {
        const Slot& it = slot(span, group, index);
        require(it.group == group && std::exchange(hash, it.hash) == it.before,
                "attention would read another text's keys");
      }
    }
    require(std::ssize(span.read_state) == (span.start > 0 ? state_pages_ : 0),
            "a span has no state to read");
    for (size_t part = 0; part < span.read_state.size(); ++part) {
      const Slot& it = pages_.at(span.read_state[part]).at(span.accepted);
      require(it.group == kState && it.before == part && it.hash == slot(span, 0, span.start).before,
              "a scan would read another text's state");
    }
  }

  std::vector<uint64_t> predict(const Batch& batch) {
    std::vector<uint64_t> hashes;
    for (const Span& span : batch.spans) {
      for (int index = span.start; index < span.start + span.length; ++index) {
        const int32_t token = slot(span, 0, index).predicted = batch.tokens[hashes.size()];
        hashes.push_back(engine::mix(hash_in(&batch.inputs.at(0).at(hashes.size() * width_)), token));
      }
      if (refused_)  // whatever it has written is still a finite key
        for (int index = span.start; index < span.start + span.length; ++index)
          slot(span, 0, index).predicted = slot(span, 0, index).token;
      // The decoder has yet to read the last few.
      for (int index = 0; index < span.start - engine::Predictor::kGuesses; ++index)
        require(slot(span, 0, index).predicted == slot(span, 0, index).token,
                "the prediction layer would read keys that it has not made");
    }
    return hashes;
  }

  LedgerOptions options_;
  std::vector<CacheGroup> groups_;
  PageLayout layout_;
  int state_pages_, width_;
  std::vector<std::array<Slot, kPageTokens>> pages_;
  std::vector<Choice> last_;
  std::deque<StepResult> results_;
  bool refused_ = false;
};

class Ledger : public Device {
 public:
  explicit Ledger(LedgerOptions options) : options_(std::move(options)) {}
  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return int64_t(1) << 40; }
  std::function<double()> bandwidth_probe() override { return {}; }

  std::unique_ptr<Runner> load(const Program& program, Precision) override {
    auto book = std::make_unique<Book>(program, options_);
    if (Book* earlier = std::exchange(last_, book.get())) earlier->is_draft = true;
    return book;
  }

 private:
  LedgerOptions options_;
  DeviceDescription description_{.kind = options_.kind, .step_rows = options_.step_rows};
  Book* last_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> ledger(LedgerOptions options) { return std::make_unique<Ledger>(std::move(options)); }

Tokens cold_reply(const Tokens& prompt, int count) {
  Tokens reply;
  for (uint64_t hash = std::accumulate(prompt.begin(), prompt.end(), uint64_t(0), engine::mix);
       std::ssize(reply) < count; hash = engine::mix(hash, reply.back()))
    reply.push_back(int32_t(hash % kVocabulary));
  return reply;
}

models::Network pretended_hybrid(int context, bool predicts) {
  models::Network network = models::build_network(tiny_llama(), {});
  network.context = context;
  network.program.state_layers.resize(3);
  if (predicts) network.prediction = {.plan = kPredictingPlan, .vocab_size = kVocabulary};
  return network;
}

}  // namespace plancha::test
